"""Searches that each name another tenant, beside a plain search and beside peers that index it.

It needs the `bench` extra, and initdb and postgres (with pgvector) on the PATH. Redis is left out,
since its vector sets have no index on attributes.
"""

import argparse
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import nearkin
from benchmarks import datasets, systems
from benchmarks.common import copy_of, in_turn, latencies, print_table, seconds
from benchmarks.systems import K

TENANTS = 10_000
CALLS = 300
WRITES_A_SECOND = 100


class Nearkin(systems.Nearkin):
    """The index is named, so that it is not replaced while the others are timed."""

    def load(self, rows, tenants):
        self.collection = self.db.create_collection("shop", rows.shape[1], index="ivf")
        self.collection.upsert(np.arange(len(rows)), rows, metadata={"tenant": tenants})
        self.collection.wait_until_indexed()

    def search(self, query, tenant):
        where = None if tenant is None else nearkin.col("tenant") == tenant
        return self.collection.search(query, K, where=where).ids[0]

    def write(self, id, row, tenant):
        self.collection.upsert([id], row, metadata={"tenant": [tenant]})

    def in_process(self):
        enter = self._stack.enter_context
        db = enter(nearkin.open(enter(copy_of(self._folder))))
        return self.altered(collection=db.collection("shop"))


class Pgvector(systems.Pgvector):
    """A B-tree on the tenant, with the table in its order, and an exact sort of the matches.

    HNSW would serve only the few largest tenants, which are far from the median call.
    """

    def load(self, rows, tenants):
        execute = self.connection.execute
        execute(f"CREATE TABLE t (id int PRIMARY KEY, tenant text, v vector({rows.shape[1]}))")
        with self.connection.cursor().copy("COPY t FROM STDIN (FORMAT BINARY)") as stream:
            stream.set_types(["int4", "text", "vector"])
            for id in tenants.argsort().tolist():
                stream.write_row((id, tenants[id], rows[id]))
        execute("CREATE INDEX ON t (tenant)")
        execute("VACUUM ANALYZE t")
        execute("CHECKPOINT")
        execute("SET plan_cache_mode = force_generic_plan")

    def search(self, query, tenant):
        sql = f"SELECT id FROM t WHERE tenant = %s ORDER BY v <-> %b LIMIT {K}"
        return [id for (id,) in self.connection.execute(sql, (tenant, query), prepare=True)]

    def write(self, id, row, tenant):
        self._connections[-1].execute("UPDATE t SET v = %b WHERE id = %s", (row, id), prepare=True)


class Qdrant(systems.Qdrant):
    """As its guide to many tenants says: a tenant index, and a graph for each tenant alone."""

    def load(self, rows, tenants):
        q = self.q
        config = q.EdgeConfig(
            q.EdgeVectorParams(rows.shape[1], q.Distance.Euclid),
            hnsw_config=q.HnswIndexConfig(
                m=0, ef_construct=100, full_scan_threshold=10_000, payload_m=16
            ),
            optimizers=q.EdgeOptimizersConfig(default_segment_number=1),
        )
        self.shard = q.EdgeShard.create(str(self._folder), config)
        self._stack.callback(self.shard.close)
        index = q.KeywordIndexParams(is_tenant=True)
        self.shard.update(q.UpdateOperation.create_field_index("tenant", index))
        for ids in np.array_split(np.arange(len(rows)), len(rows) // 2000 + 1):
            self._upsert(ids.tolist(), rows[ids].tolist(), tenants[ids].tolist())
        self.shard.optimize()

    def search(self, query, tenant):
        q = self.q
        where = q.Filter([q.FieldCondition("tenant", match=q.MatchValue(tenant))])
        request = q.QueryRequest(K, query=q.Query.Nearest(query.tolist()), filter=where)
        return [point.id for point in self.shard.query(request)]

    def write(self, id, row, tenant):
        self._upsert([id], [row.tolist()], [tenant])

    def _upsert(self, ids, rows, tenants):
        cells = zip(ids, rows, tenants, strict=True)
        points = [self.q.Point(id, row, {"tenant": tenant}) for id, row, tenant in cells]
        self.shard.update(self.q.UpdateOperation.upsert_points(points))


@contextmanager
def writing(system, rows, tenants):
    """Rows are written again as they are, so the true neighbours stay the same."""
    stop, rng = threading.Event(), np.random.default_rng()

    def write():
        due = time.perf_counter()
        while not stop.wait(max((due := due + 1 / WRITES_A_SECOND) - time.perf_counter(), 0)):
            id = int(rng.integers(len(rows)))
            system.write(id, rows[id], tenants[id])

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def recall(system, calls, rows, tenants):
    found = wanted = 0
    for query, tenant in calls:
        own = np.flatnonzero(tenants == tenant)
        distances = np.linalg.norm(rows[own].astype(float) - query, axis=1)
        good = own[distances <= np.sort(distances)[:K][-1] * (1 + 1e-6)]
        found += np.isin(system.search(query, tenant), good).sum()
        wanted += min(K, len(own))
    return found / wanted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--peers", nargs="*", default=["pgvector", "Qdrant engine"])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    rows, queries = np.split(datasets.clustered(options.rows + 5000, 128, 24)[0], [options.rows])
    names = np.array([f"tenant-{number}" for number in rng.permutation(TENANTS)])
    shares = 1 / np.arange(1, TENANTS + 1)  # Zipf's law: the largest has a tenth of the rows.
    tenants = rng.choice(names, options.rows, p=shares / shares.sum())
    # The median tenant is small, and the tenant of the median row is some seventy times as large.
    traffic = {"plain": [None], "tenants alike": np.unique(tenants), "tenants by size": tenants}

    def calls(kind):
        asked = rng.choice(traffic[kind], CALLS).tolist()
        return list(zip(queries[rng.integers(len(queries), size=CALLS)], asked, strict=True))

    def times(system, kind, writes):
        with writing(system, rows, tenants) if writes else ExitStack():
            return latencies(lambda call: system.search(*call), calls(kind))

    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        entrants, loads = {}, {}
        kinds = {"nearkin, HTTP": Nearkin, "pgvector": Pgvector, "Qdrant engine": Qdrant}
        for name in ["nearkin, HTTP", *options.peers]:
            entrants[name] = system = kinds[name](Path(tempfile.mkdtemp(dir=root)), stack)
            loads[name] = f"{seconds(partial(system.load, rows, tenants)):.0f}"
        entrants["nearkin, in-process"] = entrants["nearkin, HTTP"].in_process()
        cases = [
            (name, kind)
            for name, system in entrants.items()
            for kind in traffic
            if kind != "plain" or isinstance(system, Nearkin)
        ]
        results = []
        for writes in False, True:
            works = {case: partial(times, entrants[case[0]], case[1], writes) for case in cases}
            # In the first round, indexes on the field are built and evidence is gathered.
            results.append(in_turn(works, options.repeats + 1))
        table = []
        for name, kind in cases:
            measured = (
                ""
                if kind == "plain"
                else f"{recall(entrants[name], calls(kind), rows, tenants):.3f}"
            )
            at_rest, written = (result[name, kind] for result in results)
            figures = [
                np.median(at_rest[0]),
                *np.percentile(at_rest[1:], [50, 99]),
                *np.percentile(written[1:], [50, 99]),
            ]
            table.append(
                [name, kind, measured, *(f"{us:,.0f}" for us in figures), loads.get(name, "")]
            )
        times_header = ["first 300, p50 µs", "p50", "p99", "with writes, p50", "p99"]
        print_table(["", "calls", "recall", *times_header, "load, s"], table)


if __name__ == "__main__":
    main()
