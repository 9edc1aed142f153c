"""The engine of one node."""

import logging
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from nearkin.errors import FailedPrecondition, InvalidArgument, NearkinError, NotFound
from nearkin_server import workers
from nearkin_server.cluster.collection import ClusterCollection
from nearkin_server.cluster.leases import LeasedCatalogue, LeasedLog, Leases
from nearkin_server.cluster.members import Members
from nearkin_server.cluster.postgres import TAKE_LOCK
from nearkin_server.cluster.replica import Replica
from nearkin_server.cluster.shared_store import SharedFiles, Store
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.naming import NewCollection
from nearkin_server.memory import MemoryBudget, release_freed
from nearkin_server.shard.optimizer.scheduler import Scheduler
from nearkin_server.shard.reader import ShardKey, ShardReader
from nearkin_server.storage.catalogue import Names
from nearkin_server.storage.database import Database, Execute
from nearkin_server.storage.log import Log, latest_states

logger = logging.getLogger(__name__)

_FOLLOW_SECONDS = 0.1


class ClusterEngine(Engine):
    """Every collection of a cluster, and the replicas that this node holds. The node makes it.

    Its thread "nearkin-follow" keeps the replicas up with the catalogue, the logs and the
    manifests. Calls reach other nodes' shards through the pool "nearkin-scatter".
    """

    def __init__(
        self,
        database: Database,
        store: Store,
        cache: Path,
        members: Members,
        memory: MemoryBudget,
        is_worker: bool = False,
    ) -> None:
        """`is_worker` says that it serves reads beside the node's first process."""
        self._leases = Leases(database)
        super().__init__(LeasedCatalogue(database, self._leases), memory)
        self._database, self._store, self._cache, self._members = database, store, cache, members
        self._scheduler = Scheduler(memory)
        self._pool = ThreadPoolExecutor(128, "nearkin-scatter")
        self._collections: dict[str, ClusterCollection] = {}
        self._replicas: dict[tuple[str, int], Replica] = {}
        self._opening: dict[tuple[str, int], threading.Lock] = {}
        self._errors: dict[object, str] = {}
        self._is_worker = is_worker
        self._following = threading.Lock()
        self._closed = threading.Event()
        self.follow()  # a node serves only once it has its shards
        self._follower = threading.Thread(target=self._keep_up, name="nearkin-follow", daemon=True)
        self._follower.start()

    def collection(self, uid: str) -> ClusterCollection:
        if (collection := self._collections.get(uid)) is None:
            workers.leave_event_loop()
            names = self.names()
            name, log = names.name(names.uid(uid)), LeasedLog(self._database, uid, self._leases)
            collection = ClusterCollection(
                name, uid, log, self._catalogue, self._members, self, self._pool
            )
            collection = self._collections.setdefault(uid, collection)
        return collection

    def replica(self, uid: str, shard: int) -> Replica:
        """This node's copy of a shard, which is opened if need be."""
        if replica := self._replicas.get((uid, shard)):
            return replica
        workers.leave_event_loop()
        collection, members = self.collection(uid), self._members
        holders = collection.holders(shard)
        if shard >= collection.settings.shards or members.own not in holders:
            raise InvalidArgument(f"this node does not hold shard {shard} of {collection.name!r}")
        with self._opening.setdefault((uid, shard), threading.Lock()):
            if (uid, shard) not in self._replicas:
                folder = f"{uid[1:]}/{shard}"
                self._replicas[uid, shard] = Replica(
                    collection.name,
                    collection.log,
                    SharedFiles(self._cache / folder, self._store, folder),
                    shard,
                    self._scheduler,
                    lambda: not self._is_worker and members.living(holders)[:1] == [members.own],
                    self._is_worker,
                )
            return self._replicas[uid, shard]

    def open_replica(self, uid: str, shard: int) -> Replica | None:
        return self._replicas.get((uid, shard))

    def shards(self) -> dict[ShardKey, ShardReader]:
        return {key: replica.shard for key, replica in self._replicas.copy().items()}

    def follow(self) -> None:
        with self._following:
            self._catch_up()

    def close(self) -> None:
        self.jobs.close()
        self._closed.set()
        self._follower.join()
        for replica in self._replicas.values():
            replica.close()
        self._scheduler.close()

    def _lay_out(self, new: NewCollection, execute: Execute) -> None:
        settings, nodes = new.state.schema.settings, self._members.size
        if settings.replicas > nodes:
            raise FailedPrecondition(
                f"{settings.replicas} replicas need as many nodes, not {nodes}"
            )
        Log(self._database, new.uid).create(execute, new.state, settings.shards)

    def _remove(self, uid: str, execute: Execute) -> None:
        execute(TAKE_LOCK, uid)
        LeasedLog(self._database, uid, self._leases).remove(execute)

    def _follow(self, names: Names) -> None:
        """Each node follows the catalogue by itself, in `_keep_up`."""

    def _recover(self) -> None:
        """A change holds nothing on this node until the catalogue shows it."""

    def _keep_up(self) -> None:
        while not self._closed.wait(_FOLLOW_SECONDS):
            with self._logged("the catalogue"):
                self.follow()

    def _catch_up(self) -> None:
        if self._is_worker:  # It has no heartbeat to do this.
            self._members.refresh()
        # These are listed before the catalogue is read. The other way round, a collection that is
        # made in between would be taken for a dropped one, and would lose its files.
        known = {*self._collections, *(uid for uid, _ in list(self._replicas))}
        uids = set(self._catalogue.read().uids.values())
        for uid in known - uids:
            self._collections.pop(uid, None)
            self._errors.pop(uid, None)
            for key in [key for key in list(self._replicas) if key[0] == uid]:
                self._replicas.pop(key).close()
                self._opening.pop(key, None)
            shutil.rmtree(self._cache / uid[1:], ignore_errors=True)
            self._store.remove_folder(uid[1:])
        if known - uids:
            release_freed()
        for uid, shard, version, position in latest_states(self._database):
            with self._logged(uid), workers.Allowance(alone=True):
                if self._members.own in self.collection(uid).holders(shard):
                    self.replica(uid, shard).follow(position, version)

    @contextmanager
    def _logged(self, subject: str) -> Iterator[None]:
        """A failure is logged once, and the next round tries again."""
        try:
            yield
            self._errors.pop(subject, None)
        except NotFound:
            pass  # it has been dropped
        except Exception as error:
            if self._errors.get(subject) != str(error):
                is_fault = not isinstance(error, NearkinError)
                logger.error("%s cannot be followed: %s", subject, error, exc_info=is_fault)
            self._errors[subject] = str(error)
