"""A scale, with its encodings and its learned map."""

import numpy as np

from nearkin.core.vectors import FLOAT64
from nearkin.core.wire.enums import COLUMN_TYPE, METRIC
from nearkin.encoding import Encoding
from nearkin.errors import InvalidArgument
from nearkin.scale import LearnedMap, Scale
from nearkin.v1 import collections_pb2 as pb


def write_scale(message: pb.Scale, scale: Scale | None) -> None:
    if scale is None:
        return
    message.mean.extend(scale.mean.tolist())
    message.deviation.extend(scale.deviation.tolist())
    message.feature_names.extend(scale.feature_names)
    for type, marks_gaps, categories, periods in scale.encodings:
        message.encodings.add(
            type=COLUMN_TYPE.number(type),
            marks_gaps=marks_gaps,
            categories=categories,
            periods=periods,
        )
    if map := scale.map:
        message.map.centre, message.map.matrix = map.centre.tobytes(), map.matrix.tobytes()
        message.map.dim = map.matrix.shape[1] if map.matrix.ndim == 2 else 0
        message.map.metric, message.map.held_out = METRIC.number(map.metric), map.held_out


def read_scale(message: pb.Scale) -> Scale:
    encodings = [
        Encoding(
            type=COLUMN_TYPE.name(own.type) or "float",
            marks_gaps=own.marks_gaps,
            categories=tuple(own.categories),
            periods=tuple(own.periods),
        )
        for own in message.encodings
    ]
    map = _read_map(message.map) if message.HasField("map") else None
    return Scale(message.mean[:], message.deviation[:], message.feature_names, encodings, map)


def _read_map(message: pb.LearnedMap) -> LearnedMap:
    try:
        centre = np.frombuffer(message.centre, FLOAT64)
        shape = (len(centre), message.dim) if message.dim else len(centre)
        matrix = np.frombuffer(message.matrix, FLOAT64).reshape(shape)
    except ValueError:
        raise InvalidArgument("the centre and the matrix of a learned map do not fit") from None
    return LearnedMap(centre, matrix, METRIC.name(message.metric) or "l2", message.held_out)
