"""Collections of float16, int8 and uint8, and of bits under hamming."""

import base64
import json

import numpy as np
import pandas as pd
import pytest

import nearkin
from nearkin import InvalidArgument, Scale, col
from tests import support
from tests.index import narrow
from tests.transport import wires

CASES = [
    ("float16", "cosine", False),
    ("float16", "l2", True),
    ("int8", "dot", False),
    ("uint8", "l1", False),
    ("uint8", "l2", True),
    ("uint8", "hamming", False),
]
DIM = 21


def sample(rng, dtype, metric, is_scaled, size=300):
    """Rows, labels, queries that no row equals, and the settings of a collection for them."""
    rows, labels, queries = support.clustered(rng, size, DIM, queries=20)
    settings = {"metric": metric, "dtype": dtype}
    if metric == "hamming":
        return rows > 0, labels, queries > 0, settings
    both = narrow.fitted(np.vstack([rows, queries]), dtype)
    settings["scale"] = Scale.fit(both) if is_scaled else None
    return both[:size], labels, both[size:] + np.float32(0.3), settings


def as_stored(rows):
    return np.packbits(rows, axis=1) if rows.dtype == bool else rows


def check_hits(hits, table):
    """The hits are the nearest rows of the table, at their distances. Ids are row numbers."""
    ids, distances = np.asarray(hits.ids), np.asarray(hits.distances)
    np.testing.assert_allclose(distances, np.sort(table)[:, : ids.shape[1]], 1e-4, 1e-5)
    np.testing.assert_allclose(distances, np.take_along_axis(table, ids, 1), 1e-4, 1e-5)


@pytest.mark.parametrize(("dtype", "metric", "is_scaled"), CASES)
def test_searches_measure_the_stored_values(create, rng, dtype, metric, is_scaled):
    rows, labels, queries, settings = sample(rng, dtype, metric, is_scaled)
    shop = create(DIM, **settings)
    shop.upsert(range(290), rows[:290], labels=labels[:290])
    shop.upsert(range(290, 300), rows[290:].astype(float).tolist(), labels=labels[290:])
    assert (shop.info().dtype, shop.info().dim) == (dtype, DIM)
    for got in (shop.get(range(300)).vectors, next(shop.scan()).vectors):
        assert got.dtype == dtype
        assert np.array_equal(got, as_stored(rows))

    table = narrow.distances(queries, rows, metric, settings.get("scale"))
    check_hits(shop.search(queries, 7), table)
    check_hits(shop.search(queries[0], 7), table[:1])
    check_hits(shop.search(queries, where=col("label") < 9), np.where(labels < 9, table, np.inf))
    hits = shop.search(queries[0], 3, vectors=True)
    assert np.array_equal(hits.vectors[0], as_stored(rows)[hits.ids[0]])
    boosted = shop.search(queries, boost=0.01 * col("label"))
    np.testing.assert_allclose(boosted.scores, np.sort(table - 0.01 * labels)[:, :10], 1e-4, 1e-5)
    second = shop.search(queries[0], 7, after=shop.search(queries[0], 7).cursor)
    np.testing.assert_allclose(second.distances[0], np.sort(table[0])[7:14], 1e-4, 1e-5)
    ordered = np.unique(table[0])
    radius = (ordered[4] + ordered[5]) / 2
    assert set(shop.within(queries[0], radius).ids[0]) == set(np.flatnonzero(table[0] <= radius))

    among = narrow.distances(rows, rows, metric, settings.get("scale"))
    check_hits(shop.search(shop.get([3, 4]).vectors), among[[3, 4]])
    np.fill_diagonal(among, np.inf)
    check_hits(shop.similar([3, 4]), among[[3, 4]])
    best = among[[3, 4]].min(axis=0, keepdims=True)
    best[0, [3, 4]] = np.inf
    check_hits(shop.recommend([3, 4], strategy="best"), best)
    mean = rows[:3].astype(float).mean(axis=0, keepdims=True)
    if metric == "cosine":
        mean = (rows[:3] / np.linalg.norm(rows[:3].astype(float), axis=1)[:, None]).mean(0)[None]
    target = mean > 0.5 if metric == "hamming" else mean
    from_mean = narrow.distances(target, rows, metric, settings.get("scale"))
    from_mean[0, :3] = np.inf
    check_hits(shop.recommend([0, 1, 2]), from_mean)
    check_hits(shop.recommend_batch([[0, 1, 2], [3]]), np.vstack([from_mean, among[3]]))

    plain, varied = (shop.search(queries, 5, diversity=own).ids for own in (0, 0.9))
    assert np.array_equal(plain[:, 0], varied[:, 0])
    if metric != "dot":
        apart = [np.mean([among[np.ix_(r, r)].min() for r in ids]) for ids in (plain, varied)]
        assert apart[1] > apart[0]


@pytest.mark.parametrize(("dtype", "metric", "is_scaled"), CASES)
def test_votes_and_reports_are_those_of_wide_rows(create, rng, dtype, metric, is_scaled):
    """Between rows of 0 and 1, l1 is the Hamming distance."""
    rows, labels, queries, settings = sample(rng, dtype, metric, is_scaled, size=150)
    rows[1] = rows[0]
    wide = settings | {"dtype": "float32", "metric": metric.replace("hamming", "l1")}
    answers = []
    for shop in (create(DIM, **settings), create(DIM, **wide)):
        shop.add(rows, labels=labels % 3)
        votes = ["majority", "softmax"] + (["weighted"] if metric != "dot" else [])
        report, audit = shop.evaluate(), shop.audit()
        answers.append(
            [shop.classify(queries, vote=vote).probabilities for vote in votes]
            + [shop.regress(queries).values, shop.classify(queries, coverage=0.8).sets]
            + [report.score, report.copies, audit.outliers.scores, audit.suspect_labels.ids]
            + [audit.duplicates.ids]
        )
    assert {0, 1} <= set(answers[0][-1])
    for own, expected in zip(*answers, strict=True):
        if isinstance(own, list):
            assert list(map(list, own)) == list(map(list, expected))
        else:
            np.testing.assert_allclose(own, expected, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("uint8", 256, "is 256.0, but uint8 holds only whole numbers from 0 to 255"),
        ("uint8", np.int8(-1), "is -1, but uint8"),
        ("uint8", 0.5, "is 0.5, but uint8"),
        ("int8", np.uint8(128), "is 128, but int8 holds only whole numbers from -128 to 127"),
        ("int8", 1 + 1e-12, "is 1.000000000001, but int8"),
        ("int8", np.nan, "is nan"),
        ("float16", 65520, "is 65520.0, but float16 holds only numbers up to 65504"),
        ("float16", np.inf, "is inf, not a finite number"),
    ],
)
def test_a_value_that_the_type_would_lose_is_refused(create, dtype, value, message):
    shop = create(2, dtype=dtype)
    with pytest.raises(InvalidArgument, match=f"row 1, column 0 {message}"):
        shop.add(np.array([[1, 1], [value, 1]], type(value)))
    assert shop.count() == 0


def test_float16_rounds_rows_and_not_queries(create):
    shop = create(2, dtype=np.float16)
    shop.add([[0.1, 65519]])
    assert shop.get([0]).vectors.tolist() == [[float(np.float16(0.1)), 65504]]
    distances = shop.search([[0.1, 65504], [0.1, 1e6]]).distances[:, 0]
    assert distances == pytest.approx([0.1 - float(np.float16(0.1)), 1e6 - 65504], rel=1e-3)


@pytest.mark.parametrize("dim", [1, 8, 13])
def test_bits_go_in_as_zeros_and_ones_or_as_packed_bytes(create, rng, dim):
    bits = rng.random((4, dim)) < 0.5
    packed, shop = np.packbits(bits, axis=1), create(dim, metric="hamming")
    forms = [bits, bits.tolist(), bits.astype(np.uint8), bits.astype(int), bits / 1, packed]
    for form in forms:
        shop.upsert(range(4), form)
        assert np.array_equal(shop.get(range(4)).vectors, packed)
        check_hits(shop.search(form, 4), narrow.bit_distances(bits, bits))
    assert shop.info().dtype == "uint8"


def test_bits_and_bytes_are_never_taken_for_each_other(create):
    shop = create(12, metric="hamming")
    for wrong, message in [
        ([[True, False]], "has 2 columns, but the collection takes 12 bits"),
        ([[1, 16]], "or the 2 uint8 bytes"),
        (np.array([[1, 16]], np.int8), "or the 2 uint8 bytes"),
        (np.ones((1, 3), np.uint8), "has 3 columns"),
        (pd.DataFrame(np.array([[1, 0]], np.uint8), columns=["a", "b"]), "2 named columns"),
        (np.full((1, 12), 200, np.uint8), "column 0 is 200, but a bit is 0 or 1.*dim=96"),
        ([[-1.0] + [1] * 11], "column 0 is -1.0, but a bit"),
        (np.array([[0, 16], [0, 8]], np.uint8), "row 1 has a bit set beyond the collection's 12"),
    ]:
        for call in (shop.add, shop.search):
            with pytest.raises(InvalidArgument, match=message):
                call(wrong)
    assert shop.count() == 0


def test_named_bits_are_matched_by_name(create, rng):
    frame = pd.DataFrame(rng.random((20, 10)) < 0.5, columns=list("abcdefghij"))
    shop, other = create(10, metric="hamming"), create(10, metric="hamming")
    shop.add(frame)
    other.add(frame.iloc[:, ::-1])
    table = narrow.bit_distances(frame.to_numpy(), frame.to_numpy())
    check_hits(shop.search(frame.iloc[:, ::-1]), table)
    check_hits(shop.similar(range(20), source=other.name), table)


def test_a_source_is_read_by_its_dimensions_and_not_by_its_bytes(create):
    bits, small = create(12, metric="hamming"), create(2, dtype="uint8")
    longer, plain = create(16, metric="hamming"), create(12, metric="l1")
    for shop in (bits, small):
        shop.add(np.array([[128, 16]], np.uint8))
    for shop, source in [(small, bits), (bits, small), (longer, bits)]:
        with pytest.raises(InvalidArgument, match="the source's vectors: row 0 has"):
            shop.similar([0], source=source.name)
    plain.add([[0] * 12])
    assert plain.similar([0], source=bits.name).distances.tolist() == [[2]]


def test_two_examples_recommend_the_bits_between_them(create):
    shop = create(4, metric="hamming")
    shop.add([[0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 1], [1, 1, 1, 0], [1, 0, 1, 0]])
    assert shop.recommend([0, 1], k=1).ids.tolist() == [[4]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"index": "kdtree"}, 'index="kdtree" cannot serve metric="hamming"'),
        ({"dtype": "float16"}, 'cannot take dtype="float16"'),
        ({"scale": Scale([0, 0], [1, 1])}, "cannot take a scale"),
    ],
)
def test_settings_that_bits_cannot_have(create, settings, message):
    with pytest.raises(InvalidArgument, match=message):
        create(2, metric="hamming", **settings)


def test_json_carries_narrow_numbers_and_bits(server):
    def call(method, **body):
        answer = wires.post(server.url, method, body=body)
        return json.loads(answer.body)

    def add(name, **vectors):
        return call("Add", collection=name, rows={"vectors": vectors})

    call("CreateCollection", name="json-bits", settings={"dim": 12, "metric": "METRIC_HAMMING"})
    packed = base64.b64encode(bytes([128, 16])).decode()
    add("json-bits", values=[1] + [0] * 10 + [1])
    add("json-bits", values=[128, 16], dtype="DTYPE_UINT8")
    add("json-bits", packed=packed, dtype="DTYPE_UINT8", rows=1, dim=2)
    assert "takes 12 bits" in add("json-bits", values=[128, 16])["message"]
    assert "is 272.0" in add("json-bits", values=[272, 16], dtype="DTYPE_UINT8")["message"]
    call("CreateCollection", name="json-half", settings={"dim": 2, "dtype": "DTYPE_FLOAT16"})
    add("json-half", values=[0.1, 3])
    with nearkin.Client(server.url) as db:
        assert db.collection("json-bits").get(range(3)).vectors.tolist() == [[128, 16]] * 3
        for name in ("json-bits", "json-half"):
            vectors = call("Scan", collection=name)["rows"]["vectors"]
            assert "ids" in add(name, **vectors)
            rows = next(db.collection(name).scan()).vectors
            assert np.array_equal(*np.split(rows, 2))
            db.drop_collection(name)
