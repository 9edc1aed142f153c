"""Searching the shards for a few queries, where the way to them costs more than the search."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any, Protocol

from nearkin.core.rpc import Rpc, is_small
from nearkin.errors import DataLoss, ResourceExhausted, Unavailable
from nearkin_server import workers
from nearkin_server.cluster.remote_shard import RemoteSearch
from nearkin_server.cluster.sharding import Shards, merged, most_neighbors, shard_names
from nearkin_server.lazy import Slot, slots
from nearkin_server.shard.protocol import Nearest, Neighbors, SearchParams
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.space.vectors import Queries

_PLANS_KEPT = 64
# Each shard on another node takes a connection, and a place in that node's queue.
_MOST_SHARDS = 64

#: The errors of one replica that another may not have.
REPLICA_ERRORS = (Unavailable, DataLoss, ResourceExhausted)

#: Sends a call to another node, and gives a function that waits for the response.
Start = Callable[[Rpc], Callable[[], Any]]


class Replicas(Protocol):
    """Where the shards of one collection are, as this node sees it."""

    uid: str

    def layout(self) -> Hashable:
        """That of the shards which this node holds."""

    def choose(self) -> AbstractContextManager[Mapping[int, Start]]:
        """Pick a replica of each shard for one read. Those on this node are left out."""

    def snapshot(self, shard: int, position: int) -> Snapshot:
        """This node's replica of a shard."""


class PreparedShards(Shards):
    """`Shards` that last until the next write, and so keep plans as a snapshot does."""

    def __init__(self, shards: Shards, replicas: Replicas) -> None:
        super().__init__(shards.state, shards._scatter, shards._classes)
        # Plans are given the plain reader, since they must not refer to the one that keeps them.
        self._plain, self._replicas = shards, replicas
        self._plans, self._plans_with_values = slots(_PLANS_KEPT), slots(_PLANS_KEPT)

    @property
    def layout(self) -> Hashable:
        return self._replicas.layout()

    def prepared(self, key: Hashable, has_values: bool = False) -> Slot:
        return self._plans_with_values(key) if has_values else self._plans(key)

    def prepare_search(self, params: SearchParams, names: Sequence[str]) -> Nearest:
        if len(self._all) > _MOST_SHARDS:
            return self._plain.prepare_search(params, names)
        return _SmallSearch(self._plain, self._replicas, params, names).nearest


class _SmallSearch:
    """One prepared search, which any thread may use.

    A small call stays on the caller's thread. It sends its requests to the other nodes, searches
    this node's shards while they are under way, and then takes the responses. A large call, or one
    in which a replica fails, is left to `Shards`.
    """

    def __init__(
        self, shards: Shards, replicas: Replicas, params: SearchParams, names: Sequence[str]
    ) -> None:
        self._shards, self._replicas, self._params, self._names = shards, replicas, params, names
        schema = shards.state.schema
        self._all = range(schema.settings.shards)
        self._shard_names = shard_names(names, len(self._all))
        self._most_neighbors = most_neighbors(schema, names)
        self._has_values = params.where is not None or params.boost is not None
        self._remote = RemoteSearch(replicas.uid, shards.state, params, self._shard_names)
        # A snapshot keeps its own part of the plan under this, since a merge may replace it.
        self._key = object()

    def nearest(self, queries: Queries, k: int, dropped: int) -> Neighbors:
        count = queries.size
        if is_small(count, k) and count * k <= self._most_neighbors:
            try:
                return self._on_this_thread(queries, k, dropped)
            except REPLICA_ERRORS:
                pass
        params = self._params._replace(dropped=dropped)
        return self._shards.neighbours(queries, k, params, self._names)

    def _on_this_thread(self, queries: Queries, k: int, dropped: int) -> Neighbors:
        request = partial(self._remote.request, queries=queries, k=k, dropped=dropped)
        with self._replicas.choose() as elsewhere:
            waits = [start(request(shard)) for shard, start in elsewhere.items()]
            own = [self._own(shard) for shard in self._all if shard not in elsewhere]
            parts = _search_each(own, queries, k, dropped)
            parts += [self._remote.neighbors(wait(), queries) for wait in waits]
        return merged(parts, k, self._names)

    def _own(self, shard: int) -> Nearest:
        snapshot = self._replicas.snapshot(shard, self._shards.state.position)
        slot = snapshot.prepared(self._key, self._has_values)
        if slot.value is None:
            slot.value = snapshot.prepare_search(self._params, self._shard_names)
        nearest: Nearest = slot.value
        return nearest


def _search_each(
    searches: Sequence[Nearest], queries: Queries, k: int, dropped: int
) -> list[Neighbors]:
    """The first search's time tells whether the rest are worth spreading over the cores."""
    started = time.thread_time()
    parts = [nearest(queries, k, dropped) for nearest in searches[:1]]
    if rest := searches[1:]:
        seconds = (time.thread_time() - started) * len(rest)

        def search(some: slice) -> list[Neighbors]:
            return [nearest(queries, k, dropped) for nearest in rest[some]]

        parts += chain.from_iterable(workers.in_chunks(search, len(rest), seconds, len(rest)))
    return parts
