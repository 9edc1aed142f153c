"""A collection whose shards are spread over the nodes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from nearkin.errors import Unavailable
from nearkin_server import workers
from nearkin_server.cluster.members import Members
from nearkin_server.cluster.remote_shard import RemoteShard
from nearkin_server.cluster.replica import Replica
from nearkin_server.cluster.sharding import Shards
from nearkin_server.cluster.small_search import REPLICA_ERRORS, PreparedShards, Start
from nearkin_server.collection.collection import Collection
from nearkin_server.collection.commits import Attempt
from nearkin_server.collection.status import Status, combined
from nearkin_server.shard.protocol import Classes, Outdated, Reader
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.storage.catalogue import Catalogue
from nearkin_server.storage.database import Execute
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.log import Log

T = TypeVar("T")


class OwnReplicas(Protocol):
    """The replicas that this node holds."""

    def replica(self, uid: str, shard: int) -> Replica:
        """It is opened if need be."""

    def open_replica(self, uid: str, shard: int) -> Replica | None:
        """As `replica`, but only if it is open already."""


class ClusterCollection(Collection):
    """One node's handle on a collection. It holds no rows: replicas, here or elsewhere, do."""

    def __init__(
        self,
        name: str,
        uid: str,
        log: Log,
        catalogue: Catalogue,
        members: Members,
        own: OwnReplicas,
        pool: ThreadPoolExecutor,
    ) -> None:
        super().__init__(name, uid, log, catalogue)
        self.settings = log.state().schema.settings
        self._members, self._own, self._pool = members, own, pool
        self._classes: dict[str, tuple[int, Classes]] = {}
        self._all = range(self.settings.shards)
        self._holds_all = all(members.own in self.holders(shard) for shard in self._all)
        self._latest: PreparedShards | None = None

    def holders(self, shard: int) -> list[int]:
        return self._members.holders(self.uid, shard, self.settings.replicas)

    def reader(self, pinned: bool = False) -> Reader:
        """Taking the log's state each time lets any node see every acknowledged write."""
        if not self._holds_all:
            workers.leave_event_loop()  # It must not wait for another node.
        state, latest = self.log.state(), self._latest
        if pinned:
            return self._reader(state, pinned)
        if latest is None or latest.state is not state:
            latest = self._latest = PreparedShards(self._reader(state, pinned), self)
        return latest

    def layout(self) -> Hashable:
        if not self._holds_all:  # Its reads never run on the event loop, whatever they cost.
            return None
        replicas = [self._own.open_replica(self.uid, shard) for shard in self._all]
        return tuple([replica and replica.shard.snapshot.layout for replica in replicas])

    def replica(self, shard: int) -> Replica:
        return self._own.replica(self.uid, shard)

    def snapshot(self, shard: int, position: int, pinned: bool = False) -> Snapshot:
        return self.replica(shard).at(position, pinned)

    def choose(self) -> AbstractContextManager[Mapping[int, Start]]:
        return nullcontext({}) if workers.is_on_event_loop() else self._least_busy()

    def status(self) -> Status:
        state = self.log.state()

        def of(shard: int, node: int) -> Status:
            if node != self._members.own:
                return self._remote(shard, node, state).status()
            return self.replica(shard).status(state.position)

        return combined(self._on_each(self._all, of))

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        return self._maintain(replace(self.log.state(), position=position), False, False, seconds)

    def optimize(self, start: bool, seconds: float) -> bool:
        return self._maintain(self.log.state(), True, start, seconds)

    def _commit(self, attempts: Sequence[Attempt]) -> None:
        self._check_and_log(attempts)  # Each replica applies the entries before it is next read.

    def _reader_at_end(self, execute: Execute) -> Reader:
        return self._reader(self.log.locked_state(execute), pinned=False)

    @contextmanager
    def _least_busy(self) -> Iterator[Mapping[int, Start]]:
        """A node that holds every shard, and is reading none, asks no other."""
        members, elsewhere = self._members, {}
        stays_here = self._holds_all and not members.is_busy(members.own)
        with ExitStack() as stack:
            for shard in self._all:
                nodes = [members.own] if stays_here else members.by_preference(self.holders(shard))
                if not nodes:
                    raise Unavailable(f"no replica of shard {shard} of {self.name!r} is alive")
                stack.enter_context(members.using(nodes[0]))
                if nodes[0] != members.own:
                    elsewhere[shard] = partial(members.start, nodes[0])
            yield elsewhere

    def _reader(self, state: CollectionState, pinned: bool) -> Shards:
        def scatter(shards: Sequence[int], read: Callable[[int, Reader], T]) -> list[T]:
            def on(shard: int, node: int) -> T:
                if node == self._members.own:
                    return read(shard, self.snapshot(shard, state.position, pinned))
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
        if workers.is_on_event_loop():  # Only a node that holds every shard reads there.
            with suppress(*REPLICA_ERRORS):
                return [work(shard, own) for shard in shards]
            raise workers.NotQuick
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
                except REPLICA_ERRORS as error:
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

        return all(list(self._pool.map(on_shard, self._all)))
