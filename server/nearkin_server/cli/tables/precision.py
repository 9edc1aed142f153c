"""Whether a file's features need float64, or float32 keeps all that was written."""

import numpy as np

from nearkin.core.vectors import FLOAT32, FLOAT64, Floats, rounded_in_float32

# They cover the range of float32.
_POWERS = 10.0 ** np.arange(-60, 61)


def needs_float64(values: Floats, is_written: bool) -> bool:
    """Whether float32 would lose a bit of any value or, in a text, one of the digits written."""
    if values.dtype == FLOAT32:
        return False
    values = values.ravel("K")
    # In small blocks the arrays stay in the cache, and the first that needs it ends the search.
    blocks = (values[start : start + 16_384] for start in range(0, len(values), 16_384))
    with np.errstate(all="ignore"):
        return any(_is_lost(block, is_written) for block in blocks)


def _is_lost(values: Floats, is_written: bool) -> bool:
    single = values.astype(FLOAT32).astype(FLOAT64)
    changed = single != values
    if not is_written or not changed.any() or rounded_in_float32(values).any():
        return bool(changed.any())
    # Digits are kept if the float32, printed to 6, 7, 8 or 9 of them, gives the value back.
    exponents = np.log10(np.abs(values.astype(FLOAT32)) + ~changed)
    unit = _POWERS[np.nan_to_num(np.floor(exponents), neginf=-60).astype(np.intp) + 60]
    values, single = values / unit, single / unit
    tolerance = 4e-15 * np.abs(values)
    for decimals in (5, 6, 7, 8):
        changed &= np.abs(single.round(decimals) - values) > tolerance
    return bool(changed.any())
