"""Choosing k and the vote, and telling how well the choice predicts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import Column
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.collection.vote_options import PLAIN_VOTES, Task
from nearkin_server.predict import evaluation, votes
from nearkin_server.predict.evaluation import LARGEST_K, Rule
from nearkin_server.predict.left_out import Voters
from nearkin_server.query.leave_one_out import leave_one_out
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
    #: For classes: those that occur, and the true one, the predicted one and the count of each
    #: cell of the confusion matrix that has rows.
    confusion: tuple[Column, Ints, Ints, Ints] | None = None
    #: For numbers: the mean absolute error, and the root of the mean squared one.
    errors: tuple[float, float] | None = None


def evaluate(reader: Reader, task: Task, params: SearchParams, rows: int) -> Evaluation:
    """Copies of a row take no part in the choice: with them, k = 1 would always be perfect."""
    sample = leave_one_out(reader, params, rows, LARGEST_K)
    others, non_duplicates, has_copy = sample.voters
    temperature = votes.natural_temperature(non_duplicates.distances[:, :10])
    weighted = METRICS[reader.state.schema.settings.metric].is_distance
    rules = evaluation.rules_to_try(PLAIN_VOTES[task], weighted, temperature)
    # Only the rows that have copies are predicted otherwise with them.
    others = Voters(*(array[has_copy] for array in others))

    truth: NDArray[Any]
    if task == "classify":
        classes, truth, tables = sample.as_classes(non_duplicates, others)
        predicted, among_copies = (
            _predict(lambda some: evaluation.running_winners(some, "nearest"), table, own, rules)
            for table, own in zip(tables, (non_duplicates, others), strict=True)
        )
    else:
        truth = sample.truth.values.astype(np.float64)
        tables = [own.values.astype(np.float64) for own in (non_duplicates, others)]
        # A power of two changes no digit, and keeps the squares of any values finite.
        exponent = int(np.frexp(max(np.abs(t).max(initial=0) for t in (truth, *tables)))[1])
        truth = np.ldexp(truth, -exponent)
        predicted, among_copies = (
            _predict(evaluation.running_means, np.ldexp(table, -exponent), own, rules)
            for table, own in zip(tables, (non_duplicates, others), strict=True)
        )

    def loss(guess: NDArray[Any], truth: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(guess != truth if task == "classify" else np.square(guess - truth))

    def score(mean_loss: Any) -> Any:
        return 1 - mean_loss if task == "classify" else evaluation.r_squared(mean_loss, truth)

    selection = evaluation.select(loss(predicted, truth[:, None]))
    guesses = predicted[selection.unseen]
    with_copies, (rule, _, k) = guesses.copy(), selection.unseen
    with_copies[has_copy] = among_copies[rule[has_copy], np.arange(has_copy.sum()), k[has_copy]]
    result = Evaluation(
        rows=len(truth),
        rules=rules,
        grid=score(selection.grid),
        rule=rules[selection.rule],
        k=selection.k,
        score=float(score(loss(with_copies, truth).mean())),
        score_without_copies=float(score(loss(guesses, truth).mean())),
        copies=float(has_copy.mean()),
    )
    if task == "classify":
        seen, codes = np.unique([truth, guesses], return_inverse=True)
        (true, given), counts = np.unique(codes.reshape(2, -1), axis=1, return_counts=True)
        return result._replace(confusion=(classes.take(seen), true, given, counts))
    sizes = np.abs(guesses - truth).mean(), np.sqrt(loss(guesses, truth).mean())
    mae, rmse = np.ldexp(sizes, exponent).tolist()
    return result._replace(errors=(mae, rmse))


def _predict(
    running: Callable[[Any], Callable[[Doubles], NDArray[Any]]],
    values: NDArray[Any],
    voters: Voters,
    rules: list[Rule],
) -> NDArray[Any]:
    """The predictions, of shape (rules, rows, k)."""
    result = np.empty((len(rules), *values.shape), values.dtype)

    def predict(rows: slice) -> None:
        under = running(values[rows])
        for number, rule in enumerate(rules):
            result[number, rows] = under(votes.weights(voters.distances[rows], *rule))

    if len(values):
        workers.in_chunks(predict, len(values), result.size * 4e-8, most=512)
    return result
