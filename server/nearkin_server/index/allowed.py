"""The rows that a search may return."""

from typing import Any

import numpy as np

from nearkin_server.arrays import Ints, Mask
from nearkin_server.lazy import cached_property


class Allowed:
    """A mask over one segment's rows, with what has been worked out from it. It never changes."""

    def __init__(self, total: int, mask: Mask | None = None) -> None:
        self.count = total if mask is None else int(np.count_nonzero(mask))
        self.share = self.count / max(total, 1)
        #: None where all are allowed.
        self.mask = None if self.count == total else mask
        #: What indexes have worked out from the mask.
        self.derived: dict[object, Any] = {}

    @cached_property
    def rows(self) -> Ints:
        return np.arange(self.count) if self.mask is None else np.flatnonzero(self.mask)

    def allows(self, rows: Ints) -> Mask:
        """Which of these rows are allowed. What it says of -1 means nothing."""
        return np.ones(rows.shape, bool) if self.mask is None else self.mask.take(rows)

    def counted(self, up_to: float = np.inf) -> "Allowed":
        """The same rows, with a `count` that is exact or else known to reach `up_to`.

        It is this object, unless that only estimates its count; see `segment.matching`.
        """
        return self
