"""What one segment has learned from live queries, and the form in which that is saved."""

import io
import json
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.vectors import Floats
from nearkin_server.index.tuning.plans import Demand, EffortPlan
from nearkin_server.index.tuning.router import Kind, Router

_KINDS_KEPT = 64
_REMEMBERED_QUERIES = 512
_REMEMBERED_NUMBERS = 1 << 19


class Findings(NamedTuple):
    """What one process has learned about an index, for another that has the same one."""

    reports: dict[Kind, dict[str, NDArray[Any]]]
    queries: Floats


class Experience:
    """A router for each kind of query in use, and the latest queries that were checked.

    The kinds are bounded. One that is forgotten starts again from the index's calibration.
    Like a router, it takes no lock.
    """

    def __init__(self, dim: int) -> None:
        self.routers: dict[Kind, Router] = {}
        #: Some of those routers, by whatever finds them most quickly for a caller.
        self.shortcuts: dict[Hashable, Router] = {}
        #: Queries in the space that is searched, for the calibration of later indexes.
        self.remembered: Floats = np.empty((0, dim), np.float32)
        #: The number of queries that have been checked since the last `serialise`.
        self.unsaved = 0
        #: How many queries have been remembered since the last `report`.
        self._unreported = 0
        #: Saved evidence, which becomes a router when its kind is first used.
        self._saved: dict[Kind, dict[str, NDArray[Any]]] = {}

    def kinds(self) -> list[Kind]:
        return list({**self._saved, **self.routers})

    def router(self, kind: Kind, plan: EffortPlan) -> Router:
        router = self.routers.get(kind)
        if router is None:
            router = Router(kind, plan)
            if state := self._saved.pop(kind, None):
                router.restore(state)
            kept = sorted(self.routers.values(), key=lambda own: own.last_used)[1 - _KINDS_KEPT :]
            self.routers = {own.kind: own for own in [*kept, router]}
            self.shortcuts = {}
        return router

    def waiting(self) -> list[Router]:
        """The routers that have queries to check."""
        return [router for router in self.routers.values() if router.waiting]

    def remember(self, queries: Floats) -> None:
        self.remembered = latest_queries([self.remembered, queries])
        self._unreported += len(queries)

    def report(self) -> Findings | None:
        """What checks have shown since the last report, if there have been any."""
        reports = {kind: new for kind, own in self.routers.items() if (new := own.report())}
        if not reports:
            return None
        count, self._unreported = self._unreported, 0
        return Findings(reports, self.remembered[-count:] if count else self.remembered[:0])

    def absorb(
        self, findings: Findings, plan: Callable[[Demand], tuple[EffortPlan, float] | None]
    ) -> None:
        for kind, report in findings.reports.items():
            if planned := plan(kind.demand):
                self.router(kind, planned[0]).absorb(report)
                self.unsaved += len(report["cells"])
        self.remember(findings.queries)

    def serialise(self) -> bytes:
        self.unsaved = 0
        states = self._saved | {k: own.state() for k, own in self.routers.items() if own.checked}
        kinds = list(states)[-_KINDS_KEPT:]
        arrays: dict[str, Any] = {
            f"{number}.{name}": array
            for number, kind in enumerate(kinds)
            for name, array in states[kind].items()
        }
        records = [_record(kind) for kind in kinds]
        file = io.BytesIO()
        np.savez(file, kinds=json.dumps(records), remembered=self.remembered, **arrays)
        return file.getvalue()

    def restore(self, data: Any) -> None:
        """Take in what `serialise` gave, here or on another replica of the same index."""
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            kinds = [_kind(record) for record in json.loads(str(arrays["kinds"]))]
            saved = {kind: dict[str, NDArray[Any]]() for kind in kinds}
            for key in arrays.keys() - {"kinds", "remembered"}:
                number, name = key.split(".")
                saved[kinds[int(number)]][name] = arrays[key]
            if len(arrays["remembered"]) > len(self.remembered):
                self.remembered = arrays["remembered"]
        for kind, router in self.routers.items():
            if state := saved.pop(kind, None):
                router.restore(state)
        self._saved = saved


def latest_queries(parts: list[Floats]) -> Floats:
    """The last of these queries, up to a number and a size."""
    queries = np.concatenate(parts)
    return queries[-min(_REMEMBERED_QUERIES, _REMEMBERED_NUMBERS // queries.shape[1]) :].copy()


def _record(kind: Kind) -> dict[str, Any]:
    demand = kind.demand
    return {
        "call": kind.call,
        "fetch_k": demand.fetch_k,
        "rank": demand.rank,
        "recall": demand.recall,
        "kept": demand.kept,
        "is_filtered": kind.is_filtered,
    }


def _kind(record: dict[str, Any]) -> Kind:
    demand = Demand(record["fetch_k"], record["rank"], record["recall"], record["kept"])
    return Kind(record["call"], demand, record["is_filtered"])
