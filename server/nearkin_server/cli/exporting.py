"""Exporting a collection's rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

import nearkin
from nearkin.core.columns import ID, LABEL
from nearkin.errors import FailedPrecondition
from nearkin_server.cli.output import Output
from nearkin_server.cli.tables import writers
from nearkin_server.cli.tables.readers import as_arrow
from nearkin_server.storage.arrow import ARROW_TYPES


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
    types = {name: ARROW_TYPES[type] for name, type in info.columns.items()}
    types = {
        ID: types.get(ID, pa.int64()),
        vector: pa.list_(pa.type_for_alias(info.dtype), info.dim),
    } | types
    hints = {"metric": info.metric, "dtype": info.dtype, "feature_names": info.feature_names}
    schema, written = pa.schema(types, {"nearkin": json.dumps(hints)}), 0

    def pages() -> Iterator[Any]:
        nonlocal written
        for rows in out.track("Exporting", collection.scan(where), len, collection.count(where)):
            cells = {ID: rows.ids, LABEL: rows.labels, **rows.metadata}
            for name, values in cells.items():
                is_new = types.get(name, pa.null()) == pa.null()
                if is_new and pa.array(values).null_count < len(rows):
                    raise FailedPrecondition(f"{name!r} was added during the export; run it again")
            cells[vector] = as_arrow(rows.vectors)
            yield pa.record_batch([cells[name] for name in types], schema=schema)
            written += len(rows)

    writers.write(path, schema, pages())
    note = " It holds only their vectors." if path.suffix.lower() in writers.BARE else ""
    note += " The scale is not in it; import it with --scale." if info.scale else ""
    out.result({"file": str(path), "rows": written}, f"Wrote {written:,} rows to {path}.{note}")
