"""Files that are laid out to be mapped, so that all the processes which load them share one copy.

Faiss maps most of its indexes by itself. This covers the rest: our own arrays, and the lists of a
fast-scan IVF, which Faiss always reads into memory.
"""

import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import faiss
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

_ALIGNMENT = 64
_ID_BYTES = 8
# The header of a member of a zip file. It ends with the lengths of the name and the extra fields.
_ZIP_HEADER = struct.Struct("<26xHH")
# An extra field starts with its kind and its length. This kind is the usual one for padding.
_ZIP_FIELD, _PADDING = struct.Struct("<HH"), 0xD935
_ZIP64_FIELD_BYTES = 20


def save_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """As `np.savez`, with each array at an aligned place in the file."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            header = _ZIP_HEADER.size + len(member.filename) + _ZIP_FIELD.size + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + header) % _ALIGNMENT
            member.extra = _ZIP_FIELD.pack(_PADDING, padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, array, (1, 0), allow_pickle=False)


def map_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of such a file, as views of it. `np.load` maps only a file of one array."""
    import pyarrow as pa  # slow to import, and a builder has no use for it

    arrays = {}
    # Unlike Python's own map, this one holds no descriptor once the block ends.
    with pa.memory_map(str(path)) as file, zipfile.ZipFile(path) as archive:
        content = file.read_buffer()
        for member in archive.infolist():
            start = member.header_offset
            file.seek(start + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(content, start)))
            npy.read_magic(file)
            shape, by_column, dtype = npy.read_array_header_1_0(file)
            array = np.ndarray(shape, dtype, content, file.tell(), order="F" if by_column else "C")
            # NumPy would copy an array that is not aligned for every `take`.
            arrays[member.filename.removesuffix(".npy")] = np.require(array, requirements="A")
    return arrays


@contextmanager
def blocks_detached(ivf: Any) -> Iterator[Any]:
    """Give a fast-scan IVF empty lists for a while, and yield its own."""
    blocks = faiss.downcast_InvertedLists(ivf.invlists)
    empty = faiss.BlockInvertedLists(blocks.nlist, blocks.n_per_block, blocks.block_size)
    ivf.own_invlists = False
    ivf.replace_invlists(empty, False)
    try:
        yield blocks
    finally:
        ivf.replace_invlists(blocks, True)


def append_blocks(file: IO[bytes], blocks: Any) -> None:
    """End a file with these lists, as Faiss's on-disk lists lie, and then with the size of each.

    A list has its codes and then its ids, both with room for a whole number of blocks.
    """
    file.write(bytes(-file.tell() % _ALIGNMENT))
    sizes = np.array([blocks.list_size(number) for number in range(blocks.nlist)], "<i8")
    capacities, code_size = _capacities(sizes, blocks)
    for number in np.flatnonzero(sizes).tolist():
        size, capacity = sizes.item(number), capacities.item(number)
        file.write(faiss.rev_swig_ptr(blocks.get_codes(number), capacity * code_size))
        file.write(faiss.rev_swig_ptr(blocks.get_ids(number), size))
        file.write(bytes((capacity - size) * _ID_BYTES))
    file.write(sizes.tobytes())


def map_blocks(path: Path, ivf: Any) -> None:
    """Give a fast-scan IVF whose lists are empty those that end a file. It can then only search."""
    file_bytes = path.stat().st_size
    end = file_bytes - ivf.nlist * 8
    sizes = np.fromfile(path, "<i8", offset=end)
    capacities, code_size = _capacities(sizes, faiss.downcast_InvertedLists(ivf.invlists))
    list_bytes = capacities * (code_size + _ID_BYTES)
    offsets = end - list_bytes.sum() + list_bytes.cumsum() - list_bytes
    lists = faiss.OnDiskInvertedLists(ivf.nlist, code_size, str(path))
    places, place = faiss.OnDiskOneListVector(), faiss.OnDiskOneList()
    for values in np.stack([sizes, capacities, offsets], axis=1).tolist():
        place.size, place.capacity, place.offset = values
        places.push_back(place)
    lists.lists.swap(places)
    lists.totsize, lists.read_only, lists.prefetch_nthread = file_bytes, True, 0
    lists.do_mmap()
    ivf.replace_invlists(lists, True)
    lists.thisown = False


def _capacities(sizes: NDArray[np.int64], blocks: Any) -> tuple[NDArray[np.int64], int]:
    """The rows that each list has room for, and the bytes of one's code."""
    return sizes + -sizes % blocks.n_per_block, blocks.block_size // blocks.n_per_block
