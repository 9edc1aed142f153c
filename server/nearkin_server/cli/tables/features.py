"""Reading a file's features as a table, which may have gaps, text and dates."""

from collections.abc import Sequence
from dataclasses import replace

from nearkin.core.columns import ColumnType
from nearkin.core.limits import quoted
from nearkin.core.vector_input import CELL_TYPES, NUMBER_TYPES
from nearkin.errors import InvalidArgument
from nearkin.scale import Scale
from nearkin_server.cli.tables.layout import Layout
from nearkin_server.cli.tables.survey import QUOTED_NUMBERS, Survey
from nearkin_server.cli.tables.table import listed


def for_new_scale(survey: Survey, layout: Layout, scales: bool, learns: bool) -> Layout:
    """The layout for a new collection. If it `takes_gaps`, that collection needs a scale."""
    if any(survey.columns[name].lists for name in layout.features):
        return replace(layout, takes_gaps=scales)  # An embedding keeps its own geometry.
    types = {name: _cell_type(survey, layout, name, learns) for name in layout.features}
    if all(type in NUMBER_TYPES for type in types.values()):
        return replace(layout, takes_gaps=scales or learns)
    return replace(layout, takes_gaps=True, cell_types=types)


def for_scale(layout: Layout, names: Sequence[str], scale: Scale | None) -> Layout:
    """The layout for a collection that exists. `names` are its own for the layout's features."""
    if not (scale and scale.fields):
        return replace(layout, takes_gaps=bool(scale and scale.encodings))
    if len(names) != len(layout.features) or not scale.fields.keys() >= set(names):
        raise InvalidArgument(f"the collection's features are {listed(scale.feature_names)}")
    types = {own: scale.fields[name] for own, name in zip(layout.features, names, strict=True)}
    return replace(layout, takes_gaps=True, cell_types=types)


def _cell_type(survey: Survey, layout: Layout, name: str, learns: bool) -> ColumnType:
    contents = survey.columns[name]
    stated = layout.types.get(name) or survey.table.hints.get("columns", {}).get(name)
    type: ColumnType = "string"
    if stated:
        type = stated
    elif contents.kind in ("int", "float", "bool", "timestamp", "list", "json"):
        type = contents.kind
    elif contents.kind in ("code", "muddled"):
        # Postcodes and ticket numbers are text. Among fractions, an odd cell is a fault to name.
        type = "string" if learns and not contents.has_fractions else "float"
    elif contents.kind != "string" or contents.remark == QUOTED_NUMBERS:
        type = "float"
    if type not in CELL_TYPES:
        raise InvalidArgument(f"column {quoted(name)} holds {type} values, which are no features")
    return type
