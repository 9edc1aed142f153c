"""Making a collection with the rows of another, in a space that is learned from their labels.

It is filled as a hidden draft, and gets its name only when it is whole.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np

from nearkin.core.columns import Column, concatenate
from nearkin.core.schema import Batch, MetricName, Schema
from nearkin.core.vectors import Floats
from nearkin.errors import AlreadyExists, InvalidArgument
from nearkin.scale import Scale
from nearkin_server.collection import naming, writes
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.jobs import Progress
from nearkin_server.collection.routing import submit
from nearkin_server.collection.vote_options import no_voters, scoring_for, with_default_vote
from nearkin_server.predict import learning
from nearkin_server.predict.hashing import Keys, row_keys
from nearkin_server.predict.learning import Learned
from nearkin_server.predict.scoring import Scoring
from nearkin_server.predict.votes import Task
from nearkin_server.query import paging
from nearkin_server.query.predicting.samples import pages_of_sample
from nearkin_server.query.predicting.tasks import task_in
from nearkin_server.segment.columns import factorise
from nearkin_server.segment.sizes import batch_bytes
from nearkin_server.segment.system_columns import CREATED_SEQ, SEQ
from nearkin_server.shard.protocol import Reader, SearchParams
from nearkin_server.storage.entries import CollectionState, DefaultVote

# The sample, its centred copy, the fitted part of that, and the sample under its weights.
_COPIES_OF_SAMPLE = 4
_WRITE_BYTES = 16 << 20
#: The shares of the progress at which fitting ends, and copying.
_FITTED, _COPIED = 0.75, 0.95


class LearnOptions(NamedTuple):
    """What a caller asks of `learn`."""

    source: str
    name: str
    target: str
    task: Task | None
    scoring: Scoring | None


def learn(engine: Engine, job: str, options: LearnOptions, progress: Progress) -> dict[str, Any]:
    """Returns the fields of a `LearnReport`."""
    name, names = naming.check_name("a collection's name", options.name), engine.names()
    if name in names.uids or name in names.aliases:
        raise AlreadyExists(f"{name!r} exists, and learning replaces nothing")
    [source] = engine.resolve(options.source)
    task, learned = _fit(engine, source.reader(pinned=True), options, progress)
    # Nodes keep a snapshot only while it is read, and the new collection should be up to date.
    reader = engine.collection(source.uid).reader(pinned=True)
    vote = DefaultVote(learned.k, *learned.rule)
    state = with_default_vote(_state_with(reader.state, learned), task, options.target, vote)
    with engine.draft(job, name, state) as uid:
        _copy(engine, reader, uid, progress)

    schema = state.schema
    return {
        **learned.summary(),
        "dim": schema.settings.point_format.dim,
        "best": list(vote),
        "importance": learned.importance_by_column(schema.settings.scale),
        "feature_names": list(schema.feature_names),
    }


def _fit(
    engine: Engine, reader: Reader, options: LearnOptions, progress: Progress
) -> tuple[Task, Learned]:
    schema, params = _plain(reader.state.schema), SearchParams(having=options.target)
    settings = schema.settings
    if settings.row_format.is_bits:
        raise InvalidArgument('"hamming" stores bits, which have no linear map to learn')
    task = task_in(reader, params, options.task)
    scoring = scoring_for(task, options.scoring)
    dim = settings.widest_dim
    rows = learning.sample_size(reader.count(params), dim)
    if not rows:
        raise no_voters(reader, params)
    engine.memory.admit(_COPIES_OF_SAMPLE * rows * settings.query_format.row_bytes)
    points, keys, labels = _sample(reader, schema, params, rows)
    truth = factorise(labels)[1] if task == "classify" else labels.values.astype(np.float64)

    def fitting(stage: str, share: float) -> None:
        progress(stage, _FITTED * share)

    return task, learning.learn(points, settings.metric, truth, keys, scoring, fitting)


def _sample(
    reader: Reader, schema: Schema, params: SearchParams, rows: int
) -> tuple[Floats, Keys, Column]:
    """Random rows in the space of `schema`, their keys and their targets."""
    points, keys, labels, end = schema.settings.query_format.empty(rows), [], [], 0
    for page in pages_of_sample(reader, params, rows):
        assert page.matrix and params.having
        start, end = end, end + page.size
        points[start:end] = schema.queries(page.matrix, "vectors").values
        keys.append(row_keys(page.matrix.values))
        labels.append(page.columns[params.having])
    return points, np.concatenate(keys), concatenate(labels)


def _plain(schema: Schema) -> Schema:
    """A collection that was learned before starts again from the space that it came from."""
    settings, scale = schema.settings, schema.settings.scale
    if not (scale and scale.map):
        return schema
    metric = cast(MetricName, scale.map.metric)
    return replace(schema, settings=replace(settings, metric=metric, scale=scale.with_map(None)))


def _state_with(source: CollectionState, learned: Learned) -> CollectionState:
    schema = _plain(source.schema)
    if learned.map:
        settings, dim = schema.settings, schema.settings.dim
        scale = settings.scale or Scale.identity(dim, schema.feature_names)
        settings = replace(settings, metric="l2", scale=scale.with_map(learned.map))
        schema = replace(schema, settings=settings)
    # The votes that were chosen in another space say nothing of this one.
    votes = source.votes if schema is source.schema else {}
    return CollectionState(schema, source.position, source.next_id, votes=votes)


def _copy(engine: Engine, reader: Reader, uid: str, progress: Progress) -> None:
    """The rows keep their sequence numbers, and so the order of their scans and ties."""
    total, done = reader.count(SearchParams()), 0
    for rows in _batches(reader) if total else ():
        progress("Copying", _FITTED + (_COPIED - _FITTED) * done / total)
        columns = dict(rows.columns)
        seqs, created_seqs = columns.pop(SEQ), columns.pop(CREATED_SEQ)
        write = writes.Restore(Batch(columns, rows.matrix), seqs, created_seqs)
        submit(engine, uid, write, None, batch_bytes(rows))
        done += rows.size
    draft = engine.collection(uid)
    position = draft.reader().state.position
    while not draft.wait_until_indexed(position, 0.5):
        progress("Indexing", _COPIED)


def _batches(reader: Reader) -> Iterator[Batch]:
    pages = paging.every_page(reader)
    while some := list(islice(pages, _WRITE_BYTES // paging.PAGE_BYTES)):
        yield Batch.join(some)
