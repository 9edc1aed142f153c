"""What the log holds, and its encoding."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from nearkin._schema import Batch, Schema, Settings
from nearkin._vectors import Matrix
from nearkin_server.storage import arrow

Action = Literal["put", "update", "delete"]

_VECTORS = ""  # no field can have this name


@dataclass(frozen=True)
class Head:
    """A collection after some number of writes, apart from its rows."""

    schema: Schema
    #: The number of the last write.
    position: int = 0
    #: Where `add` starts to look for unused ids.
    next_id: int = 0
    #: The number of rows that writes have named, ever.
    changes: int = 0

    def to_json(self) -> dict[str, Any]:
        schema = vars(self.schema) | {"settings": asdict(self.schema.settings)}
        return vars(self) | {"schema": schema}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Head":
        schema = saved["schema"]
        settings = Settings(**schema["settings"])
        names = tuple(schema["feature_names"])
        schema = Schema(settings, schema["types"], names)
        return cls(schema, saved["position"], saved["next_id"], saved["changes"])


class Entry(NamedTuple):
    """One checked write. Its ids are distinct, and its columns have their stored types."""

    action: Action
    batch: Batch
    #: After this write.
    head: Head

    def encode(self) -> Any:
        arrays = {name: arrow.to_arrow(column) for name, column in self.batch.columns.items()}
        if self.batch.matrix:
            vectors = self.batch.matrix.values
            arrays[_VECTORS] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return arrow.serialise(arrays, json.dumps([self.action, self.head.to_json()]))

    @classmethod
    def decode(cls, data: Any) -> "Entry":
        arrays, note = arrow.deserialise(data)
        action, head = json.loads(note)
        matrix = None
        if (vectors := arrays.pop(_VECTORS, None)) is not None:
            matrix = Matrix(np.asarray(vectors.values).reshape(-1, vectors.type.list_size))
        columns = {name: arrow.from_arrow(array) for name, array in arrays.items()}
        return cls(action, Batch(columns, matrix), Head.from_json(head))
