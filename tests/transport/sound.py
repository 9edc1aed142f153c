"""Requests that a server accepts, which use each feature of the contract, and their collections."""

import base64
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import numpy as np
from google.protobuf import json_format

import nearkin
from nearkin import col
from nearkin.core.rpc import Rpc
from nearkin_server.service import archive
from nearkin_server.service.methods import METHODS

#: These are made anew now and then, as requests drop and alter them.
COLLECTIONS = {
    "l2": {"dim": 2},
    "l1": {"dim": 2, "metric": "l1", "dtype": "float64", "scale": nearkin.Scale.fit(np.eye(2))},
    "cosine": {"dim": 2, "metric": "cosine", "dtype": "float16"},
    "dot": {"dim": 2, "metric": "dot", "dtype": "int8"},
    "bits": {"dim": 8, "metric": "hamming"},
}
#: This one is made once, and only read.
INDEXED = "indexed"
NOW = datetime(2026, 5, 1, tzinfo=UTC)
TABLE = {"size": [1.5, None, 3] * 10, "town": ["a", "b", None] * 10, "seen": [NOW] * 30}


def cells(rows):
    return {
        "price": np.arange(rows) / 2,
        "stock": np.arange(rows) % 7,
        "sold": [True, False] * (rows // 2),
        "title": ["Star", None] * (rows // 2),
        "tags": [["a"], None] * (rows // 2),
        "sizes": [[1, 2], []] * (rows // 2),
        "added": [NOW - timedelta(hours=hours) for hours in range(rows)],
        "attrs": [{"size": [4, 5]}, {"size": "x"}] * (rows // 2),
    }


def refill(db):
    """Bring the collections back to the state in which the sound requests are accepted."""
    rng, labels, existing = np.random.default_rng(0), [0, 1] * 15, set(db.list_collections())
    db.set_aliases(dict.fromkeys(db.list_aliases()))
    for name in existing - {INDEXED}:
        db.drop_collection(name)
    for name, settings in COLLECTIONS.items():
        rows = rng.integers(2, size=(30, 8)) if name == "bits" else rng.integers(1, 99, (30, 2))
        db.create_collection(name, **settings).add(rows, labels=labels, metadata=cells(30))
    db.create_collection("table", scale=nearkin.Scale.fit(TABLE)).add(TABLE, labels=labels)
    db.create_collection("spare", 2, fields={"a": "int"}).add([[1, 2]], metadata={"a": [1]})
    db.create_collection("here", 2)
    if INDEXED not in existing:
        indexed = db.create_collection(INDEXED, 2, index="ivf")
        indexed.add(rng.normal(size=(5000, 2)), labels=[0, 1] * 2500, metadata=cells(5000))
        indexed.wait_until_indexed()


class _Recorder:
    """A transport that keeps each request, by method."""

    def __init__(self, transport):
        self._transport, self.requests = transport, defaultdict(list)

    def call(self, rpc):
        request = METHODS[rpc.method].request.FromString(rpc.serialised())
        if hasattr(request, "request_id"):  # Each variation would be refused as a reused id.
            request.request_id = ""
        self.requests[rpc.method].append(request.SerializeToString())
        return self._transport.call(rpc)

    def __getattr__(self, name):
        return getattr(self._transport, name)


def record(address):
    """Serialised requests by method, each of which this server has just accepted."""
    with nearkin.Client(address) as db:
        refill(db)
        db._transport = recorder = _Recorder(db._transport)
        for calls in (_reads, _predictions, _writes, _changes, _unpacked):
            calls(db)
    return recorder.requests


def _reads(db):
    shop, indexed, queries = db.collection("l2"), db.collection(INDEXED), [[1, 2], [3, 4]]
    near = nearkin.km_from("price", "stock", (1, 2))
    filters = [
        (col("price") < 9) & ~col("title").is_null(),
        col("tags").contains_any(["a"]) | col("sizes").contains_all([1]) | (col("sold") == True),  # noqa: E712
        (col("attrs")["size"][0] == 4) & col("title").startswith("S"),
        col("stock").isin([1, 2]) & (col("added") <= NOW),
        (near < 900) & (col("price") / col("stock") > 0.1),
    ]
    boosts = [
        0.5 * col("stock").log1p() + col("added").decay(NOW, timedelta(days=1)),
        near.decay(0, 10) + col("attrs")["size"][1] * (col("stock") > 0),
    ]
    for where in filters:
        shop.search(queries, where=where, fields=True, vectors=True)
        shop.count(where)
    for boost in boosts:
        shop.search(queries, 3, boost=boost, group_by="stock", per_group=2, exclude=[[1], [2, 3]])
        shop.similar([1, 2], boost=boost, where=filters[:2], diversity=0.5, missing="skip")
        shop.recommend([1, 2], negative=[[3, 4.5]], boost=boost, strategy="best")
    shop.search(queries, where=filters[2:4], recall=0.9, fields=["tags"])
    shop.within(queries, radius=50, limit=5, where=filters[:2], exclude=[1], fields=True)
    shop.within(queries, radius=50, where=filters[0], exact=True, vectors=True)
    shop.similar([1], source="dot", where=filters[0], fields=["added"], vectors=True)
    shop.recommend([1, 2], positive_weights=[1, 2], where=filters[0], source="l1", fields=True)
    shop.recommend_batch([[1, 2], [3]], negative=[[4], []], where=filters[:2], exclude=[[5], [6]])
    for call, query in (indexed.search, [1, 2]), (indexed.similar, [1]), (indexed.recommend, [1]):
        call(query, after=call(query, after=None).cursor)
    db.collection("bits").search([[0, 1] * 4])
    db.collection("table").search(TABLE)
    shop.get([1, 2], fields=["attrs"], vectors=False)
    db.collection("table").get([1, 99], missing="skip")
    list(shop.scan(filters[0], fields=["price"], vectors=False))
    list(indexed.scan(col("price") < 5, page_size=6))
    shop.info()


def _predictions(db):
    shop, queries, where = db.collection("l2"), [[1, 2], [3, 4]], col("price") < 12
    shop.classify(queries, 3, where=where, balanced=True)
    shop.classify(queries, coverage=0.5, explain=True)
    shop.regress(queries, target="price", coverage=0.5, vote="softmax", temperature=1)
    db.collection("table").classify(TABLE)
    shop.evaluate(where=where, scoring="f1_macro")
    shop.evaluate(target="price")
    shop.audit(where=where)
    shop.audit(target="price")
    shop.learn("new", scoring="balanced_accuracy")
    db.drop_collection("new")


def _writes(db):
    shop, rows = db.collection("l2"), [[1, 2], [3, 4]]
    shop.upsert([1, 2], rows, labels=[0, 1], metadata=cells(2), replace=True)
    shop.upsert([3, 4], rows, metadata=[{"price": 1}, {"title": "x"}])
    shop.add(rows, labels=[0, 1], metadata=cells(2))
    shop.update([3, 99], metadata=[{"price": 1}, {"title": "x"}], missing="skip")
    shop.update(where=col("price") > 12, metadata={"sold": True})
    shop.delete([28, 29], where=col("price") > 14)
    db.collection("bits").upsert([1], [[0, 1] * 4])
    db.collection("table").upsert([1], {"size": [None], "town": ["c"], "seen": [NOW]})
    shop.wait_until_indexed()
    shop.optimize()


def _changes(db):
    """Each comes with its opposite, so that it can be accepted again."""
    spare = db.collection("spare")
    spare.alter(add={"b": "json"}, retype={"a": "string"}, recall=0.9, index="flat")
    spare.alter(drop=["b"], retype={"a": "int"})
    spare.alter(rename={"a": "c"})
    spare.alter(rename={"c": "a"})
    db.rename_collection("here", "there")
    db.rename_collection("there", "here")
    db.set_aliases({"live": "l2"})
    db.set_aliases({"live": None})
    db.create_collection("new", 2, fields={"a": "timestamp"}, index="hnsw", exist_ok=True)
    db.drop_collection("new")
    db.create_collection("new", scale=nearkin.Scale.fit(TABLE))
    db.drop_collection("new")
    for name in ("l1", "table"):
        archive.load(db, archive.fetch(db, [name]), {name: "new"}, {})
        db.drop_collection("new")
    db.list_collections()
    db.server_version()


def _unpacked(db):
    """The forms that callers in other languages write, and the SDK does not."""
    vectors, ids = {"values": [1, 2, 3, 4], "dim": 2}, {"ints": [1, 2]}
    metadata = {
        "price": {"floats": [1], "present": [True, False]},
        "sold": {"bools": [True, False]},
        "added": {"timestamps": ["2026-05-01T12:00:00Z", "2026-05-01"]},
        "attrs": {"jsons": [{"size": [1, None, "x", True]}, None]},
    }
    rows = {"vectors": vectors, "labels": ids, "metadata": metadata}
    plain = {"ids": ids, "vectors": vectors, "labels": ids}
    ones = base64.b64encode(np.ones(2).tobytes()).decode()
    learned = {"centre": ones, "matrix": ones, "dim": 1, "metric": 1, "held_out": 0.25}
    scale = {"mean": [0, 0], "deviation": [1, 1], "feature_names": ["x", "y"], "map": learned}
    state = {"name": "new", "settings": {"dim": 2}, "position": 9, "columns": {"label": 1}}
    staged, in_shop = "@restoring new", {"collection": "l2"}
    for method, fields in [
        ("Upsert", in_shop | {"rows": rows | {"ids": ids}}),
        ("Add", in_shop | {"rows": rows}),
        ("Update", in_shop | {"rows": {"ids": ids, "labels": ids}}),
        ("Get", in_shop | {"ids": ids}),
        ("Search", in_shop | {"queries": vectors}),
        ("Within", in_shop | {"queries": {"doubles": [1, 2]}, "radius": 2}),
        ("Recommend", in_shop | {"positive": {"ids": ids}, "negative": {"vectors": vectors}}),
        ("Classify", in_shop | {"queries": vectors}),
        ("SetDefaultVote", in_shop | {"choice": {"k": 3}}),
        ("WaitUntilIndexed", {"token": "l2:1"}),
        ("Optimize", {"token": "l2"}),
        ("CreateCollection", {"name": "mapped", "settings": {"dim": 2, "scale": scale}}),
        ("Upsert", {"collection": "mapped", "rows": plain}),
        ("Search", {"collection": "mapped", "queries": vectors}),
        ("DropCollection", {"name": "mapped"}),
        ("Restore", {"begin": state}),
        ("Restore", {"uid": staged, "rows": {"rows": plain, "stamps": ids, "born": ids}}),
        ("Restore", {"publish": {"uids": [staged], "aliases": {"live": "new"}}}),
    ]:
        db.call(Rpc(method, json_format.ParseDict(fields, METHODS[method].request())))
