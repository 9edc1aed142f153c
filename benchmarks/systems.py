"""nearkin and its peers behind one interface. Every server binds loopback, with telemetry off.

A system loads rows with a label and a "lot" from 0 to 9,999. `below` keeps the lots under it.
`searcher` and `async_searcher` give a function from one query to its ids, and `batch` takes many.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import nearkin
from benchmarks.common import free_port, loaded
from nearkin_server.cli.launch import ServerProcess

K = 10
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BEAMS = (10, 14, 20, 24, 28, 34, 40, 48, 56, 68, 80, 100, 140, 200, 400, 1000)


class System:
    is_server = True
    #: Its knob, from least to most effort.
    efforts = BEAMS
    async_searcher = None

    def __init__(self, folder, stack):
        """Start it in `folder`; `stack` ends it."""

    def settle(self):
        """Any tuning that it offers after a load."""

    def batch(self, queries, effort, below=None):
        """By default, one caller for each core sends single queries."""

        def run(part):
            return list(map(self.searcher(effort, below), part))

        return across_cores(run, queries)


def across_cores(run, queries):
    with ThreadPoolExecutor(CORES) as pool:
        return [ids for part in pool.map(run, np.array_split(queries, CORES)) for ids in part]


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
    efforts = (0.8, 0.9, 0.95, 0.97, 0.99)

    def __init__(self, folder, stack):
        self.address = stack.enter_context(ServerProcess(folder)).address
        self.db = stack.enter_context(nearkin.Client(self.address))

    def load(self, data, sample_keys):
        self.collection = loaded(self.db, data, metadata={"lot": sample_keys})

    def settle(self):
        self.collection.optimize()

    def _options(self, effort, below):
        return {"recall": effort} | ({"where": nearkin.col("lot") < below} if below else {})

    def batch(self, queries, effort, below=None):
        return self.collection.search(queries, K, **self._options(effort, below)).ids

    def searcher(self, effort, below=None):
        options = self._options(effort, below)
        return lambda query: self.collection.search(query, K, **options).ids[0]

    async def async_searcher(self, effort, stack):
        db = await stack.enter_async_context(nearkin.AsyncClient(self.address))
        collection = db.collection(self.collection.name)

        async def search(query):
            return (await collection.search(query, K, recall=effort)).ids[0]

        return search


class NearkinInProcess(Nearkin):
    is_server = False
    async_searcher = None

    def __init__(self, folder, stack):
        self.db = stack.enter_context(nearkin.open(folder))


class Redis(System):
    """Vector sets, which know only cosine, with their default 8-bit codes."""

    flags = ()

    def __init__(self, folder, stack):
        import redis

        self.port = free_port()
        self.client = redis.Redis("127.0.0.1", self.port)
        command = ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--dir", folder]
        start(stack, [*command, "--save", ""], self.client.ping)

    def load(self, data, sample_keys):
        def add(ids):
            for part in np.array_split(ids, len(ids) // 500):
                pipeline = self.client.pipeline(transaction=False)
                for id in part.tolist():
                    attributes = json.dumps(
                        {"lot": int(sample_keys[id]), "label": int(data.labels[id])}
                    )
                    row = data.rows[id].tobytes()
                    pipeline.execute_command(
                        "VADD", "set", "FP32", row, id, "CAS", "SETATTR", attributes
                    )
                pipeline.execute()
            return []

        across_cores(add, np.arange(len(data.rows)))

    def _command(self, query, effort, below=None):
        command = ["VSIM", "set", "FP32", query.tobytes(), "COUNT", K, "EF", effort, *self.flags]
        if below:
            command += ["FILTER", f".lot < {below}", "FILTER-EF", 2 * effort * 10_000 // below]
        return command

    def batch(self, queries, effort, below=None):
        def run(part):
            pipeline = self.client.pipeline(transaction=False)
            for query in part:
                pipeline.execute_command(*self._command(query, effort, below))
            return [list(map(int, ids)) for ids in pipeline.execute()]

        return across_cores(run, queries)

    def searcher(self, effort, below=None):
        execute = self.client.execute_command
        return lambda query: list(map(int, execute(*self._command(query, effort, below))))

    async def async_searcher(self, effort, stack):
        import redis.asyncio

        client = await stack.enter_async_context(
            redis.asyncio.Redis(host="127.0.0.1", port=self.port)
        )

        async def search(query):
            return list(map(int, await client.execute_command(*self._command(query, effort))))

        return search

    def without_threads(self):
        other = object.__new__(Redis)
        vars(other).update(vars(self), flags=["NOTHREAD"])
        return other


class Pgvector(System):
    def __init__(self, folder, stack):
        import psycopg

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
        self._dsn = f"host=127.0.0.1 port={port} user=bench dbname=postgres"
        self.connection = start(
            stack, command, lambda: psycopg.connect(self._dsn, autocommit=True), cwd=folder, **user
        )
        self.connection.execute("CREATE EXTENSION vector")

    def load(self, data, sample_keys):
        from pgvector.psycopg import register_vector

        execute = self.connection.execute
        register_vector(self.connection)
        # The cosine data has unit length, where the inner product ranks alike and costs less.
        self._operator, kind = ("<->", "l2") if data.metric == "l2" else ("<#>", "ip")
        execute(f"CREATE TABLE t (id int, lot int, label int, v vector({data.rows.shape[1]}))")
        with self.connection.cursor().copy("COPY t FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int4", "int4", "int4", "vector"])
            for row in zip(
                range(len(sample_keys)),
                sample_keys.tolist(),
                data.labels.tolist(),
                data.rows,
                strict=True,
            ):
                copy.write_row(row)
        execute(f"CREATE INDEX ON t USING hnsw (v vector_{kind}_ops)")
        execute("CREATE INDEX ON t (lot)")
        execute("ANALYZE t")

    def searcher(self, effort, below=None):
        import psycopg
        from pgvector.psycopg import register_vector

        connection = psycopg.connect(self._dsn, autocommit=True)
        register_vector(connection)
        connection.execute(f"SET hnsw.ef_search = {effort}")
        connection.execute(f"SET hnsw.iterative_scan = {'relaxed_order' if below else 'off'}")
        where = f"WHERE lot < {below}" if below else ""
        sql = f"SELECT id FROM t {where} ORDER BY v {self._operator} %b LIMIT {K}"
        return lambda query: [id for (id,) in connection.execute(sql, [query], prepare=True)]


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

    def load(self, data, sample_keys):
        # A loaded index keeps its `ef_search`, so the beam is widened by asking for more results.
        configuration = {"hnsw": {"space": data.metric, "ef_search": K}}
        self.collection = self.client.create_collection(
            "bench", configuration=configuration, embedding_function=None
        )
        for ids in np.array_split(np.arange(len(sample_keys)), len(sample_keys) // 5000 + 1):
            cells = [{"lot": int(sample_keys[id]), "label": int(data.labels[id])} for id in ids]
            self.collection.add(list(map(str, ids)), data.rows[ids], metadatas=cells)

    def _query(self, queries, effort, below):
        where = {"lot": {"$lt": below}} if below else None
        found = self.collection.query(queries, n_results=effort, where=where, include=[])
        return [list(map(int, ids[:K])) for ids in found["ids"]]

    def batch(self, queries, effort, below=None):
        return across_cores(lambda part: self._query(part, effort, below), queries)

    def searcher(self, effort, below=None):
        return lambda query: self._query(query[None], effort, below)[0]


class Qdrant(System):
    """Qdrant's engine in this process, with 8-bit codes and rescoring."""

    is_server = False

    def __init__(self, folder, stack):
        import qdrant_edge

        self.q, self._folder, self._stack = qdrant_edge, folder, stack

    def load(self, data, sample_keys):
        q = self.q
        distance = {"l2": q.Distance.Euclid, "cosine": q.Distance.Cosine, "dot": q.Distance.Dot}
        config = q.EdgeConfig(
            q.EdgeVectorParams(data.rows.shape[1], distance[data.metric]),
            quantization_config=q.ScalarQuantizationConfig(q.ScalarType.Int8, always_ram=True),
            optimizers=q.EdgeOptimizersConfig(default_segment_number=1),
        )
        self.shard = q.EdgeShard.create(str(self._folder), config)
        self._stack.callback(self.shard.close)
        for ids in np.array_split(np.arange(len(sample_keys)), len(sample_keys) // 2000 + 1):
            cells = zip(
                ids.tolist(),
                data.rows[ids].tolist(),
                sample_keys[ids].tolist(),
                data.labels[ids].tolist(),
                strict=True,
            )
            points = [
                q.Point(id, row, {"lot": lot, "label": label}) for id, row, lot, label in cells
            ]
            self.shard.update(q.UpdateOperation.upsert_points(points))
        self.shard.optimize()
        self.shard.flush()

    def settle(self):
        self.shard.update(
            self.q.UpdateOperation.create_field_index("lot", self.q.PayloadSchemaType.Integer)
        )

    def _requests(self, effort, below):
        q = self.q
        where = q.Filter([q.FieldCondition("lot", range=q.RangeFloat(lt=below))]) if below else None
        params = q.SearchParams(
            effort, quantization=q.QuantizationSearchParams(rescore=True, oversampling=1.5)
        )
        return lambda query: q.QueryRequest(
            K, query=q.Query.Nearest(query.tolist()), filter=where, params=params
        )

    def searcher(self, effort, below=None):
        request = self._requests(effort, below)
        return lambda query: [point.id for point in self.shard.query(request(query))]


class ScikitLearn(System):
    is_server = False
    efforts = ("exact",)

    def load(self, data, sample_keys):
        self._rows, self._lots, self._fitted = data.rows, sample_keys, {}
        self._model(None)

    def _model(self, below):
        from sklearn.neighbors import NearestNeighbors

        if below not in self._fitted:
            ids = np.flatnonzero(self._lots < (below or np.inf))
            # Its Euclidean path is its fastest, and ranks unit vectors as cosine does.
            self._fitted[below] = ids, NearestNeighbors(n_neighbors=K).fit(self._rows[ids])
        return self._fitted[below]

    def batch(self, queries, effort, below=None):
        ids, model = self._model(below)
        return ids[model.kneighbors(queries, return_distance=False)]

    def searcher(self, effort, below=None):
        return lambda query: self.batch(query[None], effort, below)[0]


SYSTEMS = {
    "nearkin": Nearkin,
    "nearkin in-process": NearkinInProcess,
    "Redis": Redis,
    "pgvector": Pgvector,
    "Chroma": Chroma,
    "Qdrant engine": Qdrant,
    "scikit-learn": ScikitLearn,
}
