"""Exporting a collection's rows."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import nearkin
from nearkin.core.columns import ID, LABEL, ColumnType, nulls
from nearkin.core.vectors import STORED_DTYPES, default_dtype
from nearkin.errors import FailedPrecondition
from nearkin_server.cli.output import Output
from nearkin_server.cli.tables import writers
from nearkin_server.cli.tables.formats.arrays import as_arrow


def export_rows(
    out: Output,
    collection: nearkin.Collection,
    info: nearkin.CollectionInfo,
    path: Path,
    where: nearkin.Filter | None,
) -> None:
    vector = "vector"
    while vector in info.columns:
        vector += "_"
    types: dict[str, ColumnType] = {ID: "int", **info.columns}
    fields = [(name, writers.arrow_type(type)) for name, type in types.items()]
    # The vectors of a table are only made from its cells, which are among the fields.
    has_vectors = not (info.scale and info.scale.fields)
    if has_vectors:
        item = pa.from_numpy_dtype(STORED_DTYPES[info.dtype])
        fields.insert(1, (vector, pa.list_(item, info.dim)))
    hints = {"metric": info.metric, "dtype": info.dtype, "feature_names": info.feature_names}
    schema = pa.schema(fields, {"nearkin": json.dumps(hints | {"id": ID, "columns": types})})
    written = 0

    def pages() -> Iterator[Any]:
        nonlocal written
        for rows in out.track("Exporting", collection.scan(where), len, collection.count(where)):
            columns = rows._batch.columns
            changed = types.keys() - {*columns, LABEL}
            changed |= {
                n for n, c in columns.items() if c.type != types.get(n) and c.has_value.any()
            }
            for name in changed:
                raise FailedPrecondition(f"{name!r} changed during the export; run it again")
            arrays = [
                writers.arrow_cells(columns.get(name) or nulls(len(rows)), type, name)
                for name, type in types.items()
            ]
            is_bits = info.metric == "hamming"
            values = np.unpackbits(rows.vectors, 1, info.dim) if is_bits else rows.vectors
            if has_vectors:
                arrays.insert(1, as_arrow(values))
            yield pa.record_batch(arrays, schema=schema)
            written += len(rows)

    writers.write(path, schema, pages())
    suffix = path.suffix.lower()
    options = _import_options(info, suffix)
    lines = [f"Wrote {written:,} rows to {path}."]
    if suffix in writers.BARE:
        lines[0] += " It holds only their vectors."
    if options:
        lines.append(f"To read it back the same, import it with {shlex.join(options)}")
    out.result({"file": str(path), "rows": written, "import_options": options}, *lines)


def _import_options(info: nearkin.CollectionInfo, suffix: str) -> list[str]:
    """What a file of this format does not record."""
    options = []
    if info.scale:
        options.append("--learn" if info.scale.map else "--scale")
        for name in info.scale.fields:
            options += ["--features", name]
    if suffix in writers.TYPED:
        return options
    if suffix not in writers.BARE:
        options += ["--id", ID]
        for name, type in info.columns.items():
            if type != "null" and (name, type) != (ID, "int"):
                options += ["--type", f"{name}={type}"]
    if info.metric != "l2":
        options += ["--metric", info.metric]
    if info.dtype != default_dtype(info.metric):
        options += ["--dtype", info.dtype]
    return options
