"""A collection whose shards are spread over the nodes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from nearkin.errors import DataLoss, ResourceExhausted, Unavailable
from nearkin_server import workers
from nearkin_server.cluster.members import Members
from nearkin_server.cluster.remote_shard import RemoteShard
from nearkin_server.cluster.replica import Replica
from nearkin_server.cluster.sharding import Shards
from nearkin_server.collection.collection import Collection, Prepare
from nearkin_server.collection.status import Status, combined
from nearkin_server.shard.protocol import Classes, Outdated, Reader
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.log import Log
from nearkin_server.storage.requests import Request

T = TypeVar("T")


class ClusterCollection(Collection):
    def __init__(
        self,
        name: str,
        uid: str,
        log: Log,
        members: Members,
        replica: Callable[[int], Replica],
        pool: ThreadPoolExecutor,
    ) -> None:
        super().__init__(name, uid)
        self.log, self.settings = log, log.state().schema.settings
        self._members, self._replica, self._pool = members, replica, pool
        self._classes: dict[str, tuple[int, Classes]] = {}

    def holders(self, shard: int) -> list[int]:
        return self._members.holders(self.uid, shard, self.settings.replicas)

    def reader(self, pinned: bool = False) -> Reader:
        """Asking for the head each time is what lets any node see every acknowledged write."""
        return self._reader(self.log.state(), pinned)

    def write(self, request: Request | None, prepare: Prepare) -> Any:
        return self.log.append(request, lambda state: prepare(self._reader(state, False)))[1]

    def status(self) -> Status:
        state = self.log.state()

        def of(shard: int, node: int) -> Status:
            if node != self._members.own:
                return self._remote(shard, node, state).status()
            return self._replica(shard).status(state.position)

        return combined(self._on_each(range(self.settings.shards), of))

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        return self._maintain(replace(self.log.state(), position=position), False, False, seconds)

    def optimize(self, start: bool, seconds: float) -> bool:
        return self._maintain(self.log.state(), True, start, seconds)

    def _reader(self, state: CollectionState, pinned: bool) -> Reader:
        def scatter(shards: Sequence[int], read: Callable[[int, Reader], T]) -> list[T]:
            def on(shard: int, node: int) -> T:
                if node == self._members.own:
                    return read(shard, self._replica(shard).at(state.position, pinned))
                return read(shard, self._remote(shard, node, state, pinned))

            return self._on_each(shards, on, steady=pinned)

        return Shards(state, scatter, self._classes)

    def _remote(
        self, shard: int, node: int, state: CollectionState, pinned: bool = False
    ) -> RemoteShard:
        return RemoteShard(partial(self._members.call, node), self.uid, shard, state, pinned)

    def _on_each(
        self, shards: Sequence[int], work: Callable[[int, int], T], steady: bool = False
    ) -> list[T]:
        """Do work on one replica of each shard, all at once."""
        own, deadline = self._members.own, workers.deadline()
        *others, last = sorted(shards, key=lambda shard: own in self.holders(shard))

        def apart(shard: int) -> T:
            with workers.Allowance(deadline):
                return self._on_one(shard, work, steady)

        futures = {shard: self._pool.submit(apart, shard) for shard in others}
        result = self._on_one(last, work, steady)
        return [result if shard == last else futures[shard].result() for shard in shards]

    def _on_one(self, shard: int, work: Callable[[int, int], T], steady: bool) -> T:
        """A `steady` reader keeps to one replica, since only that one keeps its position."""
        members, holders = self._members, self.holders(shard)
        failure: Exception = Unavailable("none is alive")
        for _ in range(2):
            nodes = members.by_preference(holders)
            for node in sorted(nodes, key=holders.index) if steady else nodes:
                try:
                    with members.using(node):
                        return work(shard, node)
                except (Unavailable, DataLoss, ResourceExhausted) as error:
                    failure = error
            members.refresh()  # one may have just started
        if not isinstance(failure, Unavailable):
            raise failure
        raise Outdated(f"no replica of shard {shard} of {self.name!r} can answer: {failure}")

    def _maintain(
        self, state: CollectionState, optimize: bool, start: bool, seconds: float
    ) -> bool:
        """Whether every living replica is done. Leaders are asked first."""

        def on_shard(shard: int) -> bool:
            if not (nodes := self._members.living(self.holders(shard))):
                raise Unavailable(f"no replica of shard {shard} of {self.name!r} is alive")
            return all(
                self._remote(shard, node, state).maintain(optimize, start, seconds)
                for node in nodes
            )

        return all(list(self._pool.map(on_shard, range(self.settings.shards))))
