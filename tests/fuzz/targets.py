"""What is fuzzed. A target takes a scratch folder, and gives a function of bytes and seeds."""

import base64
import io
import json
from contextlib import suppress
from datetime import datetime

import numpy as np
from google.protobuf.message import DecodeError

import nearkin
from nearkin.v1 import backup_pb2
from nearkin_server.cli.tables import layout, table
from nearkin_server.cli.tables.convert import Converter
from nearkin_server.cli.tables.formats import arrays, delimited, records  # noqa: F401
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.options import ReadOptions
from nearkin_server.cli.tables.precision import needs_float64
from nearkin_server.cli.tables.readers import open_table
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.cli.where import parse_boost, parse_where
from nearkin_server.service import archive

SUFFIXES = [".csv", ".txt", ".jsonl", ".json", ".fvecs", ".npy"]
READINGS = [{}, {"header": False}, {"decimal": ",", "dates": "mdy"}, {"quote": "none"}]
TYPES = [
    None,
    None,
    None,
    "int",
    "float",
    "bool",
    "timestamp",
    "list",
    "int_list",
    "json",
    "string",
]


def tables(folder):
    """The first three bytes choose the format, the options and a type. The rest is the file."""
    table.PAGE_BYTES = 128

    def parse(data):
        form, reading, type = data[:3].ljust(3)
        path = folder / f"t{SUFFIXES[form % len(SUFFIXES)]}"
        path.write_bytes(data[3:])
        options = ReadOptions(**READINGS[reading % len(READINGS)])
        opened = open_table(Source(path, options))
        survey = Survey(opened, opened.pages(), options)
        first, *others = survey.kinds
        type = TYPES[type % len(TYPES)]
        columns = layout.ColumnOptions(
            id=first if reading & 4 else None,
            metadata=others[1:] if reading & 8 else (),
            types={others[-1]: type} if type and others else {},
        )
        converter = Converter(survey, layout.for_import(survey, columns, (), ()), {})
        rows = 0
        for page in survey.pages():
            vectors = converter.vectors(page)
            needs_float64(vectors, converter.is_written)
            assert np.isfinite(vectors).all()
            assert all(own.size == len(vectors) for own in converter.cells(page).values())
            rows += len(vectors)
        assert rows == survey.rows
        if path.suffix == ".csv" and not {*b"\"'"} & {*data[3:]}:
            # With no quote in it, each line is a row, unless it is blank or was reported.
            lines = data[3:].decode("utf-8-sig").encode().splitlines()
            assert rows >= sum(line.isalnum() for line in lines) - len(survey.notes) - 1

    point = {"id": 1, "vector": [0.5, 1], "payload": {"a": "2024-01-31", "b": [1], "c": {"d": 1}}}
    spark = {"v": {"type": 0, "size": 2, "indices": [1], "values": [0.5]}, "n": 2**64}
    np.save(matrix := io.BytesIO(), np.eye(2))
    seeds = [
        (0, 'k,x,seen,note\na,1.5,31/01/2024 1:05 PM,"b,\n""c"""\nb,"1,234.5",5 Mar 1960,?\n'),
        (0, "Title\n\nk;x;y\na;1,5;(2 €)\nb;2,5;1.000\nTotal;4;998\n"),
        (0, "k\tv\ttags\n'a'\t[np.float32(0.5), 1]\t[\"a\"]\n'b'\t{1e3,2}\t[]\n"),
        (0, "0,1,label\n0.5,1,true\n2,3,false\n"),
        (1, "2 2\nthe 0.5 1\n, 2 3\n"),
        (1, '# a b\n1 "2"\n 3  4\n'),
        (2, f"{json.dumps(point)}\n" * 2 + '{"vector": "[1, 2]", "id": "a", "e": NaN}'),
        (2, json.dumps(spark)),
        (3, json.dumps([point, point])),
        (3, json.dumps({"result": {"points": [point]}})),
        (3, '{"a": {"0": 1, "1": 2}, "b": {"0": true, "1": null}}'),
        (4, np.int32([2, 0, 0] * 2).tobytes()),
        (5, matrix.getvalue()),
    ]
    return parse, [
        bytes([form, 0, 0]) + (own if isinstance(own, bytes) else own.encode())
        for form, own in seeds
    ]


def shop():
    """A database, and its collection with a field of each type."""
    db = nearkin.open()
    fields = {
        "price": [1.5, None, 3],
        "n": [1, 2, None],
        "sold": [True, False, None],
        "title": ["a", "bc", None],
        "tags": [["a"], [], None],
        "sizes": [[1], None, [2, 3]],
        "seen": [datetime(2026, 5, 1)] * 3,
        "attrs": [{"size": {"eu": 42}}, [1], None],
    }
    collection = db.create_collection("shop", 2)
    collection.add([[0, 0], [1, 0], [3, 4]], labels=list("aba"), metadata=fields)
    return db, collection


def where(folder):
    """The text is both a filter and a boost, and whatever parses is run."""
    db, collection = shop()

    def parse(data):
        text = data.decode(errors="surrogateescape")  # as Python reads its arguments
        with suppress(nearkin.InvalidArgument):
            hits = db.collection(collection.name).search([0, 0], boost=parse_boost(text))
            assert sorted(hits.ids[0]) == [0, 1, 2]
        filter = parse_where(text)
        assert collection.count(filter) == collection.search([0, 0], where=filter).counts[0]

    seeds = [
        "-1 < price <= 60 or not sold and title in ['a', 'b']",
        "'a' in tags and col('n') is not None and sizes.contains_any([1, 2])",
        "title.startswith('a') or attrs['size']['eu'] == 42",
        "seen >= '2026-05-01T12:00:00Z' and km_from(price, n, (48.85, 2.35)) < 5",
        "0.05 * n.log1p() + 0.1 * (price / n > 0) - seen.decay('2026-05-01', 60)",
    ]
    return parse, [seed.encode() for seed in seeds]


def cursors(folder):
    """The bytes are a cursor as it is, and also what one encodes."""
    db, collection = shop()

    def parse(data):
        for cursor in (base64.urlsafe_b64encode(data).decode(), data.decode(errors="replace")):
            with suppress(nearkin.InvalidArgument):
                hits = db.collection(collection.name).search([0, 0], 2, after=cursor)
                assert len(set(hits.ids[0])) == hits.counts[0] <= 2
                collection.search([0, 0], 2, after=hits.cursor)

    seeds = [collection.search([0, 0], k).cursor for k in (1, 2, 3)]
    return parse, [base64.urlsafe_b64decode(seed + "==") for seed in seeds]


def backups(folder):
    """The bytes are a file as it is, and also the parts of one whose checksums are right.

    Otherwise next to nothing would get past the checksums, to the restore.
    """
    (db, _), path, separator = shop(), folder / "backup", b"<part>"

    def parse(data):
        path.write_bytes(data)
        with suppress(nearkin.NearkinError):
            archive.verify(path)
        try:
            parts = list(map(backup_pb2.BackupResponse.FromString, data.split(separator)))
        except DecodeError:
            return
        archive.write(path, parts)
        if len(states := archive.verify(path)) != 1:
            return
        try:
            archive.load(db, archive.read(path), {states[0].name: "copy"}, {})
            copy = db.collection("copy")
            assert copy.count() == sum(len(page) for page in copy.scan()) <= states[0].rows
        finally:
            for name in set(db.list_collections()) - {"shop"}:
                db.drop_collection(name)

    parts = list(archive.fetch(db, []))
    archive.write(path, parts)
    return parse, [path.read_bytes(), separator.join(part.SerializeToString() for part in parts)]


TARGETS = {target.__name__: target for target in (tables, where, cursors, backups)}
