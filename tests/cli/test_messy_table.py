"""From an untidy export to predictions for a second file."""

from pathlib import Path

import pytest

from nearkin import InvalidArgument

HEADER = "name;age;fee;discount;left;value"


@pytest.fixture
def customers(run):
    rows = [
        f"Person {n};{'-' if n == 5 else 20 + n};{n % 7},50 €;{n % 3}%;"
        f"{(('No', 'no'), ('Yes', 'YES'))[n >= 20][n % 2]};{n * n}"
        for n in range(40)
    ]
    Path("old.csv").write_text("\n".join([HEADER, *rows]), encoding="utf-8")
    Path("new.csv").write_text("age;fee;discount\n21;1,50 €;1%\n58;3,50 €;2%", encoding="utf-8")


LEARN = ["import", "old.csv", "-c", "people", "--label", "left", "--learn"]


def test_learning_asks_about_labels_that_differ_in_case(run, customers):
    with pytest.raises(InvalidArgument, match="'No', 'no' differ only in case"):
        run(*LEARN)
    notes = run(*LEARN, "--label-case", "lower", "--ignore", "value")["notes"]
    assert "No distance depends on 'name': few values repeat." in notes
    assert any("'discount' is taken for categories, since row 2's '0%'" in own for own in notes)
    assert run("info")["columns"]["age"] == "int"
    assert [own["label"] for own in run("classify", "new.csv", "-k", 1)] == ["no", "yes"]


def test_a_feature_that_the_second_file_lacks_is_explained(run, customers):
    run(*LEARN, "--label-case", "keep")
    with pytest.raises(InvalidArgument, match="import again with --ignore 'value'"):
        run("classify", "new.csv")


def test_a_plain_import_keeps_the_case_and_says_so(imported):
    text = "x,label\n1.5,A\n0.5,a\n2.5,\n"
    assert imported("a.csv", text)["label"] == ["A", "a", None]
    assert "'A', 'a' differ only in case" in imported.result["notes"][0]
    assert imported("a.csv", text, "--label-case", "lower")["label"] == ["a", "a", None]
    assert imported.result["notes"] == []


@pytest.mark.parametrize("dash", ["-", "--", "\N{EN DASH}", "\N{EM DASH}"])
def test_a_dash_is_a_gap_except_among_text(imported, dash):
    text = f"x,n,sign\n1.5,7,+\n0.5,{dash},{dash}\n2.5,-3,+\n"
    columns = imported("a.csv", text, "--metadata", "n")
    assert (columns["n"], columns["sign"]) == ([7, None, -3], ["+", dash, "+"])
