"""A collection's settings and schema."""

from collections.abc import Mapping
from typing import Any

from nearkin.core.columns import ColumnType
from nearkin.core.schema import (
    Schema,
    Settings,
)
from nearkin.core.wire.columns import TYPE_NUMBERS
from nearkin.core.wire.enums import COLUMN_TYPE, DTYPE, INDEX, METRIC
from nearkin.core.wire.fields import optional
from nearkin.core.wire.scale import read_scale, write_scale
from nearkin.v1 import collections_pb2


def write_settings(message: collections_pb2.Settings, settings: Settings) -> None:
    message.dim = settings.dim
    message.metric = METRIC.number(settings.metric)
    message.index = INDEX.number(settings.index)
    message.recall = settings.recall
    message.dtype = DTYPE.number(settings.dtype)
    message.shards, message.replicas = settings.shards, settings.replicas
    write_scale(message.scale, settings.scale)


def read_settings(message: collections_pb2.Settings) -> dict[str, Any]:
    """The settings that are stated, by name."""
    scale = optional(message, "scale")
    settings = {
        "dim": message.dim or (len(scale.mean) if scale else 0),
        "metric": METRIC.name(message.metric),
        "index": INDEX.name(message.index),
        "recall": optional(message, "recall"),
        "dtype": DTYPE.name(message.dtype),
        "shards": optional(message, "shards"),
        "replicas": optional(message, "replicas"),
        "scale": scale and read_scale(scale),
    }
    return {name: value for name, value in settings.items() if value is not None}


def write_schema(message: Any, schema: Schema) -> None:
    """Fill a `CollectionInfo` or a `CollectionState`."""
    write_settings(message.settings, schema.settings)
    message.columns.update({name: TYPE_NUMBERS[type] for name, type in schema.types.items()})
    message.feature_names.extend(schema.feature_names)
    message.fields_declared = schema.is_declared
    message.tentative_fields.extend(sorted(schema.tentative))


def read_schema(message: Any) -> Schema:
    return Schema(
        Settings(**read_settings(message.settings)),
        read_types(message.columns),
        tuple(message.feature_names),
        message.fields_declared,
        frozenset(message.tentative_fields),
    )


def read_types(types: Mapping[str, int]) -> dict[str, ColumnType]:
    return {name: COLUMN_TYPE.name(types[name]) or "null" for name in sorted(types)}
