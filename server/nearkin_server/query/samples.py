"""Random samples of the rows that can vote. `params.having` names their target."""

from typing import NamedTuple

import numpy as np

from nearkin.core.columns import ID, Column
from nearkin.core.schema import Batch
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.collection.vote_options import no_voters
from nearkin_server.segment.columns import factorise, index_in
from nearkin_server.segment.system_columns import CREATED_SEQ, SAMPLE_KEY
from nearkin_server.shard.protocol import Reader, SearchParams

#: The most numbers that a sample's vectors may have.
SAMPLE_NUMBERS = 1 << 26
# Without their vectors, this many rows are read to learn what the classes are.
_LABEL_ROWS = 200_000


class ClassSizes(NamedTuple):
    """How many rows each class has in a large sample."""

    classes: Column
    sizes: Ints

    @classmethod
    def of(cls, reader: Reader, params: SearchParams) -> "ClassSizes":
        classes, codes = factorise(sampled_column(reader, params))
        return cls(classes, np.bincount(codes))

    def weights(self, labels: Column) -> Doubles:
        """What makes every class count alike. One that the sample lacks is as rare as can be."""
        return np.asarray(1 / np.append(self.sizes, 1)[index_in(labels, self.classes)])


def sampled_column(reader: Reader, params: SearchParams) -> Column:
    assert params.having is not None
    return reader.scan(SAMPLE_KEY, -1, _LABEL_ROWS, params, [params.having]).columns[params.having]


def sample_rows(
    reader: Reader, params: SearchParams, rows: int, class_rows: int = 0
) -> tuple[Batch, Mask]:
    """Up to `rows` random rows with their vectors, in random order, and which are those.

    More rows follow, at most half as many again, to bring small classes up to `class_rows` each.
    """
    target, settings = params.having, reader.state.schema.settings
    assert target is not None
    rows = min(rows, SAMPLE_NUMBERS // settings.dim)
    reach = max(rows, _LABEL_ROWS if class_rows else 0)
    drawn = reader.scan(SAMPLE_KEY, -1, reach, params, [ID, target])
    if not drawn.size:
        raise no_voters(reader, params)
    places = np.arange(min(rows, drawn.size))
    if drawn.size > rows:
        turns = _turns(factorise(drawn.columns[target])[1])[rows:]
        extra = turns.argsort(kind="stable")[: rows // 2]
        places = np.append(places, rows + extra[turns[extra] < class_rows])
    ids = drawn.columns[ID].take(places)
    return reader.get(ids, [CREATED_SEQ, target], vectors=True)[1], places < rows


def _turns(classes: Ints) -> Ints:
    """For each row, how many of its class come before it."""
    order = classes.argsort(kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    return turns
