"""What `benchmarks.growth` loads along each axis but rows, and the jobs that it then times."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin import col

DIM = 12
#: The calls of a lone job, whose mean is taken, and the queries of a batch.
CALLS = 200
BATCH = 1000
VECTORS = np.random.default_rng(0).standard_normal((200_000, DIM), np.float32)
QUERIES = np.random.default_rng(1).standard_normal((BATCH, DIM), np.float32)


class Job(NamedTuple):
    """It is called with the `Run`, whose collection is `shop`, and with the number of the call."""

    name: str
    #: By how much the work that is asked for grows, when the axis grows ten times.
    needs: int
    call: Callable
    calls: int = CALLS


class Axis(NamedTuple):
    """A usual size, and what is done at that size and at ten times that."""

    usual: int
    #: From a size, to the rows of each collection as the arguments of `upsert`, by name.
    rows: Callable[[int], dict[str, dict]]
    #: By how much the stored data grows.
    needs: int
    jobs: list[Job]


def shop_of(count, labels=None, **fields):
    labels = np.where(VECTORS[:count, 0] > 0, "yes", "no") if labels is None else labels
    metadata = {"price": np.arange(count) % 1000, **fields}
    return {
        "ids": np.arange(count),
        "vectors": VECTORS[:count],
        "labels": labels,
        "metadata": metadata,
    }


def with_text(size):
    texts = [f"{row:010}" * (size // 10) for row in range(30_000)]
    return {"shop": shop_of(len(texts), text=texts)}


def with_fields(size):
    numbers = np.arange(30_000)
    kinds = [numbers, numbers / 7, numbers % 2 == 0, (numbers % 100).astype(str).astype(object)]
    return {"shop": shop_of(len(numbers), **{f"f{n}": kinds[n % 4] for n in range(size - 1)})}


def with_tenants(size):
    """Each has twenty rows."""
    tenants = np.char.add("tenant-", (np.arange(20 * size) % size).astype(str))
    return {"shop": shop_of(len(tenants), tenant=tenants)}


def with_collections(size):
    return {name: shop_of(100) for name in ["shop", *(f"shop-{n}" for n in range(size - 1))]}


def with_classes(size):
    """The number of rows stays the same. They lie around the centres of their classes."""
    classes = np.arange(30_000) % size
    rows = shop_of(len(classes), np.char.add("class-", classes.astype(str)))
    return {"shop": rows | {"vectors": VECTORS[-1 - classes] + 0.3 * rows["vectors"]}}


def tenant(number):
    return col("tenant") == f"tenant-{number}"


def search(name, needs=1, **options):
    return Job(name, needs, lambda run, n: run.shop.search(QUERIES[n], **options))


def classify(name, **options):
    return Job(name, 1, lambda run, n: run.shop.classify(QUERIES[n], **options))


def once(name, needs, call):
    return Job(name, needs, lambda run, _: call(run), 1)


def write(run, number):
    """One of the first rows again, with all its cells."""
    rows, own = run.rows["shop"], slice(number % 100, number % 100 + 1)
    metadata = {name: cells[own] for name, cells in rows["metadata"].items()}
    run.shop.upsert(
        rows["ids"][own], rows["vectors"][own], labels=rows["labels"][own], metadata=metadata
    )


def update(run, number):
    run.shop.update([number % 100], metadata={"price": [number]})


def update_text(run):
    rows = run.rows["shop"]
    run.shop.update(rows["ids"], metadata={"text": rows["metadata"]["text"][::-1]})


def create_and_drop(run, _):
    """The server may have as many collections as it allows, so one is dropped first."""
    run.db.drop_collection("shop-0")
    run.db.create_collection("shop-0", DIM)


def search_each(run, number):
    for name in run.rows:
        run.db.collection(name).search(QUERIES[number])


def then(first, job):
    return lambda run, n: (first(run, n), job.call(run, n))


SEARCH = search("search")
CLASSIFY = classify("classify")
INFO = Job("info", 1, lambda run, _: run.shop.info())
UPDATE = Job("update one cell", 1, update)
UPDATE_AND_SEARCH = Job("update, then search", 1, then(update, SEARCH))
WRITE_AND_CLASSIFY = Job("write a row, then classify", 1, then(write, CLASSIFY))
#: For the axes along which each row grows.
WIDE_ROWS = [
    SEARCH,
    search("search, one field", fields=["price"]),
    search("search, all fields", 10, fields=True),
    Job("search, filter", 1, lambda run, n: run.shop.search(QUERIES[n], where=col("price") == n)),
    search("search, group_by", group_by="price"),
    CLASSIFY,
    Job("get", 10, lambda run, n: run.shop.get([n])),
    once("scan", 10, lambda run: sum(map(len, run.shop.scan()))),
    UPDATE,
    UPDATE_AND_SEARCH,
    Job("add a bare row", 1, lambda run, n: run.shop.add(QUERIES[n])),
    Job("write a row", 10, write),
    Job("alter", 1, lambda run, n: run.shop.alter(recall=0.9 + n / 1000), 5),
    once("merge", 10, lambda run: run.shop.optimize()),
]

AXES = {
    "text": Axis(1000, with_text, 10, [INFO, *WIDE_ROWS, once("update all text", 10, update_text)]),
    # A collection has at most 256 fields, and `info` lists them.
    "fields": Axis(25, with_fields, 10, [INFO._replace(needs=10), *WIDE_ROWS]),
    "tenants": Axis(
        1000,
        with_tenants,
        10,
        [
            Job("search a tenant", 1, lambda run, n: run.shop.search(QUERIES[n], where=tenant(n))),
            Job(
                "batch, a tenant for each query",
                1,
                lambda run, _: run.shop.search(QUERIES, where=list(map(tenant, range(BATCH)))),
                3,
            ),
            search("search, group_by", group_by="tenant"),
            Job(
                "classify in a tenant", 1, lambda r, n: r.shop.classify(QUERIES[n], where=tenant(n))
            ),
            Job("count a tenant", 1, lambda run, n: run.shop.count(where=tenant(n))),
            Job("scan a tenant", 1, lambda run, n: list(run.shop.scan(tenant(n)))),
            Job("write a row", 1, write),
            WRITE_AND_CLASSIFY,
            Job(
                "update a tenant",
                1,
                lambda run, n: run.shop.update(where=tenant(n), metadata={"price": n}),
            ),
            Job("delete a tenant", 1, lambda run, n: run.shop.delete(where=tenant(500 + n)), 100),
        ],
    ),
    "collections": Axis(
        100,
        with_collections,
        10,
        [
            SEARCH,
            Job("search each in turn", 10, search_each, 2),
            INFO,
            Job("list", 10, lambda run, _: run.db.list_collections()),
            Job("metrics", 10, lambda run, _: run.metrics(), 5),
            Job("write a row", 1, write),
            Job("drop and create one", 1, create_and_drop, 20),
        ],
    ),
    "classes": Axis(
        1000,
        with_classes,
        1,
        [
            CLASSIFY,
            classify("classify, balanced", balanced=True),
            once("calibrate", 1, lambda run: run.shop.classify(QUERIES[0], coverage=0.7)),
            classify("classify, coverage", coverage=0.7),
            Job("batch, coverage", 1, lambda run, _: run.shop.classify(QUERIES, coverage=0.7), 3),
            search("search, group_by", group_by="label"),
            once("evaluate", 1, lambda run: run.shop.evaluate()),
            once("evaluate, f1_macro", 1, lambda run: run.shop.evaluate(scoring="f1_macro")),
            once("audit", 1, lambda run: run.shop.audit()),
            once("learn", 1, lambda run: run.shop.learn("learned")),
            WRITE_AND_CLASSIFY,
        ],
    ),
}
