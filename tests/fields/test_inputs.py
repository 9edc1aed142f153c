"""Whatever a user passes is read exactly, or refused with its column and row."""

import enum
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from nearkin import InvalidArgument
from nearkin.core import limits
from nearkin.core.columns import as_column, as_columns, as_ids
from nearkin.core.vector_input import as_matrix, as_numbers

NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)
ROWS = [[0.5, 1.5], [2.5, 0.25]]
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])


class Colour(enum.StrEnum):
    RED = "red"


class Tensor:
    """An array of another library, which offers NumPy only DLPack."""

    def __init__(self, values):
        array = np.array(values)
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnDevice:
    """An array that refuses to leave its GPU, as CuPy's does."""

    def __array__(self, dtype=None, copy=None):
        raise TypeError("use .get()")


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def read(cells):
    column = as_column(cells, "x")
    return column.type, column.to_list()


@pytest.mark.parametrize(
    ("value", "arrow_type", "type", "expected"),
    [
        (2**53 + 1, pa.int64(), "int", 2**53 + 1),
        (4.2, pa.float32(), "float", 4.2),
        (True, pa.bool_(), "bool", True),
        ("é", pa.string_view(), "string", "é"),
        ("a", pa.dictionary(pa.int8(), pa.string()), "string", "a"),
        (NOON, pa.timestamp("ns", "Asia/Tokyo"), "timestamp", NOON),
        (NOON, pa.timestamp("ms"), "timestamp", NOON),
        (NOON.date(), pa.date32(), "timestamp", NOON.replace(hour=0)),
        (Decimal("19.99"), pa.decimal128(10, 2), "float", 19.99),
        (Decimal(2**53 + 1), pa.decimal128(20, 0), "int", 2**53 + 1),
        (["a"], pa.list_(pa.string()), "list", ["a"]),
        ([], pa.list_(pa.int32()), "int_list", []),
        ([4.2], pa.large_list(pa.float32()), "json", [4.2]),
        ({"a": 4.2}, pa.struct({"a": pa.float32()}), "json", {"a": 4.2}),
        ([("a", 1)], pa.map_(pa.string(), pa.int8()), "json", {"a": 1}),
    ],
    ids=str,
)
def test_every_library_gives_the_same_column(value, arrow_type, type, expected):
    array = pa.array([value, value, None], arrow_type)[1:]
    chunked = pa.chunked_array([array[:1], array[1:]])
    for cells in (array, chunked, pl.Series(array), array.to_pandas(types_mapper=pd.ArrowDtype)):
        assert read(cells) == (type, [expected, None])
    assert read(pa.table({"only": array})) == (type, [expected, None])


@pytest.mark.parametrize(
    ("cells", "type", "expected"),
    [
        (np.ma.masked_equal([4, -999], -999), "int", [4, None]),
        (np.ma.masked_equal(["a", "-"], "-"), "string", ["a", None]),
        ([np.float32(4.2), np.ma.masked, 1], "float", [4.2, None, 1]),
        (np.float16([4.2]), "float", [4.2]),
        ([Decimal("30.00"), Decimal("NaN"), Decimal("0.1")], "float", [30, None, 0.1]),
        ([uuid.UUID(int=10), Colour.RED], "string", [f"{uuid.UUID(int=10)}", "red"]),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "string", [f"{uuid.UUID(int=1)}"]),
        (np.array(["2026-05-01T12", "NaT"], "M8[h]"), "timestamp", [NOON, None]),
        ([pd.Timestamp("2026-05-01T14:00+02:00"), pd.NaT], "timestamp", [NOON, None]),
        ([date(1, 1, 1)], "timestamp", [datetime(1, 1, 1, tzinfo=UTC)]),
        (pd.Series([NOON, None]).dt.tz_convert("US/Pacific"), "timestamp", [NOON, None]),
        (pd.DatetimeIndex([NOON]), "timestamp", [NOON]),
        (pd.Categorical([2**53 + 1, None]), "int", [2**53 + 1, None]),
        (pd.DataFrame({"kind": ["u", "v"]}), "string", ["u", "v"]),
        (np.array([[1], [2]]), "int", [1, 2]),
        (np.array([[1, 2]]), "int_list", [[1, 2]]),
        ([np.int8([1, 2]), (), {4, 3}], "int_list", [[1, 2], [], [3, 4]]),
        ([[], None], "list", [[], None]),
        ([["a", 1], [0.5]], "json", [["a", 1], [0.5]]),
        ([{"n": np.nan, "d": Decimal("1.1")}, 2], "json", [{"n": None, "d": 1.1}, 2]),
        ([{"at": NOON}], "json", [{"at": "2026-05-01T12:00:00.000000Z"}]),
        ([nested(limits.JSON_DEPTH)], "json", [nested(limits.JSON_DEPTH)]),
        (Tensor([1, 2]), "int", [1, 2]),
        (range(5, 0, -2), "int", [5, 3, 1]),
        (iter("ab"), "string", ["a", "b"]),
    ],
)
def test_values_are_read_as_what_they_are(cells, type, expected):
    assert read(cells) == (type, expected)


@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_a_float32_is_the_same_alone_and_in_an_array(value):
    [alone], [among] = read([np.float32(value)])[1], read(np.float32([value]))[1]
    assert alone == among == float(np.format_float_scientific(np.float32(value)))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1, b"a"], "row 1 .* bytes"),
        ([None, timedelta(1)], "row 1 .* timedelta"),
        ([1, np.timedelta64(1, "s")], "row 1 .* timedelta"),
        (pa.array([None, time(1)]), "row 1 .* time"),
        (pl.Series([None, timedelta(1)]), "row 1 .* timedelta"),
        ([NOON, "2026-05-01"], "mixes string and timestamp .* row 1"),
        (np.array([0, 10**17], "M8[s]"), "row 1 .* years"),
        ([0.5, Decimal(2**53 + 1)], "row 1 .* round"),
        ([1, Decimal("1e999999")], "row 1 .* 64 bits"),
        ([1, Decimal("Infinity")], "row 1 .* finite"),
        ([[1], [2**63]], "row 1 .* 64 bits"),
        ([["a"], ["\ud800"]], "row 1 .* surrogate"),
        ([[], [1] * (limits.LIST_ITEMS + 1)], "row 1.* limit"),
        ([{}, {1: 2}], "row 1 .* keys"),
        ([{}, {"a": object()}], "row 1 .* object"),
        ([{}, {"a": 2**63}], "row 1 .* 64 bits"),
        ([{}, {"a": np.inf}], "row 1 .* finite"),
        ([{}, {"a": "\ud800"}], "row 1 .* surrogate"),
        ([{}, {"a": "x" * limits.JSON_LENGTH}], "row 1 .* characters"),
        ([{}, nested(limits.JSON_DEPTH + 1)], "row 1 .* deep"),
        (FRAME, r"shape \(2, 2\)"),
        (pl.LazyFrame({"a": [1]}), "collect"),
        (sparse.csr_array([[0, 1]])[0], "sparse"),
        (OnDevice(), r"use \.get"),
    ],
)
def test_bad_cells_are_named(cells, message):
    with pytest.raises(InvalidArgument, match=f"price.*{message}"):
        as_column(cells, "price")


def test_ids_may_be_a_column_of_a_matrix():
    assert as_ids(np.array([["a"], ["b"]])).values.tolist() == ["a", "b"]
    with pytest.raises(InvalidArgument, match="shape"):
        as_ids(np.array([[1, 2]]))


def forms_of(frame):
    """One table in every form."""
    table = pa.table(frame)
    forms = [frame, frame.astype(object), frame.convert_dtypes(), pl.DataFrame(table), table]
    forms += [table.to_batches()[0], table.to_reader(), frame.to_records(index=False)]
    forms += [frame.to_dict("list"), dict(frame.items()), frame.to_dict("records")]
    forms += [iter(frame.to_dict("records")), table.to_struct_array()]
    forms += [[row for _, row in frame.iterrows()]]
    return forms + ([frame.iloc[0], frame.iloc[0].to_dict()] if len(frame) == 1 else [])


@pytest.mark.parametrize("frame", [FRAME, FRAME[:1], FRAME[["b"]], FRAME[["b"]][:1]])
def test_every_form_of_a_table_keeps_its_names(frame):
    for form in forms_of(frame):
        matrix = as_matrix(form, "vectors")
        assert (matrix.values.tolist(), matrix.names) == (frame.values.tolist(), (*frame,))
    for form in forms_of(frame):
        columns = as_columns(form, "metadata")
        assert {name: own.to_list() for name, own in columns.items()} == frame.to_dict("list")


@pytest.mark.parametrize("rows", [ROWS, ROWS[:1], [[0.5], [2.5]]])
def test_every_form_of_vectors_without_names(rows):
    array = np.array(rows)
    forms = [map(np.array, rows), Tensor(rows), list(map(Tensor, rows)), memoryview(array)]
    forms += [pd.Series(rows, list("xy")[: len(rows)]), pd.DataFrame({"v": rows}), {"v": rows}]
    forms += [pl.Series(rows), pl.DataFrame({"v": array}), pa.array(rows), np.ma.array(rows)]
    forms += [pa.FixedShapeTensorArray.from_numpy_ndarray(array), np.vectorize(Decimal)(array)]
    for form in forms:
        matrix = as_matrix(form, "vectors")
        assert (matrix.values.tolist(), matrix.names) == (rows, ())


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (pd.Series([ROWS[0], None]), "row 1 has no vector"),
        (pd.Series([np.nan, ROWS[0]]), "row 0 has no vector"),
        (pa.array([ROWS[0], None]), "row 1 has no vector"),
        (pl.Series([ROWS[0], None], dtype=pl.Array(pl.Float32, 2)), "row 1 has no vector"),
        (np.ma.masked_equal(ROWS, 0.25), "row 1, column 1 is masked"),
        (list(np.ma.masked_equal(ROWS, 0.25)), r"\[1\].* column 1 is masked"),
        (FRAME.assign(b=[1, None]), "row 1, column 'b' is missing"),
        (pl.DataFrame({"a": [1, None]}), "row 1, column 'a' is missing"),
        ([{"a": 1, "b": 2}, {"a": 1}], "row 1, column 'b' is missing"),
        (FRAME.assign(b=["1", "2"]), "row 0, column 'b' is '1'"),
        (FRAME.assign(b=NOON), "row 0, column 'b'"),
        (FRAME.assign(b=2**53 + 1), "'b'.* round"),
        (FRAME.assign(b=ROWS), "'b'.* alone"),
        (FRAME.set_axis(["a", "a"], axis=1), "'a'"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 rows"),
        ([ROWS[0], FRAME.iloc[0]], "has names"),
        ([FRAME.iloc[0], ROWS[0]], "row 1"),
        ({0.5, 1.5}, "set"),
        ([{0.5, 1.5}], "row 0"),
        (sparse.dok_array(np.array(ROWS)), "sparse"),
        ([sparse.csr_array(ROWS)[0]], "sparse"),
        (OnDevice(), r"use \.get"),
        (None, "None"),
    ],
)
def test_bad_vectors_are_named(vectors, message):
    with pytest.raises(InvalidArgument, match=f"queries.*{message}"):
        as_numbers(as_matrix(vectors, "queries"), False, "queries")


def test_narrow_numbers_stay_narrow():
    packed = np.uint8([[1, 255], [0, 7]])
    fixed = pa.array(packed.tolist(), pa.list_(pa.uint8(), 2))
    texts = [row.tobytes() for row in packed]
    for form in (
        packed,
        list(packed),
        Tensor(packed),
        fixed,
        pl.Series(fixed),
        texts,
        pa.array(texts),
    ):
        values = as_matrix(form, "vectors").values
        assert (values.dtype, values.tolist()) == (np.uint8, packed.tolist())
    assert as_matrix([True, False], "vectors").values.dtype == np.int8


def test_what_has_no_order_is_not_paired_with_rows(local):
    shop = local.create_collection("shop", 2)
    for call in (
        lambda: shop.upsert({"oak", "elm"}, ROWS),
        lambda: shop.update({"oak", "elm"}, labels=[1, 2]),
        lambda: shop.add(ROWS, labels={1, 2}),
        lambda: shop.add(ROWS, metadata={"kind": {"u", "v"}}),
    ):
        with pytest.raises(InvalidArgument, match="is a set"):
            call()
    with pytest.raises(InvalidArgument, match="dict by id"):
        shop.upsert(["x", "y"], ROWS, metadata=FRAME.set_axis(["x", "y"]).to_dict())
    with pytest.raises(InvalidArgument, match="use ids="):
        shop.upsert([1, 2], ROWS, metadata={"id": [2, 1]})
    assert shop.count() == 0


def test_the_sdk_imports_no_frame_library_until_it_meets_a_frame():
    script = """if True:
        import sys, numpy, nearkin
        from nearkin.core.columns import as_columns
        from nearkin.core.vector_input import as_matrix
        as_columns([{"a": 1.5}], "x"), as_matrix({"a": numpy.ones(2)}, "x")
        print(*{"pandas", "polars", "pyarrow", "narwhals"} & sys.modules.keys(), end="")"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b""
