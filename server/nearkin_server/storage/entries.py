"""What the log holds, and its encoding."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from nearkin.core.schema import Batch, Points, Schema, Settings
from nearkin.core.vectors import Matrix
from nearkin.scale import Scale
from nearkin_server.lazy import cached_property
from nearkin_server.storage import arrow, scales

Action = Literal["put", "update", "delete", "alter"]
#: Reads the scale that is stored apart from the states.
ReadScale = Callable[[], Scale]

_VECTORS = ""  # No field can have this name.
# Up to this many rows, making an Arrow stream takes longer than all the rest of their encoding.
_FEW_ROWS = 64


class DefaultVote(NamedTuple):
    """How predictions of one target vote, unless a call says otherwise."""

    k: int
    vote: Any
    temperature: float | None
    balanced: bool = False


@dataclass(frozen=True)
class CollectionState:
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
    #: How often `index` or `recall` has been altered. An index of an earlier version is rebuilt.
    index_version: int = 0

    def after(self, rows: int, next_id: int) -> "CollectionState":
        """The state after one more write, which names so many rows."""
        position, changes = self.position + 1, self.changes + rows
        return replace(self, position=position, next_id=next_id, changes=changes)

    @cached_property
    def encoded(self) -> bytes:
        """As one line of JSON, which a commit stores twice."""
        return json.dumps(self.to_json()).encode()

    def to_json(self) -> dict[str, Any]:
        """The stored names are spelled out, so that they do not depend on those of any class."""
        schema, scale = self.schema, self.schema.settings.scale
        return {
            "schema": {
                "settings": _settings_to_json(schema.settings),
                "types": dict(schema.types),
                "feature_names": []
                if scale and scale.feature_names
                else list(schema.feature_names),
                "declared": schema.is_declared,
                "tentative": sorted(schema.tentative),
            },
            "position": self.position,
            "next_id": self.next_id,
            "changes": self.changes,
            "votes": {
                key: [own.k, own.vote, own.temperature, own.balanced]
                for key, own in self.votes.items()
            },
            "index_version": self.index_version,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], read_scale: ReadScale) -> "CollectionState":
        """A name that may be missing is one that format 1 did not have."""
        schema = saved["schema"]
        settings = _settings_from_json(schema["settings"], read_scale)
        fixed_names = settings.scale.feature_names if settings.scale else ()
        return cls(
            schema=Schema(
                settings=settings,
                types=schema["types"],
                feature_names=fixed_names or tuple(schema["feature_names"]),
                is_declared=schema.get("declared", False),
                tentative=frozenset(schema.get("tentative", ())),
            ),
            position=saved["position"],
            next_id=saved["next_id"],
            changes=saved["changes"],
            # Format 1 has no `balanced`.
            votes={key: DefaultVote(*own) for key, own in saved["votes"].items()},
            index_version=saved.get("index_version", 0),
        )


def _settings_to_json(settings: Settings) -> dict[str, Any]:
    return {
        "dim": settings.dim,
        "metric": settings.metric,
        "index": settings.index,
        "recall": settings.recall,
        "dtype": settings.dtype,
        "scale": "apart" if settings.scale else None,
        "shards": settings.shards,
        "replicas": settings.replicas,
    }


def _settings_from_json(saved: dict[str, Any], read_scale: ReadScale) -> Settings:
    # Format 1 has the scale itself in every state.
    stored = saved["scale"]
    scale = read_scale() if stored == "apart" else stored and scales.from_json(stored)
    return Settings(
        dim=saved["dim"],
        metric=saved["metric"],
        index=saved["index"],
        recall=saved["recall"],
        dtype=saved["dtype"],
        scale=scale,
        shards=saved["shards"],
        replicas=saved["replicas"],
    )


class Entry(NamedTuple):
    """One checked write, or several alike that were committed together.

    Its ids are distinct, and its columns have their stored types.
    """

    action: Action
    batch: Batch
    #: After this write.
    state: CollectionState
    #: The vectors as the check has measured them, which spares doing so again. It is not stored.
    points: Points | None = None
    #: For "alter", which has no rows: the new name of a field, or None if it is dropped.
    moves: Mapping[str, str | None] | None = None

    def encode(self) -> Any:
        """An Arrow stream; or, for a few rows, two lines of JSON and then the raw vectors."""
        batch = self.batch
        if batch.size <= _FEW_ROWS:
            cells = {name: (own.type, own.raw_cells()) for name, own in batch.columns.items()}
            vectors = batch.matrix.values.tobytes() if batch.matrix else b""
            change = json.dumps([self.action, cells, self.moves]).encode()
            return b"\n".join([self.state.encoded, change, vectors])
        arrays = {name: arrow.to_arrow(column) for name, column in batch.columns.items()}
        if batch.matrix:
            values = batch.matrix.values
            arrays[_VECTORS] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        return arrow.serialise(arrays, json.dumps([self.action, self.state.to_json()]))

    @classmethod
    def decode(cls, data: bytes, read_scale: ReadScale) -> "Entry":
        matrix = moves = None
        if data.startswith(b"{"):  # No Arrow stream does.
            saved, rows, raw = data.split(b"\n", 2)
            state = CollectionState.from_json(json.loads(saved), read_scale)
            action, cells, moves = json.loads(rows)
            arrays = {
                name: pa.array(own, arrow.ARROW_TYPES[type]) for name, (type, own) in cells.items()
            }
            if raw:
                matrix = Matrix(state.schema.settings.row_format.view(raw))
        else:
            arrays, note = arrow.deserialise(data)
            action, fields = json.loads(note)
            state = CollectionState.from_json(fields, read_scale)
            if (vectors := arrays.pop(_VECTORS, None)) is not None:
                matrix = Matrix(np.asarray(vectors.values).reshape(-1, vectors.type.list_size))
        columns = {name: arrow.from_arrow(array) for name, array in arrays.items()}
        return cls(action, Batch(columns, matrix), state, moves=moves)
