"""Random tables, written in each dialect and format by another library, read back the same."""

import csv
import gzip
import io
import json
import os
import random
from datetime import UTC, datetime, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from nearkin_server.cli.tables import table as tables

PIECES = [*"ab ,;|\t\n\"'#\\?.-é表😀", "\r\n", "12", "NA", "[1]"]
DATES = ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S"]


def random_table(rng):
    """Its first row has every cell, and leaves no doubt about any column."""
    makers = {
        "id": lambda: rng.randrange(-(2**53), 2**53),
        "x": lambda: rng.randrange(-(10**8), 10**8) / 16,
        "count": lambda: rng.randrange(10 ** rng.randrange(1, 12)),
        "price": lambda: rng.randrange(10**7) / 100,
        "sold": lambda: rng.random() < 0.5,
        "seen": lambda: datetime(1950, 1, 1, tzinfo=UTC) + timedelta(0, rng.randrange(2**32)),
        "note": lambda: "<" + "".join(rng.choices(PIECES, k=rng.randrange(8))) + ">",
    }
    size = rng.randrange(1, 40)
    table = {name: [make() for _ in range(size)] for name, make in rng.sample([*makers.items()], 7)}
    table["price"][0], table["seen"][0] = 0.25, datetime(2024, 1, 31, 13, tzinfo=UTC)
    for name in sorted(table.keys() - {"id", "x"}):
        table[name][1:] = [None if rng.random() < 0.2 else cell for cell in table[name][1:]]
    return table


def rows_of(table):
    return zip(*table.values(), strict=True)


def write_text(rng, table, separator):
    mark, grouping = rng.choice([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\u00a0")])
    gap, dates = rng.choice(["NA", "?", *[""] * (separator != " ")]), rng.choice(DATES)

    def text(name, cell):
        if cell is None:
            return "" if name == "note" else gap
        if isinstance(cell, datetime):
            return cell.strftime(dates)
        if name in ("x", "count", "price"):
            return f"{cell:,}".translate({ord(","): grouping, ord("."): mark})
        return str(cell)

    file = io.StringIO(newline="")
    file.write(rng.choice(["", "\ufeff"]) + rng.choice(["", "Report\n\n"]))
    writer = csv.writer(
        file,
        delimiter=separator,
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=csv.QUOTE_ALL
        if separator == " "
        else rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerow(table)
    for row in rows_of(table):
        writer.writerows([list(map(text, table, row)), *[[]] * (rng.random() < 0.1)])
    data = file.getvalue().encode()
    return rng.choice([("t.csv", data), ("t.txt.gz", gzip.compress(data))])


def write_json(rng, table, suffix):
    records = [
        {name: cell for name, cell in zip(table, row, strict=True) if cell is not None}
        for row in rows_of(table)
    ]
    options = {"default": datetime.isoformat, "ensure_ascii": rng.random() < 0.5}
    if suffix == "json":
        return "t.json", json.dumps(records, indent=rng.choice([None, 1]), **options)
    return "t.jsonl", "\n".join(json.dumps(record, **options) for record in records)


def write_arrow(rng, table, suffix):
    write = pyarrow.parquet.write_table if suffix == "parquet" else pyarrow.feather.write_feather
    write(pa.Table.from_batches(pa.table(table).to_batches(rng.randrange(1, 9))), f"t.{suffix}")
    return f"t.{suffix}", None


def write_workbook(rng, table, suffix):
    # XML changes line ends, and a workbook has no zones and 15 digits.
    table["note"] = [cell and cell.replace("\r", "") for cell in table["note"]]
    table["id"] = [cell // 100 for cell in table["id"]]
    book = openpyxl.Workbook()
    book.active.append(list(table))
    for row in rows_of(table):
        book.active.append([c.replace(tzinfo=None) if isinstance(c, datetime) else c for c in row])
    book.save(f"t.{suffix}")
    return f"t.{suffix}", None


WRITERS = {
    **dict.fromkeys(",;\t| ", write_text),
    **dict.fromkeys(["json", "jsonl"], write_json),
    **dict.fromkeys(["parquet", "arrow"], write_arrow),
    "xlsx": write_workbook,
}


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("NEARKIN_TABLES", 3))))
def test_a_random_table_is_read_back(imported, monkeypatch, form, seed):
    rng = random.Random(f"{form}{seed}")
    monkeypatch.setattr(tables, "PAGE_BYTES", rng.choice([500, 1 << 20]))
    table = random_table(rng)
    name, content = WRITERS[form](rng, table, form)
    found = imported(name, content, "--id", "id", "--metadata", "count,price")
    assert found.pop("X") == [[x] for x in table.pop("x")]
    assert found == table | {"label": [None] * len(table["id"])}
