"""Which column of a file plays which part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nearkin.core.columns import ID, LABEL
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.cli.tables.table import Table

_ID_NAMES = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|index|idx|key|row([ _]?(id|no|num|number|names?))?|no\.?|nr|#"
    r"|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class ColumnOptions:
    """The columns that the user named."""

    id: str | None = None
    label: str | None = None
    features: Sequence[str] = ()
    metadata: Sequence[str] = ()
    ignore: Sequence[str] = ()


@dataclass(frozen=True)
class Layout:
    """The part that each column of a file plays, as settled from the options and the survey."""

    features: list[str]
    #: The file's column for the id, the label and each field.
    cells: dict[str, str]
    ignored: list[str]


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


class _Names:
    """Finds columns in spite of case and padding."""

    def __init__(self, table: Table, survey: Survey) -> None:
        self._file, self._names = table.path.name, survey.kinds
        self._by_plain: dict[str, list[str]] = {}
        for name in self._names:
            self._by_plain.setdefault(plain(name), []).append(name)

    def like(self, name: str) -> list[str]:
        return [name] if name in self._names else self._by_plain.get(plain(name), [])

    def one(self, name: str) -> str:
        if len(found := self.like(name)) == 1:
            return found[0]
        if found:
            raise InvalidArgument(f"in {self._file}, {quoted(name)} could be {listed(found)}")
        raise InvalidArgument(
            f"{self._file} has no column {quoted(name)}; it has {listed(list(self._names))}"
        )

    def many(self, names: Sequence[str]) -> list[str]:
        """Each may be several, with commas between them."""
        parts = [
            part for name in names for part in ([name] if self.like(name) else name.split(","))
        ]
        return list(map(self.one, parts))


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(quoted, names[:20])) + more


def for_import(
    table: Table,
    survey: Survey,
    options: ColumnOptions,
    features: Sequence[str],
    fields: Sequence[str],
) -> Layout:
    """`features` and `fields` are the names that the collection has so far."""
    names, kinds = _Names(table, survey), survey.kinds
    cells = {
        part: names.one(name) for part, name in ((ID, options.id), (LABEL, options.label)) if name
    }
    ignored, kept = names.many(options.ignore), names.many(options.metadata)
    chosen = names.many(options.features)
    named = [*cells.values(), *ignored, *kept, *chosen]
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise InvalidArgument(f"column {quoted(twice)} is given two parts")
    rest = _without(list(kinds), named)
    for name in names.like(LABEL)[:1] if LABEL not in cells else ():
        if name in rest:
            cells[LABEL] = rest.pop(rest.index(name))
    # Separators at the ends of lines make columns without a name or a value.
    rest = [n for n in rest if kinds[n] != "null" or not re.fullmatch(r"column \d+", n)]

    if not chosen:
        chosen = _features(table, survey, rest, features)
        for name in _without(chosen if ID in cells else rest, features):
            if _looks_like_id(name, survey):
                option = quoted(name)
                raise InvalidArgument(
                    f"column {option} looks like an id or a row counter; pass --id {option} to "
                    f"use it as the id, --ignore {option}, --metadata {option}, or name the "
                    "features with --features"
                )
    known = {plain(field): field for field in fields}
    for name in kept + _without(rest, chosen):
        if name in (ID, LABEL) or kinds[name] in ("vector", "unsupported"):
            raise InvalidArgument(
                f"column {quoted(name)} cannot be metadata; give it a part, or --ignore it"
            )
        field = name if name in fields else known.get(plain(name), name)
        cells[name if field in cells else field] = name
    return Layout(chosen, cells, ignored)


def for_queries(
    table: Table, survey: Survey, id: str | None, features: Sequence[str], dim: int
) -> Layout:
    names = _Names(table, survey)
    cells = {ID: names.one(id)} if id else {}
    rest = [name for name in survey.kinds if name not in cells.values() and plain(name) != LABEL]
    chosen = _features(table, survey, rest, features)
    if not features and len(chosen) > dim:
        chosen = [name for name in chosen if not _looks_like_id(name, survey)]
    return Layout(chosen, cells, [])


def _features(table: Table, survey: Survey, free: list[str], known: Sequence[str]) -> list[str]:
    vectors = [name for name in free if survey.kinds[name] == "vector"]
    if len(vectors) > 1:
        raise InvalidArgument(f"{listed(vectors)} all hold vectors; --ignore all but one")
    if vectors:
        return vectors
    if known and table.is_named:
        return list(map(_Names(table, survey).one, known))
    # A column with a bad cell, or with none filled, is a feature too: it must not just vanish.
    numeric = [n for n in free if survey.kinds[n] in ("int", "float", "code", "muddled", "null")]
    if not numeric:
        raise InvalidArgument(
            f"{table.path.name} has no column of numbers or vectors among {listed(free)}; "
            "cells must be separated by commas, semicolons, tabs or |"
        )
    return numeric


def _looks_like_id(name: str, survey: Survey) -> bool:
    return name in survey.counters or bool(_ID_NAMES.fullmatch(name))


def _without(names: Sequence[str], others: Sequence[str]) -> list[str]:
    taken = set(others)
    return [name for name in names if name not in taken]
