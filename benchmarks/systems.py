"""nearkin and its peers behind one interface. Every server binds loopback, with telemetry off.

A system loads rows with a label and a "lot", one of 10,000 numbers from `FIRST_LOT` on. `searcher`
gives a function from one query and a `Lots` filter or None to ids, and `batch` takes many queries.
Connections and threads are made before anything is timed.
"""

import copy
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nearkin
from benchmarks.common import copy_of, free_port, loaded
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.faiss_loader import faiss

K = 10
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BEAMS = (10, 14, 20, 24, 28, 34, 40, 48, 56, 68, 80, 100, 140, 200, 400, 1000)
#: Any lower bound under this keeps the same rows, so a filter can be new and its answer known.
FIRST_LOT = 1_000_000
_CALLERS = ThreadPoolExecutor(CORES)


class Lots(NamedTuple):
    """A filter that keeps the lots from `low` up to, but not including, `high`."""

    low: int
    high: int

    @property
    def share(self):
        return (self.high - FIRST_LOT) / 10_000


class System:
    is_server = True
    #: Its knob, from least to most effort.
    efforts = BEAMS
    async_searcher = None
    #: Whether it is measured with no filter, and with filters.
    plain = filtered = True

    def __init__(self, folder, stack):
        """Start it in `folder`; `stack` ends it."""

    def batch(self, queries, effort, lots=None):
        """By default, one caller for each core sends single queries."""
        search = self.searcher(effort)
        return across_cores(lambda _, part: [search(query, lots) for query in part], queries)

    def variants(self):
        """Other ways to call the same loaded system, by what they add to its name."""
        return {}

    def altered(self, **attributes):
        other = copy.copy(self)
        vars(other).update(attributes)
        return other


def across_cores(run, items):
    """Give each core's number and its part of the items to `run`, and join the results."""
    parts = _CALLERS.map(run, range(CORES), np.array_split(items, CORES))
    return [ids for part in parts for ids in part]


def start(stack, command, connect, **options):
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    )
    stack.callback(process.wait)
    stack.callback(process.send_signal, 2)
    for _ in range(300):
        try:
            return connect()
        except Exception:
            time.sleep(0.1)
    return connect()


class Nearkin(System):
    """A server over HTTP. Its load includes `optimize()`."""

    efforts = (0.8, 0.9, 0.95, 0.97, 0.99)

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self.address = f"http://127.0.0.1:{(port := free_port())}"
        self._server = stack.enter_context(ServerProcess(folder, "--http-port", str(port)))
        self.db = stack.enter_context(nearkin.Client(self.address))

    def load(self, data, lots):
        self.collection = loaded(self.db, data, metadata={"lot": lots})
        self.collection.optimize()

    def variants(self):
        name, enter = self.collection.name, self._stack.enter_context
        over_grpc = enter(nearkin.Client(self._server.address)).collection(name)
        # Nothing is being written, so a copy of the directory is whole.
        in_process = enter(nearkin.open(enter(copy_of(self._folder)))).collection(name)
        return {
            "gRPC": self.altered(
                collection=over_grpc, address=self._server.address, filtered=False
            ),
            "in-process": self.altered(collection=in_process, is_server=False, async_searcher=None),
        }

    def batch(self, queries, effort, lots=None):
        return self.collection.search(queries, K, recall=effort, where=_where(lots)).ids

    def searcher(self, effort):
        search = self.collection.search
        return lambda query, lots: search(query, K, recall=effort, where=_where(lots)).ids[0]

    async def async_searcher(self, effort, stack):
        db = await stack.enter_async_context(nearkin.AsyncClient(self.address))
        collection = db.collection(self.collection.name)

        async def search(query):
            return (await collection.search(query, K, recall=effort)).ids[0]

        return search


class QuickNearkin(Nearkin):
    """The index that a load ends with. It is named, so that it is not replaced at rest."""

    filtered = False

    def load(self, data, lots):
        self.collection = loaded(self.db, data, metadata={"lot": lots}, index="ivf")

    def variants(self):
        return {}


def _where(lots):
    return lots and (nearkin.col("lot") >= lots.low) & (nearkin.col("lot") < lots.high)


class Redis(System):
    """Vector sets, which know only cosine, with their default 8-bit codes."""

    flags = ()

    def __init__(self, folder, stack):
        import redis

        self.port = free_port()
        self.client = redis.Redis("127.0.0.1", self.port)
        command = ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--dir", folder]
        start(stack, [*command, "--save", ""], self.client.ping)

    def load(self, data, lots):
        def add(_, ids):
            for part in np.array_split(ids, len(ids) // 500):
                pipeline = self.client.pipeline(transaction=False)
                for id in part.tolist():
                    attributes = json.dumps({"lot": int(lots[id]), "label": int(data.labels[id])})
                    row = data.rows[id].tobytes()
                    pipeline.execute_command(
                        "VADD", "set", "FP32", row, id, "CAS", "SETATTR", attributes
                    )
                pipeline.execute()
            return []

        across_cores(add, np.arange(len(data.rows)))

    def _command(self, query, effort, lots=None):
        command = ["VSIM", "set", "FP32", query.tobytes(), "COUNT", K, "EF", effort, *self.flags]
        if lots:
            test = f".lot >= {lots.low} and .lot < {lots.high}"
            command += ["FILTER", test, "FILTER-EF", round(2 * effort / lots.share)]
        return command

    def batch(self, queries, effort, lots=None):
        def run(_, part):
            pipeline = self.client.pipeline(transaction=False)
            for query in part:
                pipeline.execute_command(*self._command(query, effort, lots))
            return [list(map(int, ids)) for ids in pipeline.execute()]

        return across_cores(run, queries)

    def searcher(self, effort):
        execute = self.client.execute_command
        return lambda query, lots: list(map(int, execute(*self._command(query, effort, lots))))

    async def async_searcher(self, effort, stack):
        import redis.asyncio

        client = await stack.enter_async_context(
            redis.asyncio.Redis(host="127.0.0.1", port=self.port)
        )

        async def search(query):
            return list(map(int, await client.execute_command(*self._command(query, effort))))

        return search

    def variants(self):
        return {"NOTHREAD": self.altered(flags=["NOTHREAD"])}


class Pgvector(System):
    """With a filter, the planner often picks the far slower of its two plans, so each is forced in
    turn: HNSW with an iterative scan, and a B-tree with an exact sort of the matches."""

    uses_btree = False

    def __init__(self, folder, stack):
        import psycopg
        from pgvector.psycopg import register_vector

        # PostgreSQL refuses to run as root.
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if user:
            folder.parent.chmod(0o711)
            folder.chmod(0o777)
        data, port = folder / "data", free_port()
        init = ["initdb", "-D", data, "-U", "bench", "-A", "trust"]
        subprocess.run(init, check=True, stdout=subprocess.DEVNULL, cwd=folder, **user)
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "shared_buffers=2GB"]
        settings += ["maintenance_work_mem=2GB", "max_wal_size=8GB", "jit=off"]
        command = ["postgres", "-D", data, "-p", port, *(f"--{s}" for s in settings)]
        dsn = f"host=127.0.0.1 port={port} user=bench dbname=postgres"
        connect = partial(psycopg.connect, dsn, autocommit=True)
        self.connection = start(stack, command, connect, cwd=folder, **user)
        self.connection.execute("CREATE EXTENSION vector")
        self._connections = [self.connection, *(connect() for _ in range(CORES - 1))]
        for connection in self._connections:
            register_vector(connection)
            connection.execute("SET hnsw.iterative_scan = relaxed_order")

    def load(self, data, lots):
        execute = self.connection.execute
        # The cosine data has unit length, where the inner product ranks alike and costs less.
        self._operator, kind = ("<->", "l2") if data.metric == "l2" else ("<#>", "ip")
        execute(f"CREATE TABLE t (id int, lot int, label int, v vector({data.rows.shape[1]}))")
        with self.connection.cursor().copy("COPY t FROM STDIN (FORMAT BINARY)") as stream:
            stream.set_types(["int4", "int4", "int4", "vector"])
            for row in zip(
                range(len(lots)),
                lots.tolist(),
                data.labels.tolist(),
                data.rows,
                strict=True,
            ):
                stream.write_row(row)
        execute(f"CREATE INDEX ON t USING hnsw (v vector_{kind}_ops)")
        execute("CREATE INDEX ON t (lot)")
        execute("ANALYZE t")
        for connection in self._connections:
            connection.execute("SET enable_seqscan = off")

    def variants(self):
        return {"B-tree": self.altered(uses_btree=True, plain=False, efforts=BEAMS[:1])}

    def _nearest(self, vector, lots):
        lot, distance = "lot", f"v {self._operator} {vector}"
        # Adding zero hides an expression from its index.
        if self.uses_btree:
            distance = f"({distance}) + 0"
        else:
            lot = "lot + 0"
        where = f"WHERE {lot} >= %(low)s AND {lot} < %(high)s" if lots else ""
        return f"SELECT id FROM t {where} ORDER BY {distance} LIMIT {K}"

    def batch(self, queries, effort, lots=None):
        """One statement for each core, which joins the queries to their neighbours."""
        sql = f"SELECT array({self._nearest('q', lots)}) FROM unnest(%(queries)b::vector[]) AS q"

        def run(core, part):
            values = {"queries": list(part)} | (lots._asdict() if lots else {})
            self._connections[core].execute(f"SET hnsw.ef_search = {effort}")
            return [ids for (ids,) in self._connections[core].execute(sql, values)]

        return across_cores(run, queries)

    def searcher(self, effort):
        connection = self.connection
        connection.execute(f"SET hnsw.ef_search = {effort}")

        def search(query, lots):
            values = {"query": query} | (lots._asdict() if lots else {})
            rows = connection.execute(self._nearest("%(query)b", lots), values, prepare=True)
            return [id for (id,) in rows]

        return search


class Chroma(System):
    def __init__(self, folder, stack):
        import chromadb

        port, settings = free_port(), chromadb.Settings(anonymized_telemetry=False)
        command = [Path(sys.executable).with_name("chroma"), "run", "--host", "127.0.0.1"]
        self.client = start(
            stack,
            [*command, "--port", port, "--path", folder],
            lambda: chromadb.HttpClient("127.0.0.1", port, settings=settings),
            env=os.environ | {"ANONYMIZED_TELEMETRY": "False"},
        )

    def load(self, data, lots):
        # A loaded index keeps its `ef_search`, so the beam is widened by asking for more results.
        configuration = {"hnsw": {"space": data.metric, "ef_search": K}}
        self.collection = self.client.create_collection(
            "bench", configuration=configuration, embedding_function=None
        )
        for ids in np.array_split(np.arange(len(lots)), len(lots) // 5000 + 1):
            cells = [{"lot": int(lots[id]), "label": int(data.labels[id])} for id in ids]
            self.collection.add(list(map(str, ids)), data.rows[ids], metadatas=cells)

    def _query(self, queries, effort, lots):
        where = lots and {"$and": [{"lot": {"$gte": lots.low}}, {"lot": {"$lt": lots.high}}]}
        found = self.collection.query(queries, n_results=effort, where=where, include=[])
        return [list(map(int, ids[:K])) for ids in found["ids"]]

    def batch(self, queries, effort, lots=None):
        return across_cores(lambda _, part: self._query(part, effort, lots), queries)

    def searcher(self, effort):
        return lambda query, lots: self._query(query[None], effort, lots)[0]


class Qdrant(System):
    """Qdrant's engine in this process, with 8-bit codes and rescoring."""

    is_server = filtered = False

    def __init__(self, folder, stack):
        import qdrant_edge

        self.q, self._folder, self._stack = qdrant_edge, folder, stack

    def load(self, data, lots):
        q = self.q
        distance = {"l2": q.Distance.Euclid, "cosine": q.Distance.Cosine, "dot": q.Distance.Dot}
        config = q.EdgeConfig(
            q.EdgeVectorParams(data.rows.shape[1], distance[data.metric]),
            quantization_config=q.ScalarQuantizationConfig(q.ScalarType.Int8, always_ram=True),
            optimizers=q.EdgeOptimizersConfig(default_segment_number=1),
        )
        self.shard = q.EdgeShard.create(str(self._folder), config)
        self._stack.callback(self.shard.close)
        if self.filtered:  # An index that exists before the graph adds links for its filters.
            self.shard.update(
                q.UpdateOperation.create_field_index("lot", q.PayloadSchemaType.Integer)
            )
        for ids in np.array_split(np.arange(len(lots)), len(lots) // 2000 + 1):
            cells = zip(
                ids.tolist(),
                data.rows[ids].tolist(),
                lots[ids].tolist(),
                data.labels[ids].tolist(),
                strict=True,
            )
            points = [
                q.Point(id, row, {"lot": lot, "label": label}) for id, row, lot, label in cells
            ]
            self.shard.update(q.UpdateOperation.upsert_points(points))
        self.shard.optimize()
        self.shard.flush()

    def _requests(self, effort):
        q = self.q
        params = q.SearchParams(
            effort, quantization=q.QuantizationSearchParams(rescore=True, oversampling=1.5)
        )

        def request(query, lots):
            test = lots and q.FieldCondition("lot", range=q.RangeFloat(gte=lots.low, lt=lots.high))
            nearest, where = q.Query.Nearest(query.tolist()), test and q.Filter([test])
            return q.QueryRequest(K, query=nearest, filter=where, params=params)

        return request

    def batch(self, queries, effort, lots=None):
        request = self._requests(effort)

        def run(_, part):
            requests = self.q.QueryBatchRequest([request(query, lots) for query in part])
            return [[point.id for point in own] for own in self.shard.query_batch(requests)]

        return across_cores(run, queries)

    def searcher(self, effort):
        request = self._requests(effort)
        return lambda query, lots: [point.id for point in self.shard.query(request(query, lots))]


class QdrantWithPayloadIndex(Qdrant):
    plain, filtered = False, True


class FaissHnsw(System):
    """Faiss's HNSW as a bare library: no ids, filters or storage."""

    is_server = filtered = False

    def load(self, data, lots):
        # The cosine data has unit length, where Euclidean distance ranks alike.
        self._index = faiss.IndexHNSWFlat(data.rows.shape[1], 32)
        self._index.hnsw.efConstruction = 100
        self._index.add(data.rows)

    def batch(self, queries, effort, lots=None):
        return self._index.search(queries, K, params=faiss.SearchParametersHNSW(efSearch=effort))[1]

    def searcher(self, effort):
        params = faiss.SearchParametersHNSW(efSearch=effort)
        return lambda query, _: self._index.search(query[None], K, params=params)[1][0]


class ScikitLearn(System):
    """Exact search, where all the others are approximate."""

    is_server = filtered = False
    efforts = ("exact",)

    def load(self, data, lots):
        from sklearn.neighbors import NearestNeighbors

        # Its Euclidean path is its fastest, and ranks unit vectors as cosine does.
        self._model = NearestNeighbors(n_neighbors=K).fit(data.rows)

    def batch(self, queries, effort, lots=None):
        return self._model.kneighbors(queries, return_distance=False)

    def searcher(self, effort):
        return lambda query, _: self.batch(query[None], effort)[0]


SYSTEMS = {
    "nearkin": Nearkin,
    "nearkin, quick index": QuickNearkin,
    "Redis": Redis,
    "pgvector": Pgvector,
    "Chroma": Chroma,
    "Qdrant engine": Qdrant,
    "Qdrant engine, payload index": QdrantWithPayloadIndex,
    "Faiss HNSW": FaissHnsw,
    "scikit-learn, exact": ScikitLearn,
}
