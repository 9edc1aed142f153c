import operator
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearkin import InvalidArgument, col
from nearkin.core.expressions import km_from
from nearkin_server.cli.where import parse_where
from tests import support

VALUES = {
    "count": [-2, 0, 3, 2**53 + 1, 2**63 - 1],
    "price": [-0.0, 0.0, 0.5, 3.0, 2.0**53, 1e300],
    "brand": ["", "a", "B", "é", "aé", "Ba"],
    "stock": [False, True],
    "label": [0, 1, 2],
    "added": [datetime(2026, 5, day, 12) for day in (1, 2, 3)],
}
LISTS = {"tags": [[], ["x"], ["x", "y"], ["y", "y"]], "sizes": [[], [1], [1, 2], [2, 2]]}
ITEMS = {"tags": "xyz", "sizes": [1, 2, 3]}
PARTS = [1, 2.5, 2**53 + 1, "a", "ab", True, None, [], ["a", 1], {"b": 1}]
PROBES = VALUES | {
    "count": [-2, 0, 1, 2**53, 2**53 + 1, 0.5, 3.0, -2.5, 2.0**53, 2.0**63, -1e30],
    "price": [0.0, -0.0, 0.25, 3, 0, 2**53 + 1],
    "id": [0, 17, 1200, 1299],
}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


# Each strategy gives a filter with its reference: a function from a row to True, False or None.
def unless_null(name, test):
    return lambda row: None if row[name] is None else test(row[name])


@st.composite
def leaves(draw):
    name = draw(st.sampled_from([*PROBES, *LISTS]))
    kind = draw(st.sampled_from(["compare", "compare", "isin", "is_null", "text"]))
    if kind == "is_null":
        return col(name).is_null(), lambda row: row[name] is None
    if name in LISTS:
        items = draw(st.lists(st.sampled_from(ITEMS[name]), max_size=3))
        if len(items) == 1:
            return col(name).contains(*items), unless_null(name, lambda cell: items[0] in cell)
        join = draw(st.sampled_from([any, all]))
        where = getattr(col(name), f"contains_{join.__name__}")(items)
        return where, unless_null(name, lambda cell: join(item in cell for item in items))
    value = draw(st.sampled_from(PROBES[name]))
    if kind == "text" and name == "brand":
        if draw(st.booleans()):
            return col(name).contains(value), unless_null(name, lambda cell: value in cell)
        return col(name).startswith(value), unless_null(name, lambda cell: cell.startswith(value))
    if kind == "isin":
        alike = [other for other in PROBES[name] if type(other) is type(value)]
        values = draw(st.lists(st.sampled_from(alike), max_size=3))
        return col(name).isin(values), unless_null(name, lambda cell: cell in values)
    compare = draw(st.sampled_from(COMPARISONS))
    return compare(col(name), value), unless_null(name, lambda cell: compare(cell, value))


@st.composite
def json_leaves(draw):
    field = col("attrs")["a"][-1]
    value = draw(st.sampled_from([1, 1.0, 2.5, 2**53, "a", True]))
    compare = draw(st.sampled_from([*COMPARISONS, "contains", "is_null"]))
    kinds = (int, float) if type(value) in (int, float) else (type(value),)

    def part(row):
        cell = (row["attrs"] or {}).get("a")
        return cell[-1] if isinstance(cell, list) and cell else None

    def has(cell):
        if isinstance(cell, list):
            return value in cell
        return value in cell if isinstance(cell, str) and value == "a" else None

    if compare == "contains" and type(value) in (int, str):
        return field.contains(value), lambda row: has(part(row))
    if isinstance(compare, str):
        return field.is_null(), lambda row: part(row) is None
    return compare(
        field, value
    ), lambda r: compare(part(r), value) if type(part(r)) in kinds else None


def computed(limit):
    def reference(row):
        return None if None in (row["price"], row["label"]) else row["price"] + row["label"] < limit

    return col("price") + col("label") < limit, reference


def negate(tree):
    return ~tree[0], lambda row: {True: False, False: True, None: None}[tree[1](row)]


def join(left, right, either):
    def reference(row):
        results = [left[1](row), right[1](row)]
        return either if either in results else None if None in results else not either

    return (left[0] | right[0]) if either else (left[0] & right[0]), reference


trees = st.recursive(
    leaves() | leaves() | json_leaves() | st.sampled_from([1, 3.5]).map(computed),
    lambda sub: sub.map(negate) | st.builds(join, sub, sub, st.booleans()),
    max_leaves=6,
)


def test_random_filters_equal_the_reference(create, rng):
    attrs = [{}, {"a": 1}, {"a": []}, *({"a": [0, part]} for part in PARTS)]
    choices = VALUES | LISTS | {"attrs": attrs}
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
        (col("price").startswith("a"), "startswith is for text"),
        (col("tags") == "a", "use contains"),
        (col("tags").contains_any([1]), "holds list values, but its filter has int"),
        (col("price")["a"] == 1, "only JSON has paths"),
        (col("tags") + 1 > 2, "which are not numbers"),
        (col(3) == 1, "is not the name of a field"),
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
        lambda: "x" in col("a"),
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


def test_a_collection_without_rows_finds_nothing(create):
    shop, where = create(), (col("owner") == "kim") & col("tags").contains("a")
    for _ in range(2):
        hits = shop.search([1, 1], where=where, fields=["owner"], group_by="brand")
        assert hits.counts.tolist() == [0]
        assert (shop.count(where), shop.delete(where=where), list(shop.scan(where))) == (0, 0, [])
        # On a cluster, this leaves all shards but one empty.
        shop.upsert([1], [[0, 0]])
        for mistake in ({"where": where}, {"fields": ["owner"]}, {"group_by": "owner"}):
            with pytest.raises(InvalidArgument, match="no field is named 'owner'"):
                shop.search([1, 1], **mistake)
        shop.delete([1])


@pytest.fixture
def places(create):
    shop = create()
    metadata = {
        "title": ["Paris", "Versailles", "London", "Suva"],
        "lat": [48.8566, 48.8049, 51.5072, None],
        "lon": [2.3522, 2.1204, -0.1276, 178.4],
        "added": [datetime(2026, 5, 1, hour) for hour in (9, 10, 11, 12)],
        "tags": [["a"], ["a", "b"], ["b"], []],
        "attrs": [{"size": {"eu": 42}}, {"size": {"eu": 42.5}}, {"size": "M"}, None],
    }
    shop.add(np.zeros((4, 2)), metadata=metadata)
    return lambda where: [id for page in shop.scan(where) for id in page.ids]


def test_places_and_times(places):
    from_paris = km_from("lat", "lon", (48.8566, 2.3522))
    assert places(from_paris < 5) == [0]
    assert places((from_paris > 343) & (from_paris < 344)) == [2]
    assert places(~(from_paris < 5)) == [1, 2]
    noon_in_paris = datetime(2026, 5, 1, 12, tzinfo=timezone(timedelta(hours=2)))
    for ten in (noon_in_paris, "2026-05-01T10:00:00Z", np.datetime64("2026-05-01T10")):
        assert places(col("added") > ten) == [2, 3]
        assert places(col("added").isin([ten])) == [1]
    with pytest.raises(InvalidArgument, match="ISO 8601"):
        places(col("added") > "yesterday")
    with pytest.raises(InvalidArgument, match="not a latitude and a longitude"):
        km_from("lat", "lon", (120, 30))


def test_the_command_line_has_every_test(places):
    for text, expected in {
        "title.startswith('Par')": [0],
        "'ai' in title or title.contains('uv')": [1, 3],
        "tags.contains_all(['a', 'b'])": [1],
        "not tags.contains_any(['a', 'b'])": [3],
        "attrs['size']['eu'] == 42": [0],
        "attrs['size']['eu'] is None": [2, 3],
        "5 < km_from(lat, 'lon', (48.85, 2.35)) < 50": [1],
        "added >= '2026-05-01T11:00:00Z'": [2, 3],
        "lat - lon > 50": [2],
        "lon < -0.1": [2],
    }.items():
        assert places(parse_where(text)) == expected, text
    for text in ("title.upper()", "lat + 1", "(lat + 1).isin([1])", "lat * 2 in [1]", "1 < 2"):
        with pytest.raises(InvalidArgument, match="--where cannot use"):
            parse_where(text)
    with pytest.raises(InvalidArgument, match="not UTF-8"):
        parse_where("a == '\udc87'")
