"""Predicting a sample of stored rows from the others, for evaluation and calibration."""

from typing import NamedTuple

import numpy as np

from nearkin.core.columns import ID, Column
from nearkin_server.arrays import Ints, Mask
from nearkin_server.collection.statistics_cache import StatisticsCache
from nearkin_server.predict import votes
from nearkin_server.predict.hashing import fingerprints
from nearkin_server.predict.left_out import Candidates, LeftOut, Voters, checked_voters, leave_out
from nearkin_server.query.predicting.samples import sample_rows
from nearkin_server.query.queries import queries_of
from nearkin_server.segment.columns import factorise
from nearkin_server.segment.system_columns import CREATED_SEQ, SAMPLE_KEY
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Queries

_TEMPERATURE_ROWS = 64
_TEMPERATURE_K = 10
_NUMBERS_AT_ONCE = 1 << 22


class LeaveOneOut(NamedTuple):
    """A sample of stored rows, and the voters that each has when it is left out."""

    #: The target of each row of the sample, which is in random order.
    truth: Column
    voters: LeftOut
    #: False for a row that was added because its class had too few.
    is_random: Mask

    def as_classes(self, *voters: Voters) -> tuple[Column, Ints, list[Ints]]:
        """The classes that occur, and the truth and the voters' values as places among them."""
        parts = [self.truth.values, *(own.values.ravel() for own in voters)]
        classes, codes = factorise(Column(self.truth.type, np.concatenate(parts)))
        truth, *tables = np.split(codes, np.cumsum([len(part) for part in parts[:-1]]))
        return (
            classes,
            truth,
            [t.reshape(own.values.shape) for t, own in zip(tables, voters, strict=True)],
        )


def leave_one_out(
    reader: Reader, params: SearchParams, rows: int, k: int, class_rows: int = 0
) -> LeaveOneOut:
    """The k voters of each row that `sample_rows` gives."""
    target, schema, params = params.having, reader.state.schema, params._replace(call="evaluate")
    sample, is_random = sample_rows(reader, params, rows, class_rows)
    assert sample.matrix and target is not None
    queries = queries_of(schema, sample.matrix)
    names = [CREATED_SEQ, target]
    if not METRICS[schema.settings.metric].is_distance:
        names.append(ID)  # Copies are then told by their vectors, which are read by id.

    def search(some: Ints, width: int) -> Candidates:
        own = queries if len(some) == queries.size else queries.take(some)
        found = reader.neighbours(own, width, params, names)
        shape = found.table.shape
        created = sample.columns[CREATED_SEQ].values[some, None]
        is_self = found.columns[CREATED_SEQ].values.reshape(shape) == created
        voters = Voters(found.table, found.columns[target].values.reshape(shape))
        return Candidates(voters, is_self, is_self | _copies(reader, own, found))

    voters = checked_voters(leave_out(search, queries.values, k))
    return LeaveOneOut(sample.columns[target], voters, is_random)


def natural_temperature(reader: Reader, statistics: StatisticsCache) -> float:
    def measure() -> float:
        sample = reader.scan(SAMPLE_KEY, -1, _TEMPERATURE_ROWS, SearchParams(), [], vectors=True)
        assert sample.matrix
        queries = queries_of(reader.state.schema, sample.matrix)
        found = reader.neighbours(queries, _TEMPERATURE_K + 1, SearchParams(recall=1), [])
        return votes.natural_temperature(found.table[:, 1:])

    return statistics.get("temperature", reader, SearchParams(), 0.1, measure)


def _copies(reader: Reader, queries: Queries, found: Neighbors) -> Mask:
    schema = reader.state.schema
    if (metric := METRICS[schema.settings.metric]).is_distance:
        return found.table <= metric.zero
    # A copy's product is the row's own square, and so may another row's be.
    copies = np.isclose(found.table, -np.square(queries.lengths)[:, None], rtol=1e-3, atol=0)
    ids, places = factorise(found.columns[ID].take(copies.ravel()))
    hashes, step = [np.empty(0, np.uint64)], max(_NUMBERS_AT_ONCE // schema.settings.dim, 1)
    for start in range(0, ids.size, step):
        matrix = reader.get(ids.take(slice(start, start + step)), [], vectors=True)[1].matrix
        assert matrix
        hashes.append(fingerprints(schema.queries(matrix, "vectors").values))
    own = fingerprints(queries.values)[copies.nonzero()[0]]
    copies[copies] = np.concatenate(hashes)[places] == own
    return copies
