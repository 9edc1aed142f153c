"""Holding large arrays in files that have no name, so that the kernel can take their pages back."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nearkin_server.arrays import Ints
from nearkin_server.storage import arrow

_BLOCK_BYTES = 4 << 20


def text_blocks(sizes: Ints) -> list[Ints]:
    """The places of texts of these sizes, in runs that are fit for `Scratch.joined_texts`."""
    ends = (sizes + 8).cumsum()  # Each has an offset too.
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(ends // _BLOCK_BYTES)) + 1)


class Scratch(NamedTuple):
    """Where one job puts such arrays. Each one's disk space is freed along with it.

    Nothing is synced, and a file that a crash leaves behind is swept like the job's others.
    """

    directory: Path
    prefix: str

    def copy(self, array: Any) -> Any:
        return arrow.deserialise(self._mapped(arrow.pieces({"": array})))[0][""]

    def joined_texts(self, blocks: Iterable[Any], arrow_type: Any) -> Any:
        """One array of text or bytes from many, of which one at a time is in memory."""
        sizes, present = [np.zeros(1, np.int64)], []

        def contents() -> Iterator[Any]:
            for block in blocks:
                offsets = arrow.offsets(block)
                sizes.append(np.diff(offsets))
                present.append(np.asarray(block.is_valid()))
                yield block.buffers()[2][offsets[0] : offsets[-1]]
            yield b"\0"  # An empty file maps to no buffer, which Arrow refuses.

        content = self._mapped(contents())
        offsets = np.concatenate(sizes).cumsum()
        validity = np.packbits(np.concatenate(present), bitorder="little")
        buffers = [pa.py_buffer(validity), pa.py_buffer(offsets), content]
        return pa.Array.from_buffers(arrow_type, len(offsets) - 1, buffers)

    def _mapped(self, chunks: Iterable[Any]) -> Any:
        with tempfile.NamedTemporaryFile(dir=self.directory, prefix=self.prefix) as file:
            file.writelines(chunks)
            file.flush()
            with pa.memory_map(file.name) as mapped:
                return mapped.read_buffer()
