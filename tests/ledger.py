"""A writer that knows what its rows must be."""

import numpy as np

DIM = 16


def vectors_of(ids, versions):
    """Distinct for each pair of id and version."""
    return np.sin(np.outer(ids + 2**0.5 * versions, np.arange(1, DIM + 1) ** 1.5)).astype(
        np.float32
    )


class Ledger:
    """Owns a range of ids. A write that got no answer may have happened, but only as a whole."""

    def __init__(self, number, size, seed=0):
        self.ids = np.arange(size) + number * size
        self._rng = np.random.default_rng([number, seed])
        #: For each id: the version of its vector, or 0 if it is absent, and its label.
        self._state = self._unanswered = np.zeros((2, size), int)
        self._version = 0

    @property
    def rows(self):
        return np.count_nonzero(self._state[0])

    def write(self, shop, action=None, size=None):
        rng, self._version = self._rng, self._version + 1
        size = size or rng.choice([1, 30, len(self.ids) // 3])
        some, after = rng.choice(len(self.ids), size, replace=False), self._state.copy()
        action = action or rng.choice(["upsert", "upsert", "upsert", "update", "delete"])
        ids, labels, self._unanswered = self.ids[some], np.full(size, self._version), after
        if action == "upsert":
            after[:, some] = self._version
            shop.upsert(ids, vectors_of(ids, labels), labels=labels)
        elif action == "update":
            after[1, some] = self._version * (after[0, some] > 0)
            shop.update(ids, labels=labels, missing="skip")
        else:
            after[:, some] = 0
            shop.delete(ids)
        self._state = after

    def check(self, shop):
        rows = shop.get(self.ids, missing="skip")
        for state in (self._state, self._unanswered):
            ids, (versions, labels) = self.ids[state[0] > 0], state[:, state[0] > 0]
            expected = (ids, labels, vectors_of(ids, versions))
            if all(map(np.array_equal, (rows.ids, rows.labels, rows.vectors), expected)):
                self._state = self._unanswered = state
                return
        raise AssertionError("the rows are neither as acknowledged nor as last sent")
