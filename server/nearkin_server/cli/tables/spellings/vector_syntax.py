"""What stands around and between the numbers of a printed vector.

`vectors` applies it to whole columns with Arrow, which a vector on the command line does not need.
"""

import re

SCALAR = r"n(?:p|umpy)\.[a-z]+\d*\("
CALL = r"(?:(?:np\.)?array|tensor)\("
KEYWORDS = r"(?:,\s*[a-z_]+=[^\[\]]*)?\)"
BETWEEN = r"(?:\s*[,;|]\s*|\s+)"
BRACKETS = "[]{}() \t\r\n"
#: The patterns and replacements that take away calls such as `array(...)` and `np.float32(...)`.
UNWRAPPING = ((rf"^{CALL}|\]{KEYWORDS}$", ""), (rf"{SCALAR}([^()]*)\)", r"\1"))


def split(text: str) -> list[str]:
    """The texts of one vector's numbers."""
    for pattern, replacement in UNWRAPPING:
        text = re.sub(pattern, replacement, text)
    return re.split(BETWEEN, text.strip(BRACKETS).rstrip(","))
