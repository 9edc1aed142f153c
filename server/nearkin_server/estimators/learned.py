"""Learning the space that an estimator searches."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.schema import MetricName
from nearkin.core.vector_input import as_matrix
from nearkin.core.vectors import FLOAT64, Floats, checked_lengths, widened
from nearkin.errors import FailedPrecondition
from nearkin.reports import Learning, ranked
from nearkin.scale import Scale
from nearkin_server import workers
from nearkin_server.arrays import Ints
from nearkin_server.predict import learning
from nearkin_server.predict.hashing import is_held_out, row_keys
from nearkin_server.predict.scoring import SCORINGS
from nearkin_server.predict.votes import Task


class LearnedSpace(NamedTuple):
    """What `learn_space` finds."""

    scale: Scale
    report: Learning
    #: Rows that the fit never saw, in random order.
    unseen: Ints


def learn_space(X: Any, truth: NDArray[Any], task: Task, metric: MetricName) -> LearnedSpace:
    """A table is encoded first, as `Scale.fit` does. A matrix of numbers is taken as it is."""
    matrix = as_matrix(X, "X")
    scale = Scale.fit(matrix)
    if scale.is_plain:
        scale = Scale.identity(len(scale.mean), scale.feature_names)
    vectors = widened(scale.codes(matrix, "X").values)
    size = learning.sample_size(len(vectors), max(vectors.shape[1], scale.searched_dim))
    sample = np.random.default_rng(0).permutation(len(vectors))[:size]
    points: Floats = scale.apply(vectors[sample])
    checked_lengths(points, metric, "X")
    keys, scoring = row_keys(vectors[sample]), SCORINGS[task][0]
    truth = truth.astype(FLOAT64) if task == "regress" else np.unique(truth, return_inverse=True)[1]
    try:
        with workers.Allowance():
            found = learning.learn(points, metric, truth[sample], keys, scoring, _quietly)
    except FailedPrecondition as error:
        raise ValueError(f"learn=True cannot use these {len(vectors)} samples: {error}") from None
    scale = scale.with_map(found.map)
    report = Learning(
        **found.summary(),
        dim=scale.searched_dim,
        k=found.k,
        **found.rule._asdict(),
        importance=ranked(scale.feature_names, found.importance_by_column(scale)),
    )
    return LearnedSpace(
        scale, report, sample[is_held_out(keys, found.map.held_out)] if found.map else sample
    )


def _quietly(stage: str, share: float) -> None:
    """An estimator shows no progress."""
