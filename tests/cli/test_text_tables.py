"""Text tables as people have them: their quotes, headings, numbers, dates and vectors."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nearkin import InvalidArgument

X = [[0.5, -1.5], [2.5, 0.25], [4, 3.5]]


def lines(*rows):
    return "\n".join(rows) + "\n"


def with_column(*cells):
    """A table with a feature, and these cells in the column c."""
    return lines("x;c", *(f"{n}.5;{cell}" for n, cell in enumerate(cells)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.data", "0.5,-1.5\n2.5,.25\n4,3.5\n"),
        ("t.txt", "# a b\n5e-1 -1.5\n  2.5 \t 0.25 \n\n4 3.5"),
        ("t.txt", '"a" "b"\n"p 1" 0.5 -1.5\n"q" 2.5 0.25\n"r" 4 3.5\n'.replace('"a"', '"n" "a"')),
        ("t.txt", "[0.5, -1.5]\n[2.5, 0.25]\n[4, 3.5]\n"),
        ("t.csv", "sep=,\na,b\n0.5,-1.5\n2.5,0.25\n4,3.5\n"),
        ("t.csv", "# From A, B and C, May\na,b\r0.5,-1.5,\r2.5,0.25,\r4,3.5,\r"),
        ("t.csv", "0,1\n0.5,-1.5\n2.5,0.25\n4,3.5\n"),
        ("t.csv", "0,1,kind\n0.5,-1.5,u\n2.5,0.25,v\n4,3.5,u\n"),
        ("t.csv", "0,1,label\n0.5,-1.5,1\n2.5,0.25,2\n4,3.5,1\n"),
        ("t.csv", "n,a,b\np,0.5,-1.5\nq,2.5,0.25\nr,4,3.5\nTotal,7,2.25\n,,\n"),
        ("t.csv", "n,a,b\n,kg,m/s\np,0.5,-1.5\nq,2.5,0.25\nr,4,3.5\n"),
        ("t.csv", "a,empty,b\n0.5,,-1.5\n2.5,,0.25\n4,,3.5\n"),
        ("t.csv", "a;b\n0,5 €;(1,5)\n2,5 €;0,25\n4 €;3,5\n"),
    ],
)
def test_a_table_gives_its_rows_and_no_others(imported, name, text):
    assert imported(name, text)["X"] == X


@pytest.mark.parametrize(
    ("name", "text", "flags", "notes"),
    [
        ("t.tsv", 'note\tx\n"Big" box\t1\n"pear\t5\n', [], ['"Big" box', '"pear']),
        ("t.csv", 'x,note\n1,"pear\n5,fig"\n', ["--quote", "none"], ['"pear', 'fig"']),
        ("t.csv", 'x,note\n1,"pear\n5,fig"\n', ["--quote", "double"], ["pear\n5,fig"]),
        (
            "t.csv",
            'x,note\n1,"Well, so\nit, goes"\n5,3" pipe\n',
            [],
            ["Well, so\nit, goes", '3" pipe'],
        ),
        ("t.csv", 'x, note\n1, "a, b" \n5, " ""c"""\n', [], ["a, b", '"c"']),
        ("t.csv", "'x','note'\n1,'a, b'\n5,'it''s'\n", [], ["a, b", "it's"]),
        ("t.csv", "x,note\n1,'Allo 'Allo\n5,'tis\n", [], ["'Allo 'Allo", "'tis"]),
        (
            "t.x",
            "x:note\n1:é\n".encode("cp1252"),
            ["--separator", ":", "--encoding", "cp1252"],
            ["é"],
        ),
    ],
)
def test_quotes(imported, name, text, flags, notes):
    assert imported(name, text, *flags)["note"] == notes


def day(*parts):
    return datetime(*parts, tzinfo=UTC)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "2,000", "?"], [1234.5, 2000, None]),
        (["1,234,567", "12"], [1234567, 12]),
        (["$1,200.50", "-$3", "($4.25)"], [1200.5, -3, -4.25]),
        (["1\u00a0234.5", "\u22122", "3-", "\uff14"], [1234.5, -2, -3, 4]),
        (["9223372036854775807", "NA"], [2**63 - 1, None]),
        (["007", "8.0"], ["007", "8.0"]),
        (["250.1", "008.45"], ["250.1", "008.45"]),
        (["250", "008.45"], ["250", "008.45"]),
        (["0", "0.5", "0.1e2", "0e0"], [0, 0.5, 10, 0]),
        (["9223372036854775808", "1"], ["9223372036854775808", "1"]),
        (["555 123 456", "555 777 888"], ["555 123 456", "555 777 888"]),
        (["+14155550100", "+442079460000"], ["+14155550100", "+442079460000"]),
        (["+14155550100", "-3"], [14155550100, -3]),
        (["2024-01-05 10:00-45"], ["2024-01-05 10:00-45"]),
        (["2024-01-05 10:00+05:75"], ["2024-01-05 10:00+05:75"]),
        (["$1", "€2"], ["$1", "€2"]),
        (["0x1F", "12"], ["0x1F", "12"]),
        (["2024-01-31", "NA", "2024/2/1 3:04"], [day(2024, 1, 31), None, day(2024, 2, 1, 3, 4)]),
        (
            ["2024-01-31T12:00:00.5+05:30", "2024-01-31 12:00"],
            [day(2024, 1, 31, 6, 30, 0, 500000), day(2024, 1, 31, 12)],
        ),
        (["31/01/2024", "01/02/2024"], [day(2024, 1, 31), day(2024, 2, 1)]),
        (
            ["1/31/2024 12:05 AM", "1/2/2024 1:05:09 pm"],
            [day(2024, 1, 31, 0, 5), day(2024, 1, 2, 13, 5, 9)],
        ),
        (
            ["01.02.2024", "5 Mar 1960", "Sept. 3rd, 2024"],
            [day(2024, 2, 1), day(1960, 3, 5), day(2024, 9, 3)],
        ),
        (["Wed, 31 Jan 2024 12:00:00 -0100"], [day(2024, 1, 31, 13)]),
        (["2023-02-28", "2023-02-29"], ["2023-02-28", "2023-02-29"]),
        (["{1,2}", "{}", "[9007199254740993]"], [[1, 2], [], [2**53 + 1]]),
        (['["a", "b"]', "[]"], [["a", "b"], []]),
        (['{"a": [1]}', "[]"], [{"a": [1]}, []]),
    ],
)
def test_a_field_has_the_values_written(imported, cells, values):
    found = imported("t.csv", with_column(*cells), "--metadata", "c")["c"]
    assert found == values


def test_a_stated_type_names_the_cell_that_lacks_it(imported):
    text = with_column("31/01/2024", "01/02/2024", "soon")
    assert imported("t.csv", text)["c"][0] == "31/01/2024"
    assert imported.result["notes"] == [
        "Column 'c' is kept as text, since row 4's 'soon' is no date."
    ]
    for type, row in (("timestamp", 4), ("list", 2), ("int", 2)):
        with pytest.raises(InvalidArgument, match=f"row {row}, column 'c'"):
            imported("t.csv", text, "--type", f"c={type}")


def test_options_settle_what_has_two_readings(imported):
    text = with_column("01/02/2024", "03/04/24")
    assert imported("t.csv", text, "--dates", "mdy")["c"] == [day(2024, 1, 2), day(2024, 3, 4)]
    assert imported("t.csv", with_column("01/02/2024"), "--type", "c=string")["c"] == ["01/02/2024"]
    assert imported("t.csv", "a;b\n1,234;2\n", "--decimal", ".")["X"] == [[1234, 2]]
    assert imported("t.csv", "a;b\n1.234,5;2.000\n7;3,5\n")["X"] == [[1234.5, 2000], [7, 3.5]]
    text = "n,a\np,1\nq,2\nTotal,9\n"
    assert [len(imported("t.csv", text, flag)["X"]) for flag in ("--totals", "--no-totals")] == [
        2,
        3,
    ]
    assert imported("t.csv", "k,a\n7.0,1\n9.0,2\n", "--id", "k")["id"] == [7, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,note\n1,"a\nb"\n5,"plum\n3,fig\n', "line 4, .*--quote none"),
        ('x,note\n5,"plum\n3,"fig"\n', "line 2, .*--quote none"),
        ('note\tx\n"pear\t1\nplum\t5\npipe 3"\t3\n', "row 2, column 'note'.* 3 rows"),
        ("a,b,c\n1,2,3\n \n4,?,6\n", r"row 4, column 'b': it holds '\?'"),
        ("0,1,kind\n5,3,u\n2,7,v\n", "--header or --no-header"),
        ("land,2019,2020\nFR,5,3\nDE,2,7\n", "--header or --no-header"),
        ("n,a\np,1\nq,2\nTotal,9\n", "last row, 4, is named like.*--totals"),
        ("a,b\n1.5,2\n2,7\n3,1\n6.5,10\n", "last row, 5, holds the sums.*--no-totals"),
        (with_column("01/01/2024", "01/02/2024"), "day or the month first, as in row 3.*--dates"),
        (with_column("31/01/2024", "01/31/2024"), "day first in row 2.*month first in row 3"),
        (with_column("$1", "€2"), "row 3, column 'c'.*other cells are in \\$"),
        (with_column("1.5", "9007199254740993"), "row 3, column 'c'.*digits"),
        (with_column("[1, 2]", "[3, 4]", "[nan, nan]"), "row 4, column 'c'"),
        (with_column("[1.5]", "[1.5, 2]", "[3, 4]"), "row 2, column 'c'.*most vectors have 2"),
        (with_column("[0.1 0.2 ... 0.9]"), "row 2, column 'c'.*not a vector"),
        (with_column("48.85, 2.35", "40.7, -74.0"), "--features 'c', or --metadata 'c'"),
        ("x,sold_on\n1,45322\n", "'sold_on' looks like dates that a spreadsheet saved"),
        ("x,embedding\n1,AACAPw==\n", "'embedding' is named like a vector"),
        ("n,v\na,[1,2,3]\nb,[4,5,6]\n", "column"),
        ("x,y\n1,2\n".encode("utf-16"), "--encoding"),
    ],
)
def test_a_doubt_or_a_fault_is_named(imported, text, message):
    with pytest.raises(InvalidArgument, match=message):
        imported("t.csv", text)


@pytest.mark.parametrize(
    "write",
    [
        lambda row: "{" + ",".join(map(str, row)) + "}",
        lambda row: str(list(np.float32(row))),
        lambda row: str(tuple(row)),
        lambda row: ",".join(map(str, row)),
        lambda row: " ".join(map(str, row)),
        lambda row: ";".join(map(str, row)),
        lambda row: str(np.array([row])),
        lambda row: repr(np.float32(row)),
        lambda row: f"tensor({row}, device='cuda:0')",
    ],
)
def test_vectors_written_as_text(imported, rng, write):
    rows = (rng.integers(-99, 99, size=(3, 40)) / 8).tolist()
    found = imported("t.csv", lines("year,e", *(f'2011,"{write(row)}"' for row in rows)))
    assert (found["X"], found["year"]) == (rows, [2011] * 3)


def test_dates_go_into_a_field_of_text_as_they_are_written(imported, run, local):
    local.create_collection("old", 1).add([[0]], metadata={"c": ["01/02/2023"]})
    Path("t.csv").write_text(with_column("01/02/2024"))
    run("import", "t.csv", "-c", "old", "--append")
    assert local.collection("old").get([1]).metadata["c"].tolist() == ["01/02/2024"]


def test_files_without_a_header_are_matched_by_place(imported, run, local):
    imported("t.csv", "1,0.5,1.5\n2,2.5,0.25\n1,4,3.5\n", "--label", "column 1")
    for text in ("1,2.5,0.5\n", "2.5,0.5\n", "a,b\n2.5,0.5\n", "2.5\n0.5\n"):
        Path("q.csv").write_text(text)
        assert [row["label"] for row in run("classify", "q.csv", "-k", 1)] == [2]
    np.save("q.npy", [4, 3.4])
    assert [hit["id"] for hit in run("search", "q.npy", "-k", 1)] == [2]
    frame = pd.DataFrame({"width": [4], "height": [3.4]})
    assert local.collection(imported.collection).search(frame, k=1).ids.tolist() == [[2]]
    run("import", "t.csv", "-c", imported.collection, "--label", "column 1", "--append")
    assert run("info")["rows"] == 6
