"""Every operation through every interface, beside a baseline in plain NumPy, Faiss or SQLite.

The cases between them cover both sizes, both kinds of id, every metric, narrow vectors, workers,
8 to 1,536 dimensions, and 10 and 100,000 classes. Each lone call has a query of its own. Times are
medians, in milliseconds.
"""

import argparse
import sqlite3
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count, cycle, permutations
from pathlib import Path
from typing import NamedTuple

import faiss
import grpc
import numpy as np
import pandas as pd
from scipy.stats import mode

import nearkin
from benchmarks.common import print_table, seconds, served
from benchmarks.datasets import clustered
from nearkin import col
from nearkin._transport.common import RESPONSES
from nearkin.core.rpc import path
from nearkin_server.cli.launch import COMMAND
from nearkin_server.index.kinds import FAISS_METRICS
from nearkin_server.space.metrics import METRICS
from tests.support import Awaiting


class Case(NamedTuple):
    rows: int
    dim: int
    metric: str
    text_ids: bool
    classes: int
    #: The quick index, by name. Under "auto", autotuning would start in the midst of the timing.
    index: str = "ivf"
    dtype: str | None = None
    workers: int = 1


CASES = {
    "small": Case(1000, 8, "l2", False, 10, "auto"),
    "small-wide": Case(1000, 1536, "l1", True, 10, "auto"),
    "large": Case(1_000_000, 8, "cosine", True, 100_000, "kdtree"),
    "large-dot": Case(1_000_000, 8, "dot", False, 10),
    "wide": Case(100_000, 1536, "l2", False, 100_000),
    "narrow": Case(150_000, 96, "cosine", True, 10, dtype="float16", workers=2),
    "bits": Case(150_000, 192, "hamming", False, 10),
}
# The wire adds nothing to see to a call this long, so only one client makes it.
LONG_SECONDS = 1


class Data:
    def __init__(self, case):
        vectors, clusters = clustered(case.rows + 1000, case.dim, min(case.dim, 48))
        if case.metric == "hamming":
            vectors = np.packbits(vectors > 0, axis=1)
        self.rows, self.queries = vectors[1000:], vectors[:1000]
        numbers = np.arange(case.rows)
        self.ids = np.char.add("item-", numbers.astype(str)) if case.text_ids else numbers
        self.labels = np.random.default_rng(0).integers(case.classes, size=case.rows)
        self.prices = numbers % 100
        self.tenants = np.random.default_rng(2).integers(case.rows // 50, size=case.rows)
        self.added = np.datetime_as_string(np.datetime64("2026") + numbers.astype("m8[s]"))
        self.kinds = clusters[1000:] % 10
        self.some = np.random.default_rng(1).permutation(case.rows)[:1000]


class Plain:
    """Unary calls on a bare channel, as another language makes them."""

    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self.close = self._channel.close

    def call(self, rpc):
        reply = self._channel.unary_unary(path(rpc.method))(rpc.serialised())
        return RESPONSES[rpc.method].FromString(reply)


def reads(shop, data):
    many, ids, cheap = data.queries, data.ids[data.some], col("price") < 10
    one, own_id = cycle(many).__next__, cycle(ids[:, None]).__next__
    tenants, serial = cycle(data.tenants.tolist()), count()
    likes, cursor = ids.reshape(100, 10).tolist(), shop.search(many[0]).cursor
    some_likes = cycle(ids.reshape(50, 20)).__next__
    shop.classify(many[0], target="kind", coverage=0.9)  # The first such call calibrates.

    def of_a_tenant():
        return col("tenant") == next(tenants)

    def new_and_broad():
        return (col("price") < 50) & (col("tenant") != -1 - next(serial))

    def new_on_text():
        return col("added").contains(f":{next(serial) % 60:02}") | (col("price") == -next(serial))

    def new_boost():
        return 1e-4 * (1 + next(serial) * 1e-6) * col("price")

    return {
        "get 1": lambda: shop.get(own_id()),
        "get 1,000": lambda: shop.get(ids),
        "count, filtered": lambda: shop.count(cheap),
        "count, new broad filter": lambda: shop.count(new_and_broad()),
        "info": shop.info,
        "scan all": lambda: sum(map(len, shop.scan())),
        "search 1": lambda: shop.search(one()).ids,
        "search 1,000": lambda: shop.search(many).ids,
        "search 1, exact": lambda: shop.search(one(), exact=True).ids,
        "search 1, filtered": lambda: shop.search(one(), where=cheap).ids,
        "search 1,000, filtered": lambda: shop.search(many, where=cheap).ids,
        "search 1, new tenant": lambda: shop.search(one(), where=of_a_tenant()).ids,
        "search 1, new broad filter": lambda: shop.search(one(), where=new_and_broad()).ids,
        "search 1, new text filter": lambda: shop.search(one(), where=new_on_text()).ids,
        "search 100, a tenant each": lambda: (
            shop.search(many[:100], where=[of_a_tenant() for _ in range(100)]).counts
        ),
        "search 1, new boost": lambda: shop.search(one(), boost=new_boost()).ids,
        "search 1, page 2": lambda: shop.search(many[0], after=cursor).ids,
        "search 1, diverse": lambda: shop.search(one(), diversity=0.3).ids,
        "search 1, to pandas": lambda: shop.search(one(), fields=True, vectors=True).to_pandas(),
        "within 1": lambda: shop.within(one(), 0.01, limit=100).ids,
        "similar 1": lambda: shop.similar(own_id()).ids,
        "recommend": lambda: shop.recommend(some_likes(), exclude=ids[:500], group_by="price").ids,
        "recommend, new broad filter": lambda: (
            shop.recommend(some_likes(), where=new_and_broad()).ids
        ),
        "recommend for 100": lambda: shop.recommend_batch(likes, where=cheap).counts,
        "classify 1": lambda: shop.classify(one()).labels,
        "classify 1, coverage": lambda: shop.classify(one(), target="kind", coverage=0.9).labels,
        "classify 1,000": lambda: shop.classify(many, vote="softmax").labels,
        "regress 1,000": lambda: shop.regress(many).values,
        "evaluate": lambda: shop.evaluate(task="classify"),
        "audit, filtered": lambda: shop.audit(task="classify", where=col("price") < 2),
    }


def writes(db, case, data):
    shop, ids = db.collection("shop"), data.ids[data.some]
    rows, labels, tenants = data.rows[data.some], data.labels[data.some], cycle(data.tenants)
    frame = pd.DataFrame({"price": data.prices[data.some], "tenant": data.tenants[data.some]})

    def retype():
        return [shop.alter(retype={"added": type}) for type in ("timestamp", "string")]

    def learn():
        shop.learn("learned", target="kind")
        db.drop_collection("learned")

    return {
        **({"learn, drop": learn} if case.metric != "hamming" else {}),
        "update 1": lambda: shop.update(ids[:1], labels=labels[:1]),
        "update 1,000": lambda: shop.update(ids, labels=labels),
        "update a tenant": lambda: shop.update(
            where=col("tenant") == next(tenants), metadata={"sale": True}
        ),
        "upsert 1": lambda: shop.upsert(ids[:1], rows[:1], labels=labels[:1]),
        "upsert 1,000": lambda: shop.upsert(ids, rows, labels=labels),
        "upsert 1,000, a frame": lambda: shop.upsert(ids, rows, metadata=frame),
        "upsert 1,000, replacing": lambda: shop.upsert(ids, rows, labels=labels, replace=True),
        "delete 1, upsert 1": lambda: (
            shop.delete(ids[:1]),
            shop.upsert(ids[:1], rows[:1], labels=labels[:1], metadata=frame[:1]),
        ),
        "alter: add, drop": lambda: (shop.alter(add={"stock": "int"}), shop.alter(drop="stock")),
        "alter: retype, and back": retype,
        "rename, and back": lambda: [db.rename_collection(*n) for n in permutations(["shop", "x"])],
    }


def baselines(case, data, folder):
    """Rows in a durable SQLite table, and exact search with a flat Faiss index."""
    rows = data.rows.copy()
    if case.metric == "cosine":
        faiss.normalize_L2(rows)
    if case.metric == "hamming":
        index, knn = faiss.IndexBinaryFlat(case.dim), faiss.knn_hamming
    else:
        index = faiss.IndexFlat(case.dim, FAISS_METRICS[METRICS[case.metric].kernel])
        knn = partial(faiss.knn, metric=index.metric_type)
    index.add(rows)
    table = sqlite3.connect(folder / "baseline.sqlite")
    table.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
        "CREATE TABLE t (id PRIMARY KEY, label, price, vector)"
    )

    def write(statement, parameters):
        with table:
            table.executemany(statement, parameters)

    def upsert(some):
        cells = (column[some].tolist() for column in (data.ids, data.labels, data.prices))
        write(
            "REPLACE INTO t VALUES (?, ?, ?, ?)", zip(*cells, map(bytes, rows[some]), strict=True)
        )

    def read(clause="", values=()):
        found = table.execute(f"SELECT * FROM t {clause}", values).fetchall()
        return np.frombuffer(b"".join(row[3] for row in found), rows.dtype)

    def nearest(queries, k=10):
        return index.search(queries, k)[1]

    def among(queries, mask):
        return knn(queries, rows[mask], 10)

    def vote(queries):
        return mode(data.labels[nearest(queries, 5)], axis=1)

    upsert(slice(None))
    one, many, some = data.queries[:1], data.queries, data.some
    ids, update = data.ids[some].tolist(), "UPDATE t SET label = ? WHERE id = ?"
    versions = count()  # SQLite does not sync a write that changes nothing
    return {
        "get 1": lambda: read("WHERE id = ?", ids[:1]),
        "get 1,000": lambda: read(f"WHERE id IN ({','.join('?' * 1000)})", ids),
        "count, filtered": lambda: np.count_nonzero(data.prices < 10),
        "count, new broad filter": lambda: np.count_nonzero(
            (data.prices < 50) & (data.tenants >= 0)
        ),
        "scan all": read,
        "search 1": lambda: nearest(one),
        "search 1,000": lambda: nearest(many),
        "search 1, exact": lambda: nearest(one),
        "search 1, filtered": lambda: among(one, data.prices < 10),
        "search 1,000, filtered": lambda: among(many, data.prices < 10),
        "search 1, new tenant": lambda: among(one, data.tenants == 1),
        "search 1, new broad filter": lambda: among(one, (data.prices < 50) & (data.tenants >= 0)),
        "within 1": lambda: nearest(one, 100),
        "similar 1": lambda: nearest(rows[:1], 11),
        "recommend": lambda: nearest(rows[some[:20]].mean(axis=0)[None].astype(rows.dtype), 540),
        "classify 1": lambda: vote(one),
        "classify 1,000": lambda: vote(many),
        "regress 1,000": lambda: data.labels[nearest(many, 5)].mean(axis=1),
        "update 1": lambda: write(update, [(next(versions), ids[0])]),
        "update 1,000": lambda: write(update, zip(versions, ids, strict=False)),
        "upsert 1": lambda: upsert(some[:1]),
        "upsert 1,000": lambda: upsert(some),
        "delete 1, upsert 1": lambda: (
            write("DELETE FROM t WHERE id = ?", [ids[:1]]),
            upsert(some[:1]),
        ),
    }


def milliseconds(work):
    """The first calls may import a library, fill a cache or gather evidence on recall. So the
    later half counts, unless the work is too slow to repeat."""
    times = [seconds(work)]
    while len(times) < 300 and sum(times[1:]) < 0.15 and times[0] < LONG_SECONDS:
        times.append(seconds(work))
    return np.median(times[len(times) // 2 :]) * 1e3


def time_each(works, table):
    """`works` has each client's operations."""
    for operation in next(iter(works.values())):
        row = table[operation] = {}
        for title, own in works.items():
            row[title] = milliseconds(own[operation])
            if len(row) == 1 and row[title] > LONG_SECONDS * 1e3:
                break


def load(db, case, data):
    settings = {"metric": case.metric, "dtype": case.dtype, "index": case.index}
    shop = db.create_collection("shop", case.dim, **settings)
    metadata = {
        "price": data.prices,
        "tenant": data.tenants,
        "added": data.added,
        "kind": data.kinds,
    }
    shop.upsert(data.ids, data.rows, labels=data.labels, metadata=metadata)
    shop.wait_until_indexed()
    return shop


def run_once(*arguments):
    """Some commands cannot be repeated, and each takes long enough to be timed once."""
    command = [*COMMAND, *map(str, arguments)]
    return seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)) * 1e3


def commands(server, case, data, folder):
    def run(*arguments, place=("--server", server.address)):
        return run_once(*arguments, *place)

    np.save(folder / "queries.npy", data.queries)
    queries, rows, shop = folder / "queries.npy", folder / "rows.parquet", ["-c", "shop"]
    id, restored = data.ids[0], ("--data", folder / "restored")
    vector = np.unpackbits(data.queries[0]) if case.metric == "hamming" else data.queries[0]
    search = "search", "--vector=" + ",".join(map(str, vector)), *shop
    times = {
        "search 1": run(*search),
        "search 1, by HTTP": run(*search, place=("--server", server.url)),
        "search 1,000": run("search", queries, *shop),
        "similar 1": run("search", "--like", id, *shop),
        "recommend": run("recommend", "--positive", id, *shop),
        "classify 1,000": run("classify", queries, *shop),
        "regress 1,000": run("regress", queries, *shop),
        "evaluate": run("evaluate", "--task", "classify", *shop),
        "audit, filtered": run("audit", "--task", "classify", "--where", "price < 2", *shop),
        "list": run("list"),
        "info": run("info", *shop),
        "alias": run("alias", "live=shop"),
        "alter": run("alter", "--add", "shelf=int", *shop),
        "delete": run("delete", id, *shop),
        "export": run("export", rows, *shop),
        "backup": run("backup", folder / "backup", *shop),
        "restore": run("restore", folder / "backup", place=restored),
        "check": run("check", place=restored),
        "search 1, on a directory": run(*search, place=restored),
        "import": run("import", rows, "-c", "imported", "--id", "id", "--index", "flat"),
        "rename": run("rename", "imported", "renamed"),
        "drop": run("drop", "renamed", "--yes"),
    }
    if case.rows <= 10_000:  # On more rows these take what the SDK's calls do, many times over.
        times["optimize"] = run("optimize", *shop)
        if case.metric != "hamming":
            times["learn, drop"] = run("learn", "by-command", "--target", "kind", *shop)
    return times


def measure(name, case):
    data = Data(case)
    with (
        tempfile.TemporaryDirectory() as root,
        served("--http-port", "0", "--workers", str(case.workers)) as (server, db),
        nearkin.open(Path(root, "local")) as local,
    ):
        table = {"load": {}}
        for title, client in (("in-process", local), ("gRPC", db)):
            table["load"][title] = seconds(partial(load, client, case, data)) * 1e3
        plain = nearkin.Client()
        plain._transport = Plain(server.address)
        clients = {
            "in-process": local,
            "HTTP": nearkin.Client(server.url),
            "async HTTP": Awaiting.connect(server.url),
            "gRPC": db,
            "async gRPC": Awaiting.connect(server.address),
            "plain gRPC": plain,
        }
        with nearkin.open(Path(root, "local"), read_only=True) as reader:
            readers = clients | {"read-only": reader}
            time_each({t: reads(own.collection("shop"), data) for t, own in readers.items()}, table)
        command_times = commands(server, case, data, Path(root))
        db.collection("shop").upsert(data.ids[:1], data.rows[:1])  # A command has deleted it.
        time_each({title: writes(own, case, data) for title, own in clients.items()}, table)
        for operation, time in command_times.items():
            table.setdefault(operation, {})["command"] = time
        for client in clients.values():
            client.close()
        server.stop()
        table["import"]["baseline"] = milliseconds(
            lambda: pd.read_parquet(Path(root, "rows.parquet"))
        )
        for operation, work in baselines(case, data, Path(root)).items():
            table[operation]["baseline"] = milliseconds(work)
    titles = [*readers, "command", "baseline"]
    print(f"\n{name}: {case}")
    rows = ([op, *(figure(own.get(title)) for title in titles)] for op, own in table.items())
    print_table(["ms", *titles], rows)


def figure(value):
    return "" if value is None else f"{value:,.{2 if value < 10 else 0}f}"


def start_up():
    def run(*command):
        return milliseconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    def serve():
        with served() as (_, db):
            db.list_collections()

    rows = [
        ["import nearkin", run(sys.executable, "-c", "import nearkin")],
        ["import numpy, grpc", run(sys.executable, "-c", "import numpy, grpc")],
        ["nearkin --help", run(*COMMAND, "--help")],
        ["nearkin serve, and a stop", milliseconds(serve)],
        ["nearkin demo", run_once("demo")],
    ]
    print_table(["start-up", "ms"], ([name, figure(time)] for name, time in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    start_up()
    for name in parser.parse_args().cases:
        measure(name, CASES[name])


if __name__ == "__main__":
    main()
