"""A linear classifier, as a second opinion on labels.

Twenty neighbours give most wrong labels no vote at all, and many right but unusual ones too. A
model of all the rows still tells an unlikely label from an absurd one.
"""

import numpy as np

from nearkin.core.vectors import Floats, lengths
from nearkin_server.arrays import Doubles, Ints, Mask, Singles
from nearkin_server.predict.adam import descend

_LEAST_ROWS = 500
_MOST_WEIGHTS = 1 << 17
# Each step scores every class, so a fit of more would take far longer than the audit's searches.
_MOST_CLASSES = 1024
_CHANCES_AT_ONCE = 1 << 20
_FOLDS = 5
_STEPS = 300
_BATCH = 256
_DECAY = 0.5


def is_feasible(rows: int, dim: int, classes: int) -> bool:
    return rows >= _LEAST_ROWS and 1 < classes <= _MOST_CLASSES and dim * classes <= _MOST_WEIGHTS


class LinearOpinion:
    """Softmax regression in folds, so that no row is judged by a model that was fitted on it.

    A row's number decides its fold. Any thread may use it.
    """

    def __init__(self, points: Floats, truth: Ints, numbers: Ints, classes: int) -> None:
        self._centre = points.mean(axis=0, dtype=np.float64)
        self._length = float(lengths(points - self._centre).mean()) or 1.0
        inputs, rng = self._inputs(points), np.random.default_rng(0)
        is_fitted = (numbers % _FOLDS != np.arange(_FOLDS)[:, None])[:, :, None]

        def gradient(weights: Singles, step: int) -> Singles:
            rows = rng.integers(len(inputs), size=_BATCH)
            errors = _softmax(inputs[rows] @ weights)
            errors[:, np.arange(_BATCH), truth[rows]] -= 1
            errors *= is_fitted[:, rows]
            return np.asarray(inputs[rows].T @ errors / _BATCH + _DECAY / len(inputs) * weights)

        start = np.zeros((_FOLDS, inputs.shape[1], classes), np.float32)
        start[:, -1] = np.log(np.bincount(truth, minlength=classes) + 1)
        self._weights = descend(start, gradient, _STEPS, 0.1, lambda done: None)

    def judge(self, points: Floats, own: Ints, numbers: Ints) -> tuple[Doubles, Mask]:
        """The probability of each row's own class, and whether that is the likeliest."""
        chances, is_likeliest = np.empty(len(own)), np.empty(len(own), bool)
        for fold, weights in enumerate(self._weights):
            judged = np.flatnonzero(numbers % _FOLDS == fold)
            blocks = len(judged) * weights.shape[1] // _CHANCES_AT_ONCE + 1
            for rows in np.array_split(judged, blocks):
                table = _softmax(self._inputs(points[rows]) @ weights)
                chances[rows] = table[np.arange(len(rows)), own[rows]]
                is_likeliest[rows] = table.argmax(axis=1) == own[rows]
        return chances, is_likeliest

    def _inputs(self, points: Floats) -> Singles:
        """Rows near the origin, with a last column for the intercept. An outlier is held in."""
        inputs = np.ones((len(points), points.shape[1] + 1), np.float32)
        inputs[:, :-1] = ((points - self._centre) / self._length).clip(-1e3, 1e3)
        return inputs


def _softmax(logits: Singles) -> Singles:
    shares = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -40))
    return np.asarray(shares / shares.sum(axis=-1, keepdims=True))
