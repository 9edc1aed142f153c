"""Choosing k and the vote, and telling how well the choice predicts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import Column
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.predict import evaluation
from nearkin_server.predict import scoring as scores
from nearkin_server.predict.evaluation import LARGEST_K, Rule
from nearkin_server.predict.left_out import LeftOut
from nearkin_server.predict.scoring import Scoring
from nearkin_server.predict.votes import Task
from nearkin_server.query.predicting.leave_one_out import leave_one_out
from nearkin_server.query.predicting.samples import ClassSizes
from nearkin_server.shard.protocol import Reader, SearchParams
from nearkin_server.space.metrics import METRICS


class Evaluation(NamedTuple):
    """What `evaluate` finds: the best vote and k, and how well they predict."""

    rows: int
    rules: list[Rule]
    #: The score of each rule at each k.
    grid: Doubles
    rule: Rule
    k: int
    score: float
    score_without_copies: float
    copies: float
    baseline: float
    #: For classes: those that occur, and the true one, the predicted one and the count of each
    #: cell of the confusion matrix that has rows.
    confusion: tuple[Column, Ints, Ints, Ints] | None = None
    #: For numbers: the mean absolute error, and the root of the mean squared one.
    errors: tuple[float, float] | None = None


def evaluate(
    reader: Reader, task: Task, scoring: Scoring, params: SearchParams, rows: int
) -> Evaluation:
    sample = leave_one_out(reader, params, rows, LARGEST_K)
    others, non_duplicates, has_copy = sample.voters
    truth: NDArray[Any]
    tables: list[NDArray[Any]]
    class_weights = None
    if task == "classify":
        classes, truth, tables = sample.as_classes(others, non_duplicates)
        if scoring in scores.BY_CLASS:
            class_weights = ClassSizes.of(reader, params).weights(classes)
    else:
        truth = sample.truth.values.astype(np.float64)
        tables = [own.values.astype(np.float64) for own in (others, non_duplicates)]
        # A power of two changes no digit, and keeps the squares of any values finite.
        exponent = int(np.frexp(max(np.abs(t).max(initial=0) for t in (truth, *tables)))[1])
        truth, *tables = (np.ldexp(numbers, -exponent) for numbers in (truth, *tables))
    voters = LeftOut(
        others._replace(values=tables[0]), non_duplicates._replace(values=tables[1]), has_copy
    )
    weighted = METRICS[reader.state.schema.settings.metric].is_distance
    choice = evaluation.choose(scoring, voters, truth, weighted, class_weights)
    guesses = choice.guesses
    result = Evaluation(
        rows=len(truth),
        rules=choice.rules,
        grid=choice.grid,
        rule=choice.rule,
        k=choice.k,
        score=scores.score(scoring, choice.guesses_with_copies, truth),
        score_without_copies=scores.score(scoring, guesses, truth),
        copies=float(has_copy.mean()),
        baseline=scores.baseline(scoring, truth),
    )
    if task == "classify":
        seen, codes = np.unique([truth, guesses], return_inverse=True)
        (true, given), counts = np.unique(codes.reshape(2, -1), axis=1, return_counts=True)
        return result._replace(confusion=(classes.take(seen), true, given, counts))
    sizes = np.abs(guesses - truth).mean(), np.sqrt(np.square(guesses - truth).mean())
    mae, rmse = np.ldexp(sizes, exponent).tolist()
    return result._replace(errors=(mae, rmse))
