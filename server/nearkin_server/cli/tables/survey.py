"""What each column of a file holds, judged on all of its rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables import totals
from nearkin_server.cli.tables.options import DateOrder, Mark, ReadOptions
from nearkin_server.cli.tables.spellings.numbers import OTHER_MARK
from nearkin_server.cli.tables.table import Page, Table
from nearkin_server.cli.tables.tally import Tally

#: A "muddled" column mostly holds numbers, but not all of them can be read as such. A "code" has
#: digits that no integer keeps: leading zeros, or too many. A "vector" is any list of numbers.
Kind = Literal[
    "null",
    "int",
    "float",
    "bool",
    "string",
    "timestamp",
    "list",
    "vector",
    "json",
    "code",
    "muddled",
    "unsupported",
]

QUOTED_NUMBERS = "its numbers are in quotes"
#: The forms of number that can have only this decimal mark.
_EVIDENCE: dict[Mark, tuple[str, ...]] = {".": ("1.5", "1,234,567"), ",": ("1,5", "1.234.567")}
_DATES = ("date", "01/01/2024", "01/02/2024", "dmy", "mdy")
_KINDS = {
    **dict.fromkeys(_DATES, "timestamp"),
    **dict.fromkeys(["bracketed", "bare"], "vector"),
    "quoted number": "string",
    "decorated": "muddled",
}
_KINDS_BY_MARK = {
    mark: _KINDS
    | dict.fromkeys(_EVIDENCE[other], "muddled")
    | dict.fromkeys([f"1{mark}5", f"1{mark}234"], "float")
    | dict.fromkeys([f"1{other}234", f"1{other}234{other}567"], "int")
    for mark, other in OTHER_MARK.items()
}


class Lists(NamedTuple):
    """The lists of numbers in a column."""

    #: Their usual length, and whether nearly all have it.
    size: int
    is_regular: bool
    #: Whether they are lists beyond doubt: by their type, or by square brackets in a text table.
    is_plain: bool
    #: Whether each cell is one, and none lacks its brackets.
    is_pure: bool


@dataclass(frozen=True)
class Contents:
    """What one column holds."""

    kind: Kind
    #: Whether it numbers the rows.
    is_counter: bool
    could_be_serial_dates: bool
    #: Whether some cell is written with a fraction; and whether all its numbers are whole even so.
    has_fractions: bool
    is_whole: bool
    #: Whether some number has a currency sign, or the like.
    is_dressed: bool
    #: Whether some number has a leading zero, which only text keeps.
    is_padded: bool
    currencies: list[str]
    #: Whether all its cells are text, whatever they stand for.
    is_text: bool
    #: Whether a format that has types gave it as text; or gave it values of several types.
    is_declared_text: bool
    is_mixed: bool
    lists: Lists | None
    date_order: DateOrder | None
    #: Why its numbers or dates have two readings, and the option that settles it.
    doubt: str | None
    #: Why it is text, if a user would expect numbers or dates.
    remark: str | None


class Survey:
    """What one pass over a file has found: its size, its decimal mark and its columns' contents."""

    def __init__(self, table: Table, pages: Iterable[Page], options: ReadOptions) -> None:
        self.table, self.rows, self.notes = table, 0, list(table.notes)
        self._totals_row: int | None = None
        tallies: dict[str, Tally] = {}
        for page, following in pairwise(chain(pages, [None])):
            assert page
            if following is None and totals.ends_with_totals(
                table, page, self.rows, options.totals
            ):
                self._totals_row = int(page.rows[-1])
                self.notes.append(f"Row {self._totals_row} is taken for totals, and left out.")
                page = page.first(len(page.rows) - 1)
            self.rows += len(page.rows)
            for name, array in page.columns.items():
                if name not in tallies:
                    tallies[name] = Tally(table, options.dates)
                tallies[name].see(array, page.rows)
        if not self.rows:
            raise InvalidArgument(f"{table.path.name} has no rows")
        forms = sum((own.forms for own in tallies.values() if _is_numeric(own)), Counter[str]())
        self.decimal: Mark = options.decimal or _decimal_mark(tallies.values())
        self._is_mark_sure = bool(options.decimal or any(forms[f] for f in _EVIDENCE[self.decimal]))
        if self.decimal == ",":
            self.notes.append("Commas mark decimals.")
        orders: list[DateOrder] = ["dmy", "mdy"]
        orders = [own for own in orders if any(tally.forms[own] for tally in tallies.values())]
        self._order = options.dates or (orders[0] if len(orders) == 1 else None)
        self.columns = {name: self._contents(name, tally) for name, tally in tallies.items()}
        self.kinds = {name: contents.kind for name, contents in self.columns.items()}

    def pages(self) -> Iterator[Page]:
        """The pages of the rows that were surveyed."""
        for page in self.table.pages():
            if page.rows[-1] == self._totals_row:
                page = page.first(len(page.rows) - 1)
            if len(page.rows):
                yield page

    def _contents(self, name: str, tally: Tally) -> Contents:
        forms, names = +tally.forms, _KINDS_BY_MARK[self.decimal]
        kinds = Counter[str]()
        for form, count in forms.items():
            kinds[names.get(form, form)] += count
        kind = _kind(kinds.copy(), tally)
        order, doubt = self._dates(name, tally)
        if kind in ("int", "float", "code") and forms["1,234"] and not self._is_mark_sure:
            doubt = (
                f"the commas in column {quoted(name)} could mark decimals or thousands, as in "
                f"{_example(tally, '1,234')}; pass --decimal , or --decimal ."
            )
        is_declared_text = tally.is_declared_text and not (tally.is_typed or tally.is_json)
        return Contents(
            kind,
            is_counter=kind == "int" and tally.counted == self.rows > 3,
            could_be_serial_dates=self.table.is_text
            and tally.could_be_serial_dates
            and forms.keys() <= {"int", "1.5"},
            has_fractions=bool(kinds["float"]),
            is_whole=tally.is_whole,
            is_dressed=tally.is_dressed,
            is_padded=tally.is_padded,
            currencies=list(tally.currencies),
            is_text=self.table.is_text or is_declared_text,
            is_declared_text=is_declared_text,
            is_mixed=tally.is_json
            or (tally.is_typed and (tally.is_declared_text or len(kinds) > 1)),
            lists=self._lists(tally, kinds) if kind in ("vector", "list") and tally.sizes else None,
            date_order=order,
            doubt=doubt,
            remark=_remark(tally, kinds, names) if kind in ("string", "muddled") else None,
        )

    def _dates(self, name: str, tally: Tally) -> tuple[DateOrder | None, str | None]:
        """The order to read a column's dates in, or else the doubt."""
        forms, as_text = tally.forms, f"--type {quoted(f'{name}=string')} to keep them as text"
        if forms["dmy"] and forms["mdy"]:
            return None, (
                f"column {quoted(name)} has the day first in {_example(tally, 'dmy')}, and the "
                f"month first in {_example(tally, 'mdy')}; correct it, or pass {as_text}"
            )
        if forms["dmy"] or forms["mdy"]:
            return "dmy" if forms["dmy"] else "mdy", None
        if forms["01/02/2024"] and not self._order:
            return None, (
                f"the dates in column {quoted(name)} could have the day or the month first, as in "
                f"{_example(tally, '01/02/2024')}; pass --dates dmy, --dates mdy, or {as_text}"
            )
        is_unordered = forms["01/02/2024"] or forms["01/01/2024"]
        return (self._order or "dmy") if is_unordered else tally.stated_order, None

    def _lists(self, tally: Tally, kinds: Counter[str]) -> Lists:
        [(size, count)] = tally.sizes.most_common(1)
        is_regular = (
            count >= 0.8 * tally.sizes.total()
            and kinds["vector"] + kinds["list"] >= 0.8 * self.rows
        )
        _, example = tally.examples.get("bracketed", (0, ""))
        is_plain = bool(tally.forms["vector"]) or (
            example[:1] == "[" and not tally.is_declared_text
        )
        is_pure = kinds.keys() <= {"vector", "empty", "gap"} and not tally.forms["bare"]
        return Lists(size, is_regular, is_plain, is_pure)


def _kind(kinds: Counter[str], tally: Tally) -> Kind:
    gaps, empty = kinds.pop("gap", 0), kinds.pop("empty", 0)
    if not kinds and empty:
        return "json" if tally.is_json else "list"
    if not kinds:
        return "string" if gaps else "null"
    if "unsupported" in kinds:
        return "unsupported"
    # Of two cells, one vector is enough, so that the other is named as a fault.
    if 2 * kinds["vector"] > kinds.total() or (kinds["vector"], kinds.total()) == (1, 2):
        return "vector"
    if kinds.keys() <= {"list", "json", "vector"}:
        return "list" if kinds.keys() == {"list"} else "json"
    kinds["string"] += empty
    kinds = +kinds
    if kinds.keys() <= {"int", "code", "float"}:
        if len(tally.currencies) > 1 or tally.doubtful == kinds.total():
            return "muddled"
        return "float" if "float" in kinds else "code" if "code" in kinds else "int"
    if len(kinds) == 1:
        only: Any = next(iter(kinds))
        kind: Kind = only
        return kind
    numeric = sum(kinds[own] for own in ("int", "code", "float", "muddled", "vector"))
    return "muddled" if 2 * numeric >= kinds.total() else "string"


def _remark(tally: Tally, kinds: Counter[str], names: dict[str, str]) -> str | None:
    if tally.forms["quoted number"] == tally.forms.total():
        return QUOTED_NUMBERS
    if len(tally.currencies) > 1:
        return f"it has several currencies: {' '.join(sorted(tally.currencies))}"
    for expected, what in ((("int", "float", "code"), "number"), (("timestamp",), "date")):
        odd = [form for form in tally.examples if names.get(form, form) not in (*expected, "gap")]
        if odd and 2 * sum(kinds[own] for own in expected) >= kinds.total():
            return f"{_example(tally, min(odd, key=tally.examples.__getitem__))} is no {what}"
    if 2 * tally.forms["decorated"] > kinds.total():
        return f"{_example(tally, 'decorated')} is no plain number"
    return None


def _example(tally: Tally, form: str) -> str:
    row, text = tally.examples[form]
    return f"row {row}'s {quoted(text)}"


def _is_numeric(tally: Tally) -> bool:
    """Only such a column says anything about the decimal mark."""
    others = sum(tally.forms[own] for own in ("string", "bare", "decorated", "date"))
    return 2 * others < tally.forms.total()


def _decimal_mark(tallies: Iterable[Tally]) -> Mark:
    """Each column's numbers vote for the mark that its sure ones have."""
    votes = Counter[Mark]()
    for tally in filter(_is_numeric, tallies):
        points, commas = (sum(tally.forms[form] for form in own) for own in _EVIDENCE.values())
        votes.update({".": points, ",": commas})
        # By itself, 1.234 is taken as a program would write it, but 1,234 says nothing.
        unsure = tally.forms["1.234"] + (tally.forms["1,234"] if points or commas else 0)
        votes["," if commas > points else "."] += unsure
    return "," if votes[","] > votes["."] else "."
