"""Folding the patches of a column that has too much text for a write to copy."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin_server.segment.columns import Layer, StoredColumn
from nearkin_server.segment.segment import Segment
from nearkin_server.storage.column_types import COLUMN_TYPES
from nearkin_server.storage.scratch import Scratch, text_blocks


class Fold(NamedTuple):
    """The layers of a column from `start` upwards, which are to become one."""

    name: str
    column: StoredColumn
    start: int

    def layer(self, scratch: Scratch) -> Layer:
        column, patches = self.column, self.column.layers[self.start :]
        rows = np.arange(column.layers[0].size)
        if self.start:
            rows = np.unique(np.concatenate([np.asarray(patch.rows) for patch in patches]))
        blocks = (column.take_array(rows[some]) for some in text_blocks(column.text_bytes(rows)))
        array = scratch.joined_texts(blocks, COLUMN_TYPES[column.type].arrow)
        return Layer(array, rows if self.start else None)

    def applied(self, segment: Segment, layer: Layer) -> Segment:
        """A segment with the folded layer, if it still has this column or a later version of it."""
        before, current = self.column.layers, segment.columns.get(self.name)
        if current is None or current.layers[: self.start + 1] != before[: self.start + 1]:
            return segment
        newer = [patch for patch in current.layers if patch not in before]
        column = StoredColumn([*before[: self.start], layer, *newer])
        return replace(segment, columns={**segment.columns, self.name: column})


def due_fold(segments: Iterable[Segment]) -> Fold | None:
    for segment in segments:
        for name, column in segment.columns.items():
            if (start := column.deferred_fold) is not None:
                return Fold(name, column, start)
    return None
