"""What the log holds, and its encoding."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from nearkin._schema import Batch, Schema, Settings
from nearkin._vectors import Matrix
from nearkin.scale import Scale
from nearkin_server.storage import arrow

Action = Literal["put", "update", "delete"]

_VECTORS = ""  # no field can have this name


class DefaultVote(NamedTuple):
    k: int
    vote: Any
    temperature: float | None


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
    #: By task and target, as in "classify label".
    votes: Mapping[str, DefaultVote] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        settings = self.schema.settings
        stated = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
        if scale := settings.scale:
            # Every write carries this, and JSON is slow at floats.
            numbers = b64encode(np.stack([scale.mean, scale.deviation]).tobytes()).decode()
            stated["scale"] = [numbers, scale.feature_names]
        return vars(self) | {"schema": vars(self.schema) | {"settings": stated}}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Head":
        schema = saved["schema"]
        stated = dict(schema["settings"])
        if scale := stated["scale"]:
            mean, deviation = np.frombuffer(b64decode(scale[0]), "<f8").reshape(2, -1)
            stated["scale"] = Scale(mean, deviation, scale[1])
        schema = Schema(Settings(**stated), schema["types"], tuple(schema["feature_names"]))
        votes = {key: DefaultVote(*vote) for key, vote in saved["votes"].items()}
        return cls(schema, saved["position"], saved["next_id"], saved["changes"], votes)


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
