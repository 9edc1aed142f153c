"""Learning a space: fitting maps on some rows, and judging them on the others."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.schema import MetricName
from nearkin.core.vectors import Floats, lengths
from nearkin.scale import LearnedMap, Scale
from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.searcher import Goal, Searcher
from nearkin_server.predict import evaluation, nca, votes
from nearkin_server.predict import scoring as scores
from nearkin_server.predict.evaluation import Rule
from nearkin_server.predict.hashing import Keys, is_held_out
from nearkin_server.predict.left_out import Candidates, LeftOut, Voters, checked_voters, leave_out
from nearkin_server.predict.scoring import Scoring
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Queries, Vectors

Method = Literal["plain", "weights", "matrix"]
#: It is told the stage, and the share of all the work that is done. It may raise to stop that.
Progress = Callable[[str, float], None]

#: A sample has at most this many rows, and this many numbers.
_MOST_ROWS = 200_000
_MOST_NUMBERS = 1 << 26
_SCORED_ROWS = 5000
# With fewer distinct rows held out, no gain could be told from luck.
_LEAST_ROWS = 20
# Two maps are compared on voters that have this many numbers, where the sample has more.
_COMPARED_NUMBERS = 1 << 22
#: The standard errors by which a map must beat the plain space, and beat always guessing.
_MARGIN = 1.5
_MARGIN_OVER_GUESSING = 2
_TEMPERATURES = (0.1, 0.25, 0.5, 1, 2, 4, 16)


class Learned(NamedTuple):
    """What `learn` finds. Every score is of rows that no fit saw."""

    scoring: Scoring
    method: Method
    #: None if the plain space is kept.
    map: LearnedMap | None
    #: Each feature's share of the spread in the learned space.
    importance: Doubles
    #: The number of rows that were scored.
    rows: int
    baseline: float
    score_before: float
    score: float
    #: The best vote in the space that is kept.
    k: int
    rule: Rule

    def summary(self) -> dict[str, Any]:
        """The fields that the SDK's `Learning` and the contract's `LearnReport` have alike."""
        return {
            "task": scores.task_scored_by(self.scoring),
            "scoring": self.scoring,
            "method": self.method,
            "rows": self.rows,
            "baseline": self.baseline,
            "score_before": self.score_before,
            "score": self.score,
        }

    def importance_by_column(self, scale: Scale | None) -> list[float]:
        """A column of a table can have many features. `scale` is the one that has the map."""
        if not (scale and self.map):
            return []
        shares: list[float] = np.bincount(scale.sources, self.importance, len(scale.mean)).tolist()
        return shares


class _Verdict(NamedTuple):
    """How some rows are predicted in one space, each by the vote that the other folds chose."""

    guesses: NDArray[Any]
    #: The squared error of each number, or of each row's shares of the vote. It tells two spaces
    #: apart on far fewer rows than a count of wrong labels does.
    losses: Doubles
    k: int
    rule: Rule


def sample_size(rows: int, dim: int) -> int:
    """How many of these rows to give to `learn`, which bounds its time and memory."""
    return min(rows, _MOST_ROWS, _MOST_NUMBERS // dim)


def _held_out_share(rows: int) -> float:
    """A quarter, or less of many rows, but enough to calibrate coverage on."""
    return float(np.clip(10_000 / rows, 0.1, 0.25))


def learn(
    points: Floats,
    metric: MetricName,
    truth: NDArray[Any],
    keys: Keys,
    scoring: Scoring,
    progress: Progress,
) -> Learned:
    """Fit weights and a full map, and keep the better if it clearly beats the plain space.

    Args:
        points: Rows in the plain space, in random order.
        truth: Class numbers from 0, or under "r2" floats.
        keys: The `row_keys` of the rows as they were written.
    """
    share = _held_out_share(len(points))
    is_held = is_held_out(keys, share)
    truth = _standardised(truth) if scoring == "r2" else truth
    judge = _Judge(truth, keys, scoring, np.flatnonzero(is_held)[:_SCORED_ROWS])
    before = None
    if min(len(np.unique(keys[own])) for own in (is_held, ~is_held)) >= _LEAST_ROWS:
        progress("Scoring the plain space", 0)
        before = judge.verdict(points, metric)
        fitted = ~is_held
        centre, length, centred = _centred(points, METRICS[metric].ignores_length, fitted)
        examples = nca.Examples(centred[fitted], truth[fitted], keys[fitted], judge.class_weights)
        weights = nca.fit_weights(examples, lambda done: progress("Weighing", 0.2 + 0.1 * done))
        matrix = nca.fit_matrix(examples, weights, lambda done: progress("Mapping", 0.3 + done / 2))
        progress("Scoring the learned space", 0.8)
        best, after = judge.best_of([weights, matrix], centred)
        if judge.is_gain(before, after):
            map = LearnedMap(centre, best.astype(np.float64) / length, metric, share)
            method: Method = "weights" if best is weights else "matrix"
            return judge.report(method, map, _importance(best, centred), before, after)
    if before is None or len(judge.rows) < _SCORED_ROWS:  # No fit is kept, so any row may judge.
        judge = _Judge(truth, keys, scoring, np.arange(min(len(points), _SCORED_ROWS)))
        before = judge.verdict(points, metric)
    return judge.report("plain", None, np.empty(0), before, before)


class _Judge:
    """Scores spaces by some rows of a sample, on which all the others vote but their copies."""

    def __init__(self, truth: NDArray[Any], keys: Keys, scoring: Scoring, rows: Ints) -> None:
        self.rows, self._scoring = rows, scoring
        self._task = scores.task_scored_by(scoring)
        self._all_truth, self._truth, self._keys = truth, truth[rows], keys
        self.class_weights: Doubles | None = None
        self._emphasis = np.ones(len(rows))
        if scoring in scores.BY_CLASS:
            self.class_weights = weights = np.asarray(1 / np.bincount(truth).clip(1), np.float64)
            self._emphasis = weights[self._truth]

    def verdict(self, points: Floats, metric: MetricName) -> _Verdict:
        voters = self._voters(points[self.rows], points, metric)
        weighted = METRICS[metric].is_distance
        choice = evaluation.choose(self._scoring, voters, self._truth, weighted, self.class_weights)
        return _Verdict(choice.guesses, self._losses(voters), choice.k, choice.rule)

    def best_of(self, maps: list[Singles], centred: Singles) -> tuple[Singles, _Verdict]:
        """The best map, with a verdict in which each row gets the map that other folds chose."""
        queries = centred[self.rows]
        voters = centred[: max(_COMPARED_NUMBERS // centred.shape[1], 1024)]
        losses = [
            self._losses(self._voters(_mapped(queries, map), _mapped(voters, map), "l2"))
            for map in maps
        ]
        chosen = evaluation.select(np.array(losses)[:, :, None])
        picks, places, _ = chosen.unseen
        used, picks = np.unique(np.append(picks, chosen.rule), return_inverse=True)
        verdicts = [self.verdict(_mapped(centred, maps[number]), "l2") for number in used]
        return maps[chosen.rule], verdicts[picks[-1]]._replace(
            guesses=np.array([own.guesses for own in verdicts])[picks[:-1], places],
            losses=np.array([own.losses for own in verdicts])[picks[:-1], places],
        )

    def is_gain(self, before: _Verdict, after: _Verdict) -> bool:
        return (
            self._score(after) > self._score(before)
            and self._is_clear(before.losses - after.losses, _MARGIN)
            and self._is_clear(self._losses_of_guessing() - after.losses, _MARGIN_OVER_GUESSING)
        )

    def report(
        self,
        method: Method,
        map: LearnedMap | None,
        importance: Doubles,
        before: _Verdict,
        after: _Verdict,
    ) -> Learned:
        return Learned(
            scoring=self._scoring,
            method=method,
            map=map,
            importance=importance,
            rows=len(self.rows),
            baseline=scores.baseline(self._scoring, self._truth),
            score_before=self._score(before),
            score=self._score(after),
            k=after.k,
            rule=after.rule,
        )

    def _score(self, verdict: _Verdict) -> float:
        return scores.score(self._scoring, verdict.guesses, self._truth)

    def _voters(self, queries: Floats, points: Floats, metric: MetricName) -> LeftOut:
        """Exact search among `points`, which are the first rows of the sample or all of them."""
        searcher = Searcher.plain(Vectors(points, lengths(points), metric))
        checked = Queries.of(queries, lengths(queries), metric)

        def search(some: Ints, width: int) -> Candidates:
            k, everything = min(width, len(points)), Allowed(len(points))
            rows, distances = searcher.nearest(checked.take(some), k, everything, Goal(1), set())
            is_copy = self._keys[rows] == self._keys[self.rows[some], None]
            is_self = rows == self.rows[some, None]
            return Candidates(Voters(distances, self._all_truth[rows]), is_self, is_copy)

        return checked_voters(leave_out(search, queries, evaluation.LARGEST_K))

    def _losses(self, left_out: LeftOut) -> Doubles:
        """Each row's, under the softmax vote that the other folds chose."""
        voters = left_out.non_duplicates
        natural = votes.natural_temperature(voters.distances[:, :10])
        table = []
        for factor in _TEMPERATURES:
            rule = Rule("softmax", natural * factor, self.class_weights is not None)
            weights = rule.weigh(voters, self.class_weights)
            if self._task == "regress":
                table.append(np.square(votes.average(voters.values, weights)[0] - self._truth))
                continue
            tally = votes.tally(voters.values, weights, "nearest")
            rows = tally.queries
            terms = tally.shares * (tally.shares - 2 * (tally.classes == self._truth[rows]))
            table.append(1 + np.bincount(rows, terms))
        losses = (np.array(table) * self._emphasis)[:, :, None]
        return np.asarray(losses[evaluation.select(losses).unseen])

    def _losses_of_guessing(self) -> Doubles:
        if self._task == "regress":
            return np.asarray(np.square(self._truth - self._truth.mean()))
        shares = np.bincount(self._truth, self._emphasis) / self._emphasis.sum()
        return np.asarray((1 - 2 * shares[self._truth] + shares @ shares) * self._emphasis)

    def _is_clear(self, gains: Doubles, margin: float) -> bool:
        """Whether their sum is so many standard errors above 0. Copies count as one row."""
        sums = np.bincount(np.unique(self._keys[self.rows], return_inverse=True)[1], gains)
        return bool(sums.mean() > margin * sums.std() / np.sqrt(len(sums)))


def _standardised(numbers: Doubles) -> Doubles:
    numbers = numbers / (np.abs(numbers).max() or 1)  # so that their squares are finite
    return np.asarray((numbers - numbers.mean()) / (numbers.std() or 1))


def _centred(
    points: Floats, normalises: bool, is_fitted: NDArray[np.bool_]
) -> tuple[Doubles, float, Singles]:
    """The centre of the fitted rows, their mean distance from it, and all rows in those terms."""
    if normalises:
        points = points / lengths(points)[:, None].astype(points.dtype)
    centre = points.mean(axis=0, dtype=np.float64, where=is_fitted[:, None]).astype(points.dtype)
    centred = points - centre
    length = float(lengths(centred)[is_fitted].mean()) or 1.0
    centred /= length
    return centre.astype(np.float64), length, centred.astype(np.float32, copy=False)


def _mapped(centred: Singles, map: Singles) -> Singles:
    return centred * map if map.ndim == 1 else centred @ map


def _importance(map: Singles, centred: Singles) -> Doubles:
    variances = np.einsum("ij,ij->j", centred, centred, dtype=np.float64)
    spread = variances * np.square(map.reshape(len(map), -1), dtype=np.float64).sum(axis=1)
    return np.asarray(spread / spread.sum())
