"""Numbers as text: decimal marks, thousands separators, currency signs, and words for a gap."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from nearkin_server.cli.tables.options import Mark

GAPS = frozenset(
    [
        "NA",
        "N/A",
        "n/a",
        "#N/A",
        "<NA>",
        "NaN",
        "nan",
        "NaT",
        "NULL",
        "null",
        "None",
        "?",
        r"\N",
        ".",
        "-",
        "--",
        "\N{EN DASH}",
        "\N{EM DASH}",
    ]
)
OTHER_MARK: dict[Mark, Mark] = {".": ",", ",": "."}
CURRENCY = "[$€£¥₹₩₽₪₺₫฿]"
#: Without thousands separators, by its decimal mark.
PLAIN = {m: rf"[-+]?(?:\d+(?:[{m}]\d*)?|[{m}]\d+)(?:[eE][-+]?\d+)?" for m in OTHER_MARK}
#: A whole number with thousands separators, by the decimal mark that goes with them.
GROUPED = {mark: rf"[-+]?[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+" for mark, other in OTHER_MARK.items()}
#: Either of those, with any fraction.
ANY = {mark: rf"(?:{PLAIN[mark]}|{GROUPED[mark]}(?:[{mark}]\d*)?)" for mark in OTHER_MARK}
#: These can be numbers, but a column of nothing else may as well hold footnotes or phone numbers.
DOUBTFUL = r"\(\d+\)|\d+-|\d+(?: \d{3})+|\+\d{8,}"

_PLAIN_NUMBER = re.compile(PLAIN["."], re.ASCII)
_SPACES = "[ '\u00a0\u202f\u2009\u2019]"
_FULL_WIDTH = str.maketrans({chr(ord(c) + 0xFEE0): c for c in "0123456789.,-+"})
# Each takes one piece of dress off a number.
_UNDRESSING = [
    ("^\u2212", "-"),
    (r"^\(([^-+]*)\)$", r"-\1"),
    (rf"^([-+]?){CURRENCY}{_SPACES}?|{_SPACES}?{CURRENCY}$", r"\1"),
    (r"^([^-+]*\d)-$", r"-\1"),
]
_SPACED = rf"[-+]?[1-9]\d{{0,2}}(?:{_SPACES}\d{{3}})+(?:[.,]\d*)?"


def matches(texts: Any, pattern: str) -> Any:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$")


def has_padding(texts: Any) -> bool:
    """Whether some number has a leading zero, as 007 and 008.45 do."""
    # A pattern would be slow on the many cells of a column of features.
    suspects = pc.and_not(pc.starts_with(texts, "0"), pc.starts_with(texts, "0."))
    return bool(suspects.true_count and matches(texts.filter(suspects), r"0\d.*").true_count)


def without_gaps(texts: Any) -> Any:
    """In a column of anything but text, words such as NA stand for no value."""
    return pc.if_else(pc.is_in(texts, pa.array(GAPS)), None, texts)


def are_plain(texts: Iterable[str | None]) -> bool:
    return all(text is None or _PLAIN_NUMBER.fullmatch(text) for text in texts)


def plain_floats(texts: Any) -> Any:
    """The numbers, if every cell is one as a program writes it, or else None. This is quick."""
    # A cast that fails takes long over each bad cell, so a few cells are tried first.
    if are_plain(texts[:4].to_pylist()):
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.float64())
    return None


def undressed(texts: Any) -> Any:
    """Without a currency sign or spaces between thousands, and with an ordinary minus in front."""
    if pc.match_substring_regex(texts, "[\uff10-\uff19]").true_count:
        cells = texts.to_pylist()
        texts = pa.array([cell and cell.translate(_FULL_WIDTH) for cell in cells], texts.type)
    if not pc.match_substring_regex(texts, r"[^-+.,\d]|-$").true_count:
        return texts
    for pattern, replacement in _UNDRESSING:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    is_spaced = matches(texts, _SPACED)
    if is_spaced.true_count:
        texts = pc.if_else(is_spaced, pc.replace_substring_regex(texts, _SPACES, ""), texts)
    return texts


def respelled(texts: Any, mark: Mark | None) -> Any:
    """Each number as a program writes it, and null for any other cell.

    If the decimal mark is not known, only a plain number with a point counts.
    """
    texts = undressed(texts) if mark else texts
    texts = pc.if_else(matches(texts, ANY[mark] if mark else PLAIN["."]), texts, None)
    if mark:
        texts = pc.replace_substring(texts, OTHER_MARK[mark], "")
    return pc.utf8_ltrim(pc.replace_substring(texts, ",", ".") if mark == "," else texts, "+")


def to_floats(texts: Any, mark: Mark | None) -> Any:
    """Null for a cell that is not a number."""
    floats = None if mark == "," else plain_floats(texts)
    return respelled(texts, mark).cast(pa.float64()) if floats is None else floats


def to_integers(texts: Any, mark: Mark | None) -> Any:
    """Null for a cell that is not a whole number of 64 bits. 12.0 is one."""
    if not pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-")).false_count:
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.int64())
    digits = pc.replace_substring_regex(respelled(texts, mark), r"\.0*$", "")
    wide = pc.if_else(matches(digits, r"-?\d{1,38}"), digits, None).cast(pa.decimal128(38))
    fits = pc.and_(pc.greater_equal(wide, -(2**63)), pc.less_equal(wide, 2**63 - 1))
    return pc.if_else(fits, wide, None).cast(pa.int64())
