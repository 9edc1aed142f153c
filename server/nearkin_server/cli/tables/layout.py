"""Which column of a file plays which part. It goes by the survey, and reads no cell."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nearkin.core import limits
from nearkin.core.columns import ID, LABEL, ColumnType
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.options import LabelCase
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.cli.tables.table import listed

_ID_NAMES = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|index|idx|key|row([ _]?(id|no|num|number|names?))?|no\.?|nr|#"
    r"|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[dD]"
)
_VECTOR_NAMES = re.compile(r"(?i)(.*[ _.-])?(embeddings?|emb|vectors?|vec|features)([ _.-].*)?")
_DATE_NAMES = re.compile(r"(.* )?date( .*)?|.+ (on|at)")
_MADE_UP_NAMES = re.compile(r"column \d+|Unnamed: 0")
# A shorter list may as well be a position, a size or a few tags.
_LONG_LIST = 8
# A column with a bad cell is a feature too: it must not just vanish.
_NUMERIC = ("int", "float", "code", "muddled")


@dataclass(frozen=True)
class ColumnOptions:
    """The columns that the user named."""

    id: str | None = None
    label: str | None = None
    features: Sequence[str] = ()
    metadata: Sequence[str] = ()
    ignore: Sequence[str] = ()
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    #: Whether a space is to be learned, in which text, booleans and dates are features too.
    learns: bool = False
    label_case: LabelCase | None = None

    def names(self) -> set[str]:
        lists = [*self.features, *self.metadata, *self.ignore]
        return {*lists, *",".join(lists).split(","), *self.types}


@dataclass(frozen=True)
class Layout:
    """The part that each column of a file plays, as settled from the options and the survey."""

    features: list[str]
    #: The file's column for the id, the label and each field.
    cells: dict[str, str]
    ignored: list[str] = field(default_factory=list)
    #: The types that the user gave to some of the file's columns.
    types: dict[str, ColumnType] = field(default_factory=dict)
    #: Whether the one feature column is a single vector, with a number in each row.
    is_upright: bool = False
    #: Whether a feature may have gaps; and the type of each, if they include text or dates.
    takes_gaps: bool = False
    cell_types: dict[str, ColumnType] = field(default_factory=dict)
    label_case: LabelCase | None = None


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


class _Names:
    """Finds columns in spite of case and padding."""

    def __init__(self, survey: Survey) -> None:
        self._file, self._names = survey.table.path.name, survey.kinds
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


def for_import(
    survey: Survey, options: ColumnOptions, features: Sequence[str], fields: Sequence[str]
) -> Layout:
    """`features` and `fields` are the names that the collection has so far."""
    names, kinds, hints = _Names(survey), survey.kinds, survey.table.hints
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
    for part, usual in ((ID, hints.get("id")), (LABEL, LABEL)):
        for name in names.like(usual)[:1] if usual and part not in cells else ():
            if name in rest:
                cells[part] = rest.pop(rest.index(name))
    types = {names.one(name): type for name, type in options.types.items()}
    kept += [name for name in rest if name in types or name in hints.get("columns", ())]
    # Separators at the ends of lines make columns without a name or a value.
    rest = [
        n for n in _without(rest, kept) if kinds[n] != "null" or not _MADE_UP_NAMES.fullmatch(n)
    ]

    if options.learns and not chosen:
        for name in names.like(ID)[:1] if ID not in cells else ():
            if name in rest:
                cells[ID] = rest.pop(rest.index(name))
        chosen = _learned_features(survey, rest)
    if not chosen:
        chosen = _features(survey, rest, features, fields)
        for name in _without(chosen if ID in cells else rest, features):
            if _looks_like_id(name, survey):
                option = quoted(name)
                raise InvalidArgument(
                    f"column {option} looks like an id or a row counter; pass --id {option} to "
                    f"use it as the id, --ignore {option}, --metadata {option}, or name the "
                    "features with --features"
                )
        for name in _without(chosen, features):
            if survey.columns[name].could_be_serial_dates and _DATE_NAMES.fullmatch(plain(name)):
                raise InvalidArgument(
                    f"column {quoted(name)} looks like dates that a spreadsheet saved as numbers; "
                    "format them as dates, or pass it to --metadata, --ignore or --features"
                )
    known = {plain(field): field for field in fields}
    for name in kept + _without(rest, chosen):
        if name in (ID, LABEL) or kinds[name] == "unsupported":
            raise InvalidArgument(
                f"column {quoted(name)} cannot be metadata; give it a part, or --ignore it"
            )
        field = name if name in fields else known.get(plain(name), name)
        if name not in kept and field not in fields and _is_embedding(survey, name):
            raise InvalidArgument(
                f"column {quoted(name)} holds vectors too; pass it to --ignore or --metadata"
            )
        cells[name if field in cells else field] = name
    return Layout(chosen, cells, ignored, types, label_case=options.label_case)


def for_queries(
    survey: Survey, options: ColumnOptions, features: Sequence[str], fields: Sequence[str], dim: int
) -> Layout:
    names = _Names(survey)
    cells = {ID: names.one(options.id)} if options.id else {}
    if options.features:
        for name in options.features:
            if name in features and not names.like(name):
                raise InvalidArgument(
                    f"{survey.table.path.name} has no column {quoted(name)}, which the collection "
                    "has as a feature; add it, with empty cells where it is unknown, or import "
                    f"again with --ignore {quoted(name)}"
                )
        return Layout(names.many(options.features), cells)
    rest = [name for name in survey.kinds if name not in cells.values() and plain(name) != LABEL]
    rest = _without(rest, list(survey.table.hints.get("columns", ())))
    if len(survey.kinds) == len(rest) == 1 and survey.rows == dim > 1:
        [name] = rest
        if survey.kinds[name] in _NUMERIC and not (survey.table.is_named and name in features):
            return Layout(rest, cells, is_upright=True)
    chosen = _features(survey, rest, features, fields)
    if len(chosen) > dim and not (features and survey.table.is_named):
        chosen = [name for name in chosen if not _looks_like_id(name, survey)]
    return Layout(chosen, cells)


def feature_names(survey: Survey, layout: Layout, known: Sequence[str]) -> tuple[str, ...]:
    """The names to store the features under, in the layout's order, or none."""
    if any(survey.columns[name].lists for name in layout.features):
        return tuple(survey.table.hints.get("feature_names", ()))
    if not survey.table.is_named:
        # Where other numbers lie among the features, only their places tell a later file's apart.
        others = _without(list(survey.kinds), layout.features)
        is_needed = not known and any(survey.kinds[name] in _NUMERIC for name in others)
        return tuple(layout.features) if is_needed else ()
    if known and _are_places(known) and set(known) != set(layout.features):
        return ()
    spelling = {plain(name): name for name in known}
    return tuple(own if own in known else spelling.get(plain(own), own) for own in layout.features)


def _features(
    survey: Survey, free: list[str], known: Sequence[str], fields: Sequence[str]
) -> list[str]:
    numeric = [name for name in free if survey.kinds[name] in _NUMERIC]
    if vector := _vector_column(survey, free, fields, bool(numeric)):
        return [vector]
    if known and _are_places(known):
        if len(numeric) != len(known) and set(known) <= set(free):
            return list(known)
    elif known and survey.table.is_named:
        return list(map(_Names(survey).one, known))
    for name in _without(free, fields):
        kind = survey.kinds[name]
        is_unread = kind in ("json", "list") or (kind == "string" and "embedding" in name.lower())
        if is_unread and _VECTOR_NAMES.fullmatch(name) and not name.lower().endswith("features"):
            raise InvalidArgument(
                f"column {quoted(name)} is named like a vector, but does not hold lists of "
                "numbers; correct it, or pass it to --metadata or --ignore"
            )
    if not numeric:
        table = survey.table
        is_unsplit = table.is_text and len(survey.kinds) == 1
        advice = "; if its cells are not told apart, pass --separator" if is_unsplit else ""
        raise InvalidArgument(
            f"{table.path.name} has no column of numbers or vectors among "
            f"{listed(free or list(survey.kinds))}{advice}"
        )
    return numeric


def _learned_features(survey: Survey, free: list[str]) -> list[str]:
    """The vectors, or else every column that can be encoded and does not just name the rows."""
    free = [name for name in free if not _looks_like_id(name, survey)]
    numeric = [name for name in free if survey.kinds[name] in _NUMERIC]
    if vector := _vector_column(survey, free, (), bool(numeric)):
        return [vector]
    # With text among them, each feature is a field too, and there is a limit on those.
    has_room = len(survey.kinds) <= limits.FIELDS
    kinds = (*_NUMERIC, "bool", "string", "timestamp") if has_room else (*_NUMERIC, "bool")
    return [name for name in free if survey.kinds[name] in kinds]


def _vector_column(
    survey: Survey, free: list[str], fields: Sequence[str], has_numbers: bool
) -> str | None:
    """The column of lists that holds the features. Any other holds tags, a position or the like."""
    lists = {name: own for name in free if (own := survey.columns[name].lists)}
    # Lists of numbers in quotes are mostly tags.
    lists = {
        n: own
        for n, own in lists.items()
        if survey.kinds[n] == "vector" or _VECTOR_NAMES.fullmatch(n)
    }
    stored = set(map(plain, fields))
    if has_numbers or any(plain(name) not in stored for name in lists):
        lists = {name: own for name, own in lists.items() if plain(name) not in stored}

    def rank(name: str) -> tuple[bool, bool, bool]:
        has_fractions = not survey.columns[name].is_whole
        return bool(_VECTOR_NAMES.fullmatch(name)), has_fractions, lists[name].is_plain

    def is_likely(name: str) -> bool:
        is_named, has_fractions, _ = rank(name)
        could_be_phone = survey.columns[name].is_declared_text and lists[name].size < _LONG_LIST
        return is_named or has_fractions or (lists[name].is_regular and not could_be_phone)

    likely = list(filter(is_likely, lists))
    if not (likely := likely or ([] if has_numbers else list(lists))):
        return None
    best = max(map(rank, likely))
    if len(likely := [name for name in likely if rank(name) == best]) > 1:
        raise InvalidArgument(
            f"{listed(likely)} all hold vectors; name one with --features, and pass the others to "
            "--ignore or --metadata"
        )
    [name], (is_named, _, is_plain) = likely, best
    if has_numbers and not (is_named or is_plain or lists[name].size >= _LONG_LIST):
        raise InvalidArgument(
            f"column {quoted(name)} could hold the vectors, or text beside the columns of numbers; "
            f"pass --features {quoted(name)}, or --metadata {quoted(name)}"
        )
    return name


def _is_embedding(survey: Survey, name: str) -> bool:
    contents = survey.columns[name]
    if not contents.lists or contents.is_whole or contents.is_declared_text:
        return False
    return contents.lists.is_plain and contents.lists.size >= _LONG_LIST


def _are_places(names: Sequence[str]) -> bool:
    return all(map(_MADE_UP_NAMES.fullmatch, names))


def _looks_like_id(name: str, survey: Survey) -> bool:
    contents = survey.columns[name]
    return contents.is_counter or (contents.kind != "null" and bool(_ID_NAMES.fullmatch(name)))


def _without(names: Sequence[str], others: Sequence[str]) -> list[str]:
    taken = set(others)
    return [name for name in names if name not in taken]
