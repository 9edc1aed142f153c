"""Every operation through every interface, beside a baseline in plain NumPy, Faiss or SQLite.

The cases between them cover both sizes, both kinds of id, every metric but hamming, 8 and 1,536
dimensions, and 10 and 100,000 classes. Times are medians, in milliseconds.
"""

import argparse
import sqlite3
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count, cycle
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


CASES = {
    "small": Case(1000, 8, "l2", False, 10),
    "small-wide": Case(1000, 1536, "l1", True, 10),
    "large": Case(1_000_000, 8, "cosine", True, 100_000),
    "large-dot": Case(1_000_000, 8, "dot", False, 10),
    "wide": Case(100_000, 1536, "l2", False, 100_000),
}


class Data:
    def __init__(self, case):
        vectors, _ = clustered(case.rows + 1000, case.dim, min(case.dim, 48))
        self.rows, self.queries = vectors[1000:], vectors[:1000]
        numbers = np.arange(case.rows)
        self.ids = np.char.add("item-", numbers.astype(str)) if case.text_ids else numbers
        self.labels = np.random.default_rng(0).integers(case.classes, size=case.rows)
        self.prices = numbers % 100
        self.tenants = np.random.default_rng(2).integers(case.rows // 50, size=case.rows)
        self.added = np.datetime_as_string(np.datetime64("2026") + numbers.astype("m8[s]"))
        self.some = np.random.default_rng(1).permutation(case.rows)[:1000]


class Plain:
    """Unary calls on a bare channel, as another language makes them."""

    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self.close = self._channel.close

    def call(self, rpc):
        reply = self._channel.unary_unary(path(rpc.method))(rpc.serialised())
        return RESPONSES[rpc.method].FromString(reply)


def operations(shop, data):
    one, many, ids, cheap = data.queries[0], data.queries, data.ids[data.some], col("price") < 10
    rows, labels = data.rows[data.some], data.labels[data.some]
    tenants, serial = cycle(data.tenants.tolist()), count()
    frame = pd.DataFrame({"price": data.prices[data.some], "tenant": data.tenants[data.some]})
    likes, cursor = ids.reshape(100, 10).tolist(), shop.search(one).cursor

    def of_a_tenant():
        return col("tenant") == next(tenants)

    def new_and_wide():
        return (col("price") < 50) & (col("tenant") != -1 - next(serial))

    def retype():
        return [shop.alter(retype={"added": type}) for type in ("timestamp", "string")]

    return {
        "get 1": lambda: shop.get(ids[:1]),
        "get 1,000": lambda: shop.get(ids),
        "count, filtered": lambda: shop.count(cheap),
        "scan all": lambda: sum(map(len, shop.scan())),
        "search 1": lambda: shop.search(one).ids,
        "search 1,000": lambda: shop.search(many).ids,
        "search 1, exact": lambda: shop.search(one, exact=True).ids,
        "search 1, filtered": lambda: shop.search(one, where=cheap).ids,
        "search 1,000, filtered": lambda: shop.search(many, where=cheap).ids,
        "search 1, new tenant": lambda: shop.search(one, where=of_a_tenant()).ids,
        "search 1, new wide filter": lambda: shop.search(one, where=new_and_wide()).ids,
        "search 100, a tenant each": lambda: (
            shop.search(many[:100], where=[of_a_tenant() for _ in range(100)]).counts
        ),
        "search 1, boosted": lambda: shop.search(one, boost=1e-4 * col("price")).ids,
        "search 1, page 2": lambda: shop.search(one, after=cursor).ids,
        "search 1, to pandas": lambda: shop.search(one, fields=True, vectors=True).to_pandas(),
        "within 1": lambda: shop.within(one, 0.01, limit=100).ids,
        "similar 1": lambda: shop.similar(ids[:1]).ids,
        "recommend": lambda: shop.recommend(ids[:20], exclude=ids[:500], group_by="price").ids,
        "recommend for 100": lambda: shop.recommend_batch(likes, where=cheap).counts,
        "classify 1": lambda: shop.classify(one).labels,
        "classify 1,000": lambda: shop.classify(many, vote="softmax").labels,
        "regress 1,000": lambda: shop.regress(many).values,
        "evaluate": lambda: shop.evaluate(task="classify"),
        "audit, filtered": lambda: shop.audit(task="classify", where=col("price") < 2),
        "update 1": lambda: shop.update(ids[:1], labels=labels[:1]),
        "update 1,000": lambda: shop.update(ids, labels=labels),
        "update a tenant": lambda: shop.update(where=of_a_tenant(), metadata={"sale": True}),
        "upsert 1": lambda: shop.upsert(ids[:1], rows[:1], labels=labels[:1]),
        "upsert 1,000": lambda: shop.upsert(ids, rows, labels=labels),
        "upsert 1,000, a frame": lambda: shop.upsert(ids, rows, metadata=frame),
        "delete 1, upsert 1": lambda: (
            shop.delete(ids[:1]),
            shop.upsert(ids[:1], rows[:1], labels=labels[:1], metadata=frame[:1]),
        ),
        "alter: add, drop": lambda: (shop.alter(add={"stock": "int"}), shop.alter(drop="stock")),
        "alter: retype, and back": retype,
    }


def baselines(case, data, folder):
    """Rows in a durable SQLite table, and exact search with a flat Faiss index."""
    rows = data.rows.copy()
    if case.metric == "cosine":
        faiss.normalize_L2(rows)
    index = faiss.IndexFlat(case.dim, FAISS_METRICS[METRICS[case.metric].kernel])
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
        return np.frombuffer(b"".join(row[3] for row in found), np.float32)

    def nearest(queries, k=10):
        return index.search(queries, k)[1]

    def among(queries, mask):
        return faiss.knn(queries, rows[mask], 10, index.metric_type)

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
        "scan all": read,
        "search 1": lambda: nearest(one),
        "search 1,000": lambda: nearest(many),
        "search 1, exact": lambda: nearest(one),
        "search 1, filtered": lambda: among(one, data.prices < 10),
        "search 1,000, filtered": lambda: among(many, data.prices < 10),
        "search 1, new tenant": lambda: among(one, data.tenants == 1),
        "search 1, new wide filter": lambda: among(one, (data.prices < 50) & (data.tenants >= 0)),
        "within 1": lambda: nearest(one, 100),
        "similar 1": lambda: nearest(rows[:1], 11),
        "recommend": lambda: nearest(rows[some[:20]].mean(axis=0)[None], 540),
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
    """The first call may import a library, so it counts only if it is too slow to repeat."""
    times = [seconds(work)]
    while len(times) < 200 and sum(times[1:]) < 0.4 and times[0] < 1.5:
        times.append(seconds(work))
    return f"{np.median(times[1:] or times) * 1e3:,.2f}"


def load(db, case, data):
    shop = db.create_collection("shop", case.dim, metric=case.metric)
    metadata = {"price": data.prices, "tenant": data.tenants, "added": data.added}
    shop.upsert(data.ids, data.rows, labels=data.labels, metadata=metadata)
    shop.wait_until_indexed()
    return shop


def commands(address, data, folder):
    def run(*arguments, place=("--server", address)):
        """Some commands cannot be repeated, and each takes long enough to be timed once."""
        command = [*COMMAND, *map(str, [*arguments, *place])]
        work = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        return f"{seconds(work) * 1e3:,.0f}"

    np.save(folder / "queries.npy", data.queries)
    queries, rows, shop = folder / "queries.npy", folder / "rows.parquet", ["-c", "shop"]
    id, restored = data.ids[0], ("--data", folder / "restored")
    return {
        "search 1": run("search", "--vector=" + ",".join(map(str, data.queries[0])), *shop),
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
        "alter": run("alter", "--add", "stock=int", *shop),
        "delete": run("delete", id, *shop),
        "export": run("export", rows, *shop),
        "backup": run("backup", folder / "backup", *shop),
        "restore": run("restore", folder / "backup", place=restored),
        "check": run("check", place=restored),
        "import": run("import", rows, "-c", "imported", "--id", "id", "--index", "flat"),
        "rename": run("rename", "imported", "renamed"),
        "drop": run("drop", "renamed", "--yes"),
    }


def measure(name, case):
    data = Data(case)
    with (
        tempfile.TemporaryDirectory() as root,
        served("--http-port", "0") as (server, db),
        nearkin.open(Path(root, "local")) as local,
    ):
        plain = nearkin.Client()
        plain._transport = Plain(server.address)
        loads = {}
        for title, client in (("in-process", local), ("sync", db)):
            loads[title] = f"{seconds(lambda: load(client, case, data)) * 1e3:,.0f}"  # noqa: B023
        awaited = Awaiting.connect(server.address)
        clients = {"in-process": local, "sync": db, "async": awaited, "plain gRPC": plain}
        clients["HTTP"] = nearkin.Client(server.url)
        clients["read-only"] = nearkin.open(Path(root, "local"), read_only=True)
        works = {title: operations(own.collection("shop"), data) for title, own in clients.items()}
        table = {"load": loads}
        for operation in works["sync"]:
            if operation == "update 1":  # The writes come last.
                del works["read-only"]
                clients["read-only"].close()
            table[operation] = {title: milliseconds(own[operation]) for title, own in works.items()}
        for operation, figure in commands(server.address, data, Path(root)).items():
            table.setdefault(operation, {})["command"] = figure
        awaited.close()
        server.stop()
        local.close()
        table["import"]["baseline"] = milliseconds(
            lambda: pd.read_parquet(Path(root, "rows.parquet"))
        )
        for operation, work in baselines(case, data, Path(root)).items():
            table[operation]["baseline"] = milliseconds(work)
    titles = [*clients, "command", "baseline"]
    print(f"\n{name}: {case}")
    print_table(
        ["ms", *titles], ([o, *(own.get(t, "") for t in titles)] for o, own in table.items())
    )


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
    ]
    print_table(["start-up", "ms"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    start_up()
    for name in parser.parse_args().cases:
        measure(name, CASES[name])


if __name__ == "__main__":
    main()
