import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearkin import InvalidArgument, col
from tests import support

VALUES = {
    "count": [-2, 0, 3, 2**53 + 1, 2**63 - 1],
    "price": [-0.0, 0.0, 0.5, 3.0, 1e300],
    "brand": ["", "a", "B", "é"],
    "stock": [False, True],
    "label": [0, 1, 2],
}
PROBES = VALUES | {
    "count": [-2, 0, 1, 2**53, 2**53 + 1, 0.5, 3.0, -2.5, 2.0**53, 2.0**63, -1e30],
    "price": [0.0, -0.0, 0.25, 3, 0],
    "id": [0, 17, 1200, 1299],
}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


# Each strategy gives a filter with its reference: a function from a row to True, False or None.
def unless_null(name, test):
    return lambda row: None if row[name] is None else test(row[name])


@st.composite
def leaves(draw):
    name = draw(st.sampled_from([*PROBES, "tags"]))
    kind = draw(st.sampled_from(["compare", "compare", "isin", "is_null"]))
    if kind == "is_null":
        return col(name).is_null(), lambda row: row[name] is None
    if name == "tags":
        tag = draw(st.sampled_from("xyz"))
        return col(name).contains(tag), unless_null(name, lambda cell: tag in cell)
    value = draw(st.sampled_from(PROBES[name]))
    if kind == "isin":
        alike = [other for other in PROBES[name] if type(other) is type(value)]
        values = draw(st.lists(st.sampled_from(alike), max_size=3))
        return col(name).isin(values), unless_null(name, lambda cell: cell in values)
    compare = draw(st.sampled_from(COMPARISONS))
    return compare(col(name), value), unless_null(name, lambda cell: compare(cell, value))


def negate(tree):
    return ~tree[0], lambda row: {True: False, False: True, None: None}[tree[1](row)]


def join(left, right, either):
    def reference(row):
        results = [left[1](row), right[1](row)]
        return either if either in results else None if None in results else not either

    return (left[0] | right[0]) if either else (left[0] & right[0]), reference


trees = st.recursive(
    leaves(), lambda sub: sub.map(negate) | st.builds(join, sub, sub, st.booleans()), max_leaves=6
)


def test_random_filters_equal_the_reference(create, rng):
    choices = VALUES | {"tags": [[], ["x"], ["x", "y"], ["y", "y"]]}
    columns = {
        name: [[*values, None][pick] for pick in rng.integers(len(values) + 1, size=1300)]
        for name, values in choices.items()
    }
    columns["brand"][1200:] = [None] * 100
    vectors = rng.random((1300, 2), np.float32)
    shop = create()
    for part in (slice(1200), slice(1200, None)):
        cells = {name: column[part] for name, column in columns.items()}
        cells = {name: own for name, own in cells.items() if own != [None] * len(own)}
        shop.add(vectors[part], labels=cells.pop("label"), metadata=cells)
    shop.delete(range(0, 1300, 10))
    rows = [{"id": id} | {name: columns[name][id] for name in columns} for id in range(1300)]

    @settings(max_examples=120)
    @given(trees)
    def check(tree):
        where, reference = tree
        expected = np.array([r["id"] for r in rows if r["id"] % 10 and reference(r)], int)
        assert [id for page in shop.scan(where) for id in page.ids] == expected.tolist()
        assert shop.count(where) == len(expected)
        nearest = expected[support.nearest(vectors[:5], vectors[expected], 4)[0]]
        assert np.array_equal(shop.search(vectors[:5], k=4, where=where).ids, nearest)

    check()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (col("prize") < 5, "no field is named 'prize'; there are 'id', 'label', 'price', 'tags'"),
        (col("price") == "5", "holds float values, but its filter has string"),
        (col("price").isin([True]), "holds float"),
        (col("id") == "a", "holds int"),
        (col("price").contains("a"), "for lists"),
        (col("tags") == "a", "use contains"),
        ("price < 5", "must be a filter"),
        ({"price": 5}, "must be a filter"),
    ],
)
def test_a_wrong_filter_is_an_error_and_not_an_empty_result(create, where, message):
    shop = create()
    shop.add([0, 0], metadata={"price": [1.5], "tags": [["a"]]})
    for call in (shop.count, shop.delete, lambda where: shop.search([0, 0], where=where)):
        with pytest.raises(InvalidArgument, match=message):
            call(where=where)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: (col("a") < 1) and (col("b") < 1),
        lambda: (col("a") < 1) or (col("b") < 1),
        lambda: not col("a") < 1,
        lambda: 1 < col("a") < 5,
        lambda: col("a") < 1 & col("b") < 1,
        lambda: col("a") in [1, 2],
        lambda: (col("a") < 1) & True,
    ],
)
def test_python_logic_on_filters_says_what_to_write(mistake):
    with pytest.raises(InvalidArgument, match=r"write \(a\) & \(b\)"):
        mistake()


def test_comparing_with_none_points_to_is_null():
    with pytest.raises(InvalidArgument, match="is_null"):
        col("a").isin([1, None])


def test_long_chains_are_fine_and_deep_nesting_is_refused(create):
    shop = create()
    shop.add([0, 0])
    chain = deep = col("id") == 0
    for id in range(1, 200):
        chain, deep = chain | (col("id") == id), ~deep
    assert shop.count(chain) == 1
    with pytest.raises(InvalidArgument, match="depth of the filter is 33, above the limit of 32"):
        shop.count(deep)
