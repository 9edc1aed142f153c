"""A collection's scale, as it is stored. It can be megabytes, so it is stored once."""

from base64 import b64decode, b64encode
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.encoding import Encoding
from nearkin.scale import LearnedMap, Scale


def to_json(scale: Scale) -> list[Any]:
    encodings = [
        {
            "type": own.type,
            "marks_gaps": own.marks_gaps,
            "categories": list(own.categories),
            "periods": list(own.periods),
        }
        for own in scale.encodings
    ]
    map = scale.map and {
        "centre": _text(scale.map.centre),
        "matrix": _text(scale.map.matrix),
        "shape": list(scale.map.matrix.shape),
        "metric": scale.map.metric,
        "held_out": scale.map.held_out,
    }
    return [
        _text(np.stack([scale.mean, scale.deviation])),
        list(scale.feature_names),
        encodings,
        map,
    ]


def from_json(saved: list[Any]) -> Scale:
    numbers, feature_names, *rest = saved
    columns, map = rest or ([], None)  # Format 1 has neither.
    mean, deviation = _numbers(numbers).reshape(2, -1)
    encodings = [
        Encoding(own["type"], own["marks_gaps"], tuple(own["categories"]), tuple(own["periods"]))
        for own in columns
    ]
    learned = map and LearnedMap(
        centre=_numbers(map["centre"]),
        matrix=_numbers(map["matrix"]).reshape(map["shape"]),
        metric=map["metric"],
        held_out=map["held_out"],
    )
    return Scale(mean, deviation, feature_names, encodings, learned)


def _text(numbers: NDArray[Any]) -> str:
    return b64encode(numbers.tobytes()).decode()


def _numbers(text: str) -> NDArray[Any]:
    return np.frombuffer(b64decode(text), "<f8")
