"""Handlers in which neighbours vote."""

from collections.abc import Sequence
from typing import Any, ClassVar

from nearkin.core import wire
from nearkin.core.columns import LABEL, Column
from nearkin.v1 import predict_pb2 as pb
from nearkin_server.arrays import Ints
from nearkin_server.collection.vote_options import VoteOptions
from nearkin_server.lazy import cached_property
from nearkin_server.predict.votes import Task, Ties
from nearkin_server.query.predicting.predictions import Predictor, VoteResult
from nearkin_server.service.handlers.search import (
    QueryInputs,
    joined_queries,
    search_params_of,
    spans,
    take_queries,
    write_neighbors,
)
from nearkin_server.service.shapes import Shape, Target


class _Vote(Shape[QueryInputs, Predictor]):
    """What `Classify` and `Regress` share: their options, and preparing a predictor."""

    task: ClassVar[Task]

    def __init__(self, request: Any, is_kept: bool) -> None:
        super().__init__(request, is_kept)
        self.is_pinned = request.HasField("coverage")

    @staticmethod
    def take_inputs(request: Any) -> QueryInputs:
        return take_queries(request)

    @cached_property
    def _options(self) -> VoteOptions:
        request = self.request
        return VoteOptions(
            target=request.target or LABEL,
            params=search_params_of(request),
            k=wire.optional(request, "k"),
            vote=wire.VOTE.name(request.vote),
            temperature=wire.optional(request, "temperature"),
            balanced=wire.optional(request, "balanced") if self.task == "classify" else None,
            explain=request.explain,
            coverage=wire.optional(request, "coverage"),
        )

    def prepare(self, target: Target) -> Predictor:
        return Predictor(target.reader, target.collection.statistics, self.task, self._options)

    def _write_poll(self, message: pb.Poll, result: VoteResult, own: slice, packed: bool) -> None:
        k, vote, temperature, balanced, voters, weights = result
        width = weights.shape[1]
        message.k, message.voters, message.vote = k, width, wire.VOTE.number(vote)
        if balanced:
            message.balanced = True
        if temperature is not None:
            message.temperature = temperature
        start, stop = own.start * width, own.stop * width
        wire.write_array(message.nearest_distance, voters.distances[start:stop:width], packed)
        if self._options.explain:
            part = voters.take(voters.counts[own], slice(start, stop))
            write_neighbors(message.neighbors, part, packed)


class Classify(_Vote):
    """The class that each query's neighbours vote for."""

    task = "classify"

    @cached_property
    def _ties(self) -> Ties:
        return wire.TIES.name(self.request.ties) or "nearest"

    @cached_property
    def _known_classes(self) -> str | None:
        digest: str | None = wire.optional(self.request, "known_classes")
        return digest

    def respond(self, plan: Predictor, target: Target, calls: Sequence[QueryInputs]) -> list[Any]:
        reader, known = target.reader, self._known_classes
        result, tally, labels, sets = plan.classify(reader, joined_queries(calls), self._ties)
        classes = None if known is None else reader.classes(plan.options.target)

        def write_labels(message: Any, codes: Ints, packed: bool) -> None:
            wire.write_column(
                message, labels.take(codes) if labels else Column("int", codes), packed
            )

        responses = []
        for call, (own, votes) in zip(calls, spans(calls, tally.counts), strict=True):
            responses.append(response := pb.ClassifyResponse())
            packed = call.packed
            write_labels(response.labels, tally.winners[own], packed)
            wire.write_array(response.confidence, tally.confidence[own], packed)
            wire.write_array(response.tally_counts, tally.counts[own], packed)
            write_labels(response.tally_labels, tally.classes[votes], packed)
            wire.write_array(response.tally_shares, tally.shares[votes], packed)
            self._write_poll(response.poll, result, own, packed)
            if classes:
                response.classes_digest = classes.digest
                if classes.digest != known:
                    wire.write_column(response.classes, classes.labels, packed)
        if sets:
            counts, members = sets
            parts = zip(calls, responses, spans(calls, counts.clip(0)), strict=True)
            for call, response, (own, rows) in parts:
                wire.write_array(response.set_counts, counts[own], call.packed)
                wire.write_column(response.set_labels, members.take(rows), call.packed)
        return responses


class Regress(_Vote):
    """The weighted mean of a number over each query's neighbours."""

    task = "regress"

    def respond(self, plan: Predictor, target: Target, calls: Sequence[QueryInputs]) -> list[Any]:
        result, values, spread, margins = plan.regress(target.reader, joined_queries(calls))
        responses = []
        for call, (own, _) in zip(calls, spans(calls, result.voters.counts), strict=True):
            responses.append(response := pb.RegressResponse())
            wire.write_array(response.values, values[own], call.packed)
            wire.write_array(response.spread, spread[own], call.packed)
            if margins is not None:
                wire.write_array(response.margins, margins[own], call.packed)
            self._write_poll(response.poll, result, own, call.packed)
        return responses
