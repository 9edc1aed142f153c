import numpy as np
import pandas as pd
import pytest

from nearkin import InvalidArgument, NotFound, col


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_vectors_come_back_bit_for_bit(create, rng, dtype, metric):
    vectors = (rng.normal(size=(50, 7)) * 10.0 ** rng.integers(-20, 5, (50, 1))).astype(dtype)
    vectors[0, 0] = -0.0
    shop = create(7, dtype=dtype, metric=metric)
    ids = shop.add(vectors)
    assert shop.get(ids[::-1]).vectors.tobytes() == vectors[::-1].tobytes()


@pytest.mark.parametrize(
    "ids", [[2**53 + 1, -1, 0, 2**63 - 1, -(2**63)], ["", "a\0", "a", "日本語", "7", " x\n"]]
)
def test_ids_come_back_exactly(create, ids):
    shop = create(1)
    shop.upsert(ids, np.arange(len(ids))[:, None])
    assert shop.search([0], k=9).ids.tolist() == [ids]
    assert shop.get(ids[::-1]).ids.tolist() == ids[::-1]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2**63], "row 1 is 9223372036854775808"),
        (np.array([1, 2**63], np.uint64), "outside signed 64 bits"),
        ([1, "a"], "mixes int and string"),
        ([1.0, 2.0], "integers or strings"),
        ([True, False], "integers or strings"),
        ([1, None], "row 1 has no id"),
        (["a", "\ud800"], "surrogate"),
        (["a", "b"], "has int ids"),
        ([1], "ids has 1 rows, but vectors has 2"),
    ],
)
def test_bad_ids(create, ids, message):
    shop = create(1)
    shop.upsert([0], [0])
    with pytest.raises(InvalidArgument, match=message):
        shop.upsert(ids, [[1], [2]])
    assert shop.count() == 1


@pytest.mark.parametrize("ids", [[7, 8, 7], ["x", "y", "x"]])
def test_the_last_of_a_repeated_id_wins(create, ids):
    shop = create(1)
    shop.upsert(ids, [[1], [2], [3]], labels=["a", "b", "c"])
    rows = shop.get(ids)
    assert (shop.count(), rows.vectors.ravel().tolist()) == (2, [3, 2, 3])
    assert shop.update(ids, labels=["d", "e", "f"]) == 2
    assert shop.get(ids).labels.tolist() == ["f", "e", "f"]
    assert shop.delete(ids) == 2


def test_add_picks_unused_ids(create):
    shop = create(1)
    assert shop.add([[0], [0]]).tolist() == [0, 1]
    shop.upsert([10, 2**63 - 1], [[0], [0]])
    shop.delete([10])
    assert shop.add([0]).tolist() == [11]
    shop.upsert([2**62 - 1, 2**62 + 1], [[0], [0]])
    assert shop.add([[0], [0]]).tolist() == [2**62 + 2, 2**62 + 3]
    named = create(1)
    named.upsert("a", [0])
    with pytest.raises(InvalidArgument, match="strings"):
        named.add([0])


def test_writes_keep_what_they_do_not_name(create):
    shop = create(1)
    metadata = {"price": [1.5, 2.5], "tags": [["x", "y"], []], "new": [True, None]}
    shop.upsert([1, 2], [[1], [2]], labels=["a", "b"], metadata=metadata)
    shop.upsert([3, 1], [[3], [9]], metadata={"price": [3.5, None]})
    shop.update([2], labels=[None], metadata={"stock": [4]})
    rows = shop.get([1, 2, 3])
    assert rows.vectors.tolist() == [[9], [2], [3]]
    assert rows.labels.tolist() == ["a", None, None]
    assert {name: cells.tolist() for name, cells in rows.metadata.items()} == {
        "price": [None, 2.5, 3.5],
        "tags": [["x", "y"], [], None],
        "new": [True, None, None],
        "stock": [None, 4, None],
    }
    shop.delete([1])
    shop.upsert([1], [1])
    assert shop.get([1]).labels.tolist() == [None]


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        (1, 2.0, 2),
        (1.5, 2, 2.0),
        (None, "a", "a"),
        (1, float("nan"), None),
        (1, 2.5, 2.5),
        (2**53 + 1, 2.5, InvalidArgument),
        (1, 2.0**63, 2.0**63),
        (1.5, 2**53 + 1, InvalidArgument),
        (1.5, float("inf"), InvalidArgument),
        (1, True, InvalidArgument),
        (True, 1, InvalidArgument),
        ("a", 1, InvalidArgument),
        (1, "1", InvalidArgument),
        (["a"], "b", ["b"]),
        (["a"], [1], InvalidArgument),
        ("a", b"a", InvalidArgument),
    ],
)
def test_a_value_is_never_changed_by_its_column(create, first, second, stored):
    shop = create(1)
    shop.upsert([0], [0], metadata={"x": [first]})
    if stored is InvalidArgument:
        with pytest.raises(InvalidArgument, match="'x'"):
            shop.upsert([1], [1], metadata={"x": [second]})
        assert shop.count() == 1
    else:
        shop.upsert([1], [1], metadata={"x": [second]})
        [value] = shop.get([1]).metadata["x"].tolist()
        assert (value, type(value)) == (stored, type(stored))


def test_unknown_ids(create):
    shop = create(1)
    shop.upsert([1, 2], [[1], [2]], labels=[1, 2])
    for call in (shop.get, shop.similar, lambda ids: shop.update(ids, labels=[0, 0, 0])):
        with pytest.raises(NotFound, match="id 5"):
            call([2, 5, 1])
    assert shop.get([2, 5, 1], missing="skip").labels.tolist() == [2, 1]
    assert shop.update([5, 1], labels=[8, 9], missing="skip") == 1
    assert shop.get([1, 2]).labels.tolist() == [9, 2]
    assert shop.delete([5, 2]) == 1
    assert shop.get([]).vectors.shape == (0, 1)


def test_delete_needs_ids_or_a_filter(create):
    shop = create(1)
    shop.add(np.zeros((6, 1)), labels=[0, 0, 0, 1, 1, 1])
    with pytest.raises(InvalidArgument, match="ids or a filter"):
        shop.delete()
    assert shop.delete([]) == shop.delete([], where=col("label") == 0) == 0
    assert shop.delete(where=col("id").isin([])) == 0
    assert shop.delete([2, 3], where=col("label") == 0) == 1
    assert shop.delete(where=col("label") == 1) == 3
    assert shop.count() == 2


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[1, 1], [1, np.nan]], "row 1, column 1 is nan"),
        ([[1, 1], [-np.inf, 1]], "row 1, column 0 is -inf"),
        (np.array([[1, 1], [1e20, 1]], np.float32), "row 1.*overflow"),
        ([[1, 1], [1, 1e20]], "row 1"),
        ([[1, 1], [1700000060, 1]], 'row 1.*dtype="float64"'),
        ([[1, 1], [0, 0]], "row 1 is zero"),
        ([[1, 1, 1]], "has 3 dimensions, but the collection has 2"),
        ([[1, 1], [1, 1, 1]], "row 1 has 3 dimensions, but row 0 has 2"),
        ([["a", "b"]], "real numbers"),
        ([[1, None]], "real numbers"),
        ([[1j, 1]], "real numbers"),
        (np.ones((1, 1, 2)), "shape"),
        (3, "shape"),
    ],
)
def test_bad_vectors_are_named_and_nothing_is_stored(create, vectors, message):
    shop = create(metric="cosine")
    for call in (shop.add, shop.search):
        with pytest.raises(InvalidArgument, match=message):
            call(vectors)
    assert shop.count() == 0


def test_bad_columns(create):
    shop = create(1)
    with pytest.raises(InvalidArgument, match="labels has 1 rows, but vectors has 2"):
        shop.add([[1], [2]], labels=[1])
    with pytest.raises(InvalidArgument, match="not a dict of fields"):
        shop.add([1], metadata=[1])
    with pytest.raises(InvalidArgument, match="use labels="):
        shop.add([1], metadata={"label": [1]})
    with pytest.raises(InvalidArgument, match="not lists"):
        shop.add([1], labels=[["a"]])
    assert shop.info().columns == {}


class Tensor:
    """What the SDK needs of a PyTorch tensor that has a gradient."""

    def __init__(self, values, detached=False):
        self._values, self._detached = values, detached

    def __array__(self, dtype=None, copy=None):
        assert self._detached
        return self._values

    def detach(self):
        return Tensor(self._values, detached=True)

    def cpu(self):
        return self

    def is_floating_point(self):
        return False


def test_every_form_of_input_gives_the_same(create):
    grid = np.arange(24).reshape(6, 4)
    shop = create(4)
    shop.add(grid)
    wide = np.repeat(grid, 2, axis=1).astype(np.float32)
    forms = [grid.tolist(), np.asfortranarray(grid, float), wide[:, ::2], pd.DataFrame(grid)]
    forms += [grid.astype(kind) for kind in ("u1", "f2", ">f4", ">f8", object, np.longdouble)]
    forms += [list(grid), pd.Series(list(grid)), pd.DataFrame(grid, dtype="Int64"), Tensor(grid)]
    for form in forms:
        assert shop.search(form, k=1).distances.tolist() == [[0]] * 6
    assert shop.search(tuple(grid[2]), k=1).ids.tolist() == [[2]]


def test_pandas_columns_keep_their_values(create):
    table = pd.DataFrame(
        {
            "big": pd.array([2**53 + 1, None], "Int64"),
            "kind": pd.Categorical(["a", None]),
            "text": ["b", None],
            "flag": pd.array([None, True], "boolean"),
        },
        index=["x", "y"],
    )
    shop = create(1)
    shop.upsert(table.index, [[0], [1]], labels=table["big"], metadata=table)
    rows = shop.get(["x", "y"])
    assert rows.labels.tolist() == [2**53 + 1, None]
    assert [rows.metadata[name].tolist() for name in ("kind", "text", "flag")] == [
        ["a", None],
        ["b", None],
        [None, True],
    ]


def test_named_features_are_matched_by_name(create):
    table = pd.DataFrame({"width": [1.0, 5.0], "height": [5.0, 1.0]})
    shop = create()
    shop.add(table)
    shop.add(pd.DataFrame({"height": [9.0], "width": [0.0]}))
    assert shop.info().feature_names == ("width", "height")
    assert shop.get([2]).vectors.tolist() == [[0, 9]]
    swapped = table[["height", "width"]]
    assert shop.search(swapped, k=1).ids.tolist() == [[0], [1]]
    assert shop.search(swapped.iloc[1], k=1).ids.tolist() == [[1]]
    with pytest.raises(InvalidArgument, match=r"\['height'\] are missing, and \['depth'\]"):
        shop.search(table.rename(columns={"height": "depth"}))


def test_a_scan_meets_each_row_once_while_rows_are_rewritten(create):
    shop = create(1)
    shop.upsert(range(100, 0, -1), np.zeros((100, 1)))
    seen = []
    for page in shop.scan(page_size=7):
        seen += page.ids.tolist()
        shop.upsert([*page.ids, 1], np.ones((len(page) + 1, 1)))
        shop.add([5])
    assert seen == list(range(100, 0, -1))
    assert list(create().scan()) == []


def test_calls_larger_than_any_message_work(create, rng):
    vectors = rng.random((11_000, 1600), np.float32)
    shop = create(1600, index="flat")
    ids = shop.add(vectors, labels=np.arange(11_000))
    assert np.array_equal(shop.get(ids).vectors, vectors)
    assert sum(map(len, shop.scan())) == 11_000
    vectors[-1, 5] = np.nan
    small = create(1600, index="flat")  # The queries before the bad one are searched.
    small.add(vectors[:20])
    for call in (shop.add, small.search):
        with pytest.raises(InvalidArgument, match="row 10999, column 5"):
            call(vectors)
    with pytest.raises(InvalidArgument, match="row 9999"):
        shop.add(vectors[:10_000], labels=[1] * 9999 + [1.5])
    assert shop.count() == 11_000


def test_a_split_write_says_how_far_it_got(create):
    shop = create(1)
    ids = shop.add(np.zeros((1000, 1)))
    with pytest.raises(NotFound, match="of 1001 rows were stored") as caught:
        shop.update([*ids, -1], metadata={"text": ["x" * 10_000] * 1001})
    assert 0 < caught.value.rows_stored == shop.count(~col("text").is_null())
    assert len(shop.get(ids)) == 1000
