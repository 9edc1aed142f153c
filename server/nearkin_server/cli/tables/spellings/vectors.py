"""Lists of numbers as text: JSON, PostgreSQL's braces, Python's, NumPy's and PyTorch's printed
forms, and bare numbers."""

import re
from typing import Any

import pyarrow.compute as pc

from nearkin_server.cli.tables.spellings.numbers import PLAIN
from nearkin_server.cli.tables.spellings.vector_syntax import (
    BETWEEN,
    BRACKETS,
    CALL,
    KEYWORDS,
    SCALAR,
    UNWRAPPING,
)

# A gap or an ellipsis spoils a vector, but it is still meant as one, and must be named as such.
_ITEM = rf"(?:{SCALAR})?(?:{PLAIN['.']}|(?i:nan|[-+]?inf|[-+]?infinity|null|none)|\.\.\.)\)?"

EMPTY = r"\[\s*\]|\{\s*\}"
BRACKETED = (
    rf"(?:{CALL})?[\[{{(][\[{{\s]*{_ITEM}(?:{BETWEEN}{_ITEM})*,?[\]}}\s]*[\]}})](?:{KEYWORDS})?"
)
BARE = rf"{_ITEM}(?:{BETWEEN}{_ITEM})+"
#: What only a list of whole numbers lacks.
NOT_WHOLE = r"\d\.|\.[\d.]|\d[eE]|(?i:nan|inf|null|none)"

# Python's `re` can take long over a whole vector, and the start tells enough.
_START = re.compile(rf"(?:{CALL})?[\[{{(][\[{{\s]*{_ITEM}|{_ITEM}{BETWEEN}{_ITEM}", re.ASCII)


def starts_like_one(text: str) -> bool:
    return bool(_START.match(text))


def split(texts: Any) -> Any:
    """Each cell as a list of the texts of its numbers."""
    if pc.match_substring(texts, "(").true_count:
        for pattern, replacement in UNWRAPPING:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    texts = pc.ascii_rtrim(pc.ascii_trim(texts, BRACKETS), ",")
    # A plain separator is many times quicker than a pattern, and most files have just one.
    if not pc.match_substring(texts, ",").false_count:
        lists = pc.split_pattern(texts, ",")
        return type(lists).from_arrays(
            lists.offsets, pc.ascii_trim_whitespace(lists.values), mask=lists.is_null()
        )
    if not pc.match_substring_regex(texts, "[,;|]").true_count:
        return pc.ascii_split_whitespace(texts)
    return pc.split_pattern_regex(texts, BETWEEN)
