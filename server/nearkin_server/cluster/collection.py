"""A collection whose shards are spread over the nodes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from nearkin.errors import DataLoss, ResourceExhausted, Unavailable
from nearkin_server import workers
from nearkin_server.cluster.members import Members
from nearkin_server.cluster.remote_shard import RemoteShard
from nearkin_server.cluster.replica import Replica
from nearkin_server.cluster.sharding import Shards
from nearkin_server.collection.collection import Collection
from nearkin_server.collection.commits import Attempt
from nearkin_server.collection.status import Status, combined
from nearkin_server.shard.protocol import Classes, Outdated, Reader
from nearkin_server.storage.catalogue import Catalogue
from nearkin_server.storage.database import Execute
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.log import Log

T = TypeVar("T")


class ClusterCollection(Collection):
    """One node's handle on a collection. It holds no rows: replicas, here or elsewhere, do."""

    def __init__(
        self,
        name: str,
        uid: str,
        log: Log,
        catalogue: Catalogue,
        members: Members,
        replica: Callable[[int], Replica],
        pool: ThreadPoolExecutor,
    ) -> None:
        super().__init__(name, uid, log, catalogue)
        self.settings = log.state().schema.settings
        self._members, self._replica, self._pool = members, replica, pool
        self._classes: dict[str, tuple[int, Classes]] = {}

    def holders(self, shard: int) -> list[int]:
        return self._members.holders(self.uid, shard, self.settings.replicas)

    def reader(self, pinned: bool = False) -> Reader:
        """Reading the log's state each time lets any node see every acknowledged write."""
        return self._reader(self.log.state(), pinned)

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

    def _commit(self, attempts: Sequence[Attempt]) -> None:
        self._check_and_log(attempts)  # Each replica applies the entries before it is next read.

    def _reader_at_end(self, execute: Execute) -> Reader:
        return self._reader(self.log.locked_state(execute), pinned=False)

    def _reader(self, state: CollectionState, pinned: bool) -> Reader:
        def scatter(shards: Sequence[int], read: Callable[[int, Reader], T]) -> list[T]:
            def on(shard: int, node: int) -> T:
                if node == self._members.own:
                    return read(shard, self._replica(shard).at(state.position, pinned))
                return read(shard, self._remote(shard, node, state, pinned))

            return self._on_each(shards, on, pinned)

        return Shards(state, scatter, self._classes)

    def _remote(
        self, shard: int, node: int, state: CollectionState, pinned: bool = False
    ) -> RemoteShard:
        return RemoteShard(partial(self._members.call, node), self.uid, shard, state, pinned)

    def _on_each(
        self, shards: Sequence[int], work: Callable[[int, int], T], pinned: bool = False
    ) -> list[T]:
        """Do work on one replica of each shard, all at once."""
        own, deadline = self._members.own, workers.deadline()
        *others, last = sorted(shards, key=lambda shard: own in self.holders(shard))

        def on_pool(shard: int) -> T:
            with workers.Allowance(deadline):
                return self._on_one(shard, work, pinned)

        futures = {shard: self._pool.submit(on_pool, shard) for shard in others}
        result = self._on_one(last, work, pinned)
        return [result if shard == last else futures[shard].result() for shard in shards]

    def _on_one(self, shard: int, work: Callable[[int, int], T], pinned: bool) -> T:
        """A `pinned` reader keeps to one replica, since only that one keeps its position."""
        members, holders = self._members, self.holders(shard)
        failure: Exception = Unavailable("none is alive")
        for _ in range(2):
            nodes = members.by_preference(holders)
            for node in sorted(nodes, key=holders.index) if pinned else nodes:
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
