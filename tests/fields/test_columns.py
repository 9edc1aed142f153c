"""Columns on the wire and in segments, and changes of their type."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf import json_format
from hypothesis import given
from hypothesis import strategies as st

from nearkin import InvalidArgument
from nearkin.core import limits, wire
from nearkin.core.columns import as_column, check_cells, convert_column
from nearkin.v1 import data_pb2
from nearkin_server.segment.columns import Layer
from nearkin_server.segment.retyping import converted
from nearkin_server.segment.sizes import bytes_in
from nearkin_server.storage.arrow import from_arrow, to_arrow

NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)
INTS = st.integers(-(2**63), 2**63 - 1)
JSON = st.recursive(
    INTS | st.text() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.none()) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
CELLS = [st.datetimes(timezones=st.just(UTC)), st.lists(INTS), st.fixed_dictionaries({"a": JSON})]


def from_json(document):
    message = json_format.ParseDict(document, data_pb2.Column())
    return check_cells(wire.read_column(message), "x")


@given(st.one_of(*(st.lists(cell | st.none(), max_size=4) for cell in CELLS)), st.booleans())
def test_cells_survive_the_wire_and_storage_within_their_stated_size(cells, packed):
    column, message = as_column(cells, "x"), data_pb2.Column()
    wire.write_column(message, column, packed)
    assert message.ByteSize() <= column.cell_bytes().sum()
    layer, rows = Layer(to_arrow(wire.read_column(message))), np.arange(len(cells))
    assert layer.take(rows).to_list() == cells
    assert layer.text_bytes(rows).sum() + 8 * len(cells) == bytes_in({"x": column})


def test_columns_as_another_language_writes_them():
    times = from_json({"timestamps": ["2026-05-01T14:00:00+02:00"], "present": [False, True]})
    assert times.to_list() == [None, NOON]
    assert from_json({"intLists": [{"items": [1, 2]}, {}]}).to_list() == [[1, 2], []]
    values = [{"size": {"eu": 42}, "on": [True, None, 0.5]}, None, "a"]
    assert from_json({"jsons": values}).raw_cells() == [
        '{"on":[true,null,0.5],"size":{"eu":42}}',
        None,
        '"a"',
    ]
    assert from_json({"jsonTexts": [' {"n": 9007199254740993}']}).to_list() == [{"n": 2**53 + 1}]


@pytest.mark.parametrize(
    "document",
    [
        {"timestamps": ["now"]},
        {"timestamps": ["0001-01-01T00:00:00+01:00"]},
        {"jsons": [{"n": 2**53 + 1}]},
        {"jsons": [1], "jsonTexts": ["1"]},
        {"jsons": [1], "ints": [1]},
        {"jsons": [1], "present": [True, True]},
        *({"jsonTexts": [text]} for text in ["", "{", "null", "NaN", "1e999", "9" * 5000]),
        *({"jsonTexts": [text]} for text in ['"\\ud800"', "[" * 17 + "]" * 17, "[" * 50_000]),
    ],
)
def test_bad_columns_on_the_wire(document):
    with pytest.raises(InvalidArgument):
        from_json(document)


@pytest.mark.parametrize(
    ("cell", "type", "expected"),
    [
        ("7", "int", 7),
        ("7", "float", 7.0),
        ("true", "bool", True),
        ("7", "list", ["7"]),
        ('{"a": 1}', "json", {"a": 1}),
        (0.1, "string", "0.1"),
        (NOON, "string", "2026-05-01T12:00:00.000000Z"),
        (["a"], "json", ["a"]),
        ("7.5", "int", None),
        ("007", "int", None),
        (str(2**53 + 1), "float", None),
        ("plain", "json", None),
        ({"a": 1}, "string", None),
        (["a"], "int_list", None),
        (7, "timestamp", None),
    ],
)
def test_a_conversion_keeps_the_value_or_names_the_row(cell, type, expected):
    column = as_column([None, cell], "x")
    if expected is None:
        with pytest.raises(InvalidArgument, match="row 1"):
            convert_column(column, type, "x")
    else:
        result = convert_column(column, type, "x")
        assert (result.type, result.to_list()) == (type, [None, expected])


@pytest.mark.parametrize(
    "texts",
    [
        ["2026-05-01 12:00:00", "2026-05-01T12"],
        ["2026-05-01T12:00:00.000Z", "2026-05-01 14:00+02:00"],
        ["2026-05-01T12:00:00", "2026-05-01T07:00:00-0500"],
        ["20260501T120000", "2026-05-01T12:00:00.000000001"],
    ],
)
def test_arrow_and_python_read_the_same_times(texts):
    for convert in (through_arrow, convert_column):
        assert convert(as_column([None, *texts], "x"), "timestamp", "x").to_list() == [
            None,
            NOON,
            NOON,
        ]
        for bad in ("2026-02-30", "0000-12-31T23:00:00-02:00", "2026"):
            with pytest.raises(InvalidArgument, match="row 1"):
                convert(as_column([texts[0], bad], "x"), "timestamp", "x")


@pytest.mark.parametrize("type", [pa.bool_(), pa.int64(), pa.float64(), pa.timestamp("us", "UTC")])
@pytest.mark.parametrize("gaps", [0, 0.3])
def test_a_large_layer_is_read_without_a_copy_of_it(rng, type, gaps):
    values = pa.array(rng.integers(0, 3, 20_000), mask=rng.random(20_000) < gaps)
    array, rows = values.cast(type)[3:], rng.integers(0, 19_997, 500)
    layer, allocated = Layer(array), pa.total_allocated_bytes()
    cells = layer.take(rows)
    assert pa.total_allocated_bytes() <= allocated
    assert cells.to_list() == array.take(rows).to_pylist()
    assert np.array_equal(cells.values, from_arrow(array).values[rows])


def through_arrow(column, type, name):
    return from_arrow(converted(to_arrow(column), type, name))


@pytest.mark.parametrize("type", ["int", "float", "string", "list", "int_list", "json"])
def test_a_shortcut_converts_as_python_does(type):
    texts = ["7", "-7", "007", "0x7", "+7", " 7", "7\n", "7.0", "4.35", "1e3", "1e999", "nan", ".5"]
    texts += ["null", " null", "[null]", "NaN", "[1,]", '{"a": [1, "é"]}', "\ufeff1", '"\t"', "1 2"]
    texts += [r'"\ud800"', r'{"\udc00": 1}', r'"\ud83d\ude00"', f"[{-(2**63) - 1}]", "1" * 30]
    texts += ["[\n" * depth + "]" * depth for depth in (limits.JSON_DEPTH, limits.JSON_DEPTH + 1)]
    texts += ['"' + "é" * (limits.JSON_LENGTH - spare) + '"' for spare in (1, 2)]

    def outcome(convert, cell):
        try:
            return convert(as_column([None, cell], "x"), type, "x").to_list()
        except InvalidArgument as error:
            return str(error)

    for cell in [*texts, "", str(2**53 + 1), str(2**63), "-0", True, -(2**63)]:
        assert outcome(through_arrow, cell) == outcome(convert_column, cell)


@given(st.lists(st.none() | st.datetimes() | st.sampled_from([datetime.min, datetime.max])))
def test_times_become_iso_text(times):
    times = [datetime(1970, 1, 1), *times]
    expected = [time and time.isoformat(timespec="microseconds") + "Z" for time in times]
    for convert in (convert_column, through_arrow):
        assert convert(as_column(times, "x"), "string", "x").to_list() == expected
