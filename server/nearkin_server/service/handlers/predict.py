"""Handlers in which neighbours vote."""

from typing import Any

from nearkin.core import wire
from nearkin.core.columns import LABEL, Column
from nearkin.v1 import predict_pb2 as pb
from nearkin_server import workers
from nearkin_server.arrays import Ints
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.vote_options import VoteOptions
from nearkin_server.predict.votes import Ties
from nearkin_server.query import predictions
from nearkin_server.query.predictions import VoteResult
from nearkin_server.service.handlers.search import Sizes, search_params_of, spans, write_neighbors


def classify(engine: Engine, request: pb.ClassifyRequest, sizes: Sizes) -> list[Any]:
    [collection] = engine.resolve(request.collection)
    reader, options = collection.reader(pinned=request.HasField("coverage")), _vote_options(request)
    ties: Ties = wire.TIES.name(request.ties) or "nearest"
    matrix, packed = wire.read_matrix(request.queries), wire.is_packed(request.queries)
    poll, tally, labels, sets = predictions.classify(
        reader, collection.statistics, matrix, options, ties
    )
    classes = reader.classes(options.target) if request.HasField("known_classes") else None

    def named(codes: Ints) -> Column:
        return labels.take(codes) if labels else Column("int", codes)

    responses = []
    for own, votes in spans(sizes, tally.counts):
        responses.append(response := pb.ClassifyResponse())
        wire.write_column(response.labels, named(tally.winners[own]), packed)
        wire.write_array(response.confidence, tally.confidence[own], packed)
        wire.write_array(response.tally_counts, tally.counts[own], packed)
        wire.write_column(response.tally_labels, named(tally.classes[votes]), packed)
        wire.write_array(response.tally_shares, tally.shares[votes], packed)
        _write_poll(response.poll, poll, own, options.explain, packed)
        if classes:
            response.classes_digest = classes.digest
            if classes.digest != request.known_classes:
                workers.expect(classes.labels.size * 1e-7)
                wire.write_column(response.classes, classes.labels, packed)
    if sets:
        counts, members = sets
        for response, (own, rows) in zip(responses, spans(sizes, counts.clip(0)), strict=True):
            wire.write_array(response.set_counts, counts[own], packed)
            wire.write_column(response.set_labels, members.take(rows), packed)
    return responses


def regress(engine: Engine, request: pb.RegressRequest, sizes: Sizes) -> list[Any]:
    [collection] = engine.resolve(request.collection)
    matrix, packed = wire.read_matrix(request.queries), wire.is_packed(request.queries)
    reader, options = collection.reader(pinned=request.HasField("coverage")), _vote_options(request)
    poll, values, spread, margins = predictions.regress(
        reader, collection.statistics, matrix, options
    )
    responses = []
    for own, _ in spans(sizes, poll.voters.counts):
        responses.append(response := pb.RegressResponse())
        wire.write_array(response.values, values[own], packed)
        wire.write_array(response.spread, spread[own], packed)
        if margins is not None:
            wire.write_array(response.margins, margins[own], packed)
        _write_poll(response.poll, poll, own, options.explain, packed)
    return responses


def _vote_options(request: pb.ClassifyRequest | pb.RegressRequest) -> VoteOptions:
    return VoteOptions(
        target=request.target or LABEL,
        params=search_params_of(request),
        k=wire.optional(request, "k"),
        vote=wire.VOTE.name(request.vote),
        temperature=wire.optional(request, "temperature"),
        explain=request.explain,
        coverage=wire.optional(request, "coverage"),
    )


def _write_poll(
    message: pb.Poll, poll: VoteResult, own: slice, explain: bool, packed: bool
) -> None:
    voters, width = poll.voters, poll.weights.shape[1]
    message.k, message.voters, message.vote = poll.k, width, wire.VOTE.number(poll.vote)
    if poll.temperature is not None:
        message.temperature = poll.temperature
    wire.write_array(message.nearest_distance, voters.distances[::width][own], packed)
    if explain:
        start, stop, _ = own.indices(len(voters.counts))
        part = voters.take(voters.counts[own], slice(start * width, stop * width))
        write_neighbors(message.neighbors, part, packed)
