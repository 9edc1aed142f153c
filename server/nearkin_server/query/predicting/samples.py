"""Random samples of the rows that can vote. `params.having` names their target."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.core.columns import ID, Column
from nearkin.core.schema import Batch
from nearkin.errors import FailedPrecondition
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.collection.vote_options import no_voters
from nearkin_server.predict.hashing import is_held_out, row_keys
from nearkin_server.segment.columns import factorise, index_in_sorted
from nearkin_server.segment.system_columns import CREATED_SEQ, SAMPLE_KEY
from nearkin_server.shard.protocol import Reader, SearchParams

#: The most numbers that a sample's vectors may have.
_SAMPLE_NUMBERS = 1 << 26
_PAGE_NUMBERS = 1 << 21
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
        places = index_in_sorted(labels, self.classes)
        sizes = np.ones(labels.size)
        sizes[places >= 0] = self.sizes[places[places >= 0]]
        return 1 / sizes


def sampled_column(reader: Reader, params: SearchParams) -> Column:
    assert params.having is not None
    return reader.scan(SAMPLE_KEY, -1, _LABEL_ROWS, params, [params.having]).columns[params.having]


def pages_of_sample(reader: Reader, params: SearchParams, rows: int) -> Iterator[Batch]:
    """Up to `rows` random rows with their vectors and targets, a few at a time."""
    assert params.having is not None
    ids = reader.scan(SAMPLE_KEY, -1, rows, params, [ID]).columns[ID]
    return _pages(reader, ids, [params.having])


def sample_rows(
    reader: Reader, params: SearchParams, rows: int, class_rows: int = 0
) -> tuple[Batch, Mask]:
    """Up to `rows` random rows with their vectors, in random order, and which are those.

    More rows follow, about half as many again at most, to bring small classes up to `class_rows`.
    In a learned space they are all rows that its fit never saw, since it flatters the others.
    """
    target, settings = params.having, reader.state.schema.settings
    assert target is not None
    share = settings.scale.map.held_out if settings.scale and settings.scale.map else 1
    rows = min(rows, _SAMPLE_NUMBERS // settings.widest_dim)
    wanted = min(math.ceil(rows / share), max(rows, _LABEL_ROWS))
    reach = max(wanted, _LABEL_ROWS if class_rows else 0)
    drawn = reader.scan(SAMPLE_KEY, -1, reach, params, [ID, target])
    if not drawn.size:
        raise no_voters(reader, params)
    places = np.arange(min(wanted, drawn.size))
    if drawn.size > wanted:
        turns = _turns(factorise(drawn.columns[target])[1])[wanted:]
        extra = turns.argsort(kind="stable")[: wanted // 2]
        places = np.append(places, wanted + extra[turns[extra] < class_rows / share])
    pages, kept = [], []
    for page in _pages(reader, drawn.columns[ID].take(places), [CREATED_SEQ, target]):
        assert page.matrix
        keys = row_keys(page.matrix.values) if share < 1 else None
        kept.append(np.ones(page.size, bool) if keys is None else is_held_out(keys, share))
        pages.append(page.take(kept[-1]))
    is_random = (places < wanted)[np.concatenate(kept)]
    if not is_random.any():
        raise FailedPrecondition("the space was learned from all these rows, so none can judge it")
    is_used = ~is_random | (np.arange(len(is_random)) < rows)
    return Batch.join(pages).take(is_used), is_random[is_used]


def _pages(reader: Reader, ids: Column, names: list[str]) -> Iterator[Batch]:
    settings = reader.state.schema.settings
    step = max(_PAGE_NUMBERS // settings.widest_dim, 1)
    for start in range(0, ids.size, step):
        yield reader.get(ids.take(slice(start, start + step)), names, vectors=True)[1]


def _turns(classes: Ints) -> Ints:
    """For each row, how many of its class come before it."""
    order = classes.argsort(kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    return turns
