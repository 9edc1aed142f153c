"""Looking through every row for wrong labels, near-duplicates and outliers."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nearkin.core.columns import ID, Column, nulls
from nearkin.core.schema import Batch
from nearkin.errors import InvalidArgument
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.predict import faults, linear, votes
from nearkin_server.predict.hashing import fingerprints
from nearkin_server.predict.left_out import Voters, first_of
from nearkin_server.predict.votes import Task
from nearkin_server.query.queries import queries_of
from nearkin_server.segment.columns import factorise
from nearkin_server.segment.system_columns import CREATED_SEQ, SAMPLE_KEY
from nearkin_server.shard.protocol import Reader, SearchParams
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Queries

_NUMBERS_PER_PAGE = 1 << 22
_SAMPLE = 512
_OPINION_ROWS = 20_000
# A linear model that is this much less accurate than the vote does not suit the rows.
_OPINION_SHORTFALL = 0.1


class Finding(NamedTuple):
    """The first rows that have one kind of fault, and how many have it in all."""

    ids: Column
    scores: Doubles
    total: int


class Audit(NamedTuple):
    """What `audit` finds; `AuditResponse` describes the fields."""

    rows: int
    suspects: Finding
    labels: Column
    suggested: Column
    duplicates: Finding
    groups: Ints
    radius: float
    outliers: Finding
    rare: Column


def audit(
    reader: Reader,
    task: Task,
    target: str,
    params: SearchParams,
    k: int,
    radius: float | None,
    limit: int,
) -> Audit:
    if radius is not None and not 0 <= radius < np.inf:
        raise InvalidArgument(f"radius must be a finite distance, but is {radius}")
    if radius and not METRICS[metric := reader.state.schema.settings.metric].is_distance:
        raise InvalidArgument(
            f'"{metric}" is no distance, so only exact copies are found; omit radius'
        )
    survey = _Survey(reader, task, target, params._replace(call="evaluate"), k, radius)
    for first, page in survey.pages():
        survey.look_at(first, page)

    def finding(rows: Ints, scores: Doubles) -> Finding:
        return Finding(survey.ids.take(rows[:limit]), scores[rows[:limit]], len(rows))

    def worst_first(flagged: Mask, scores: Doubles) -> Ints:
        rows = np.flatnonzero(flagged)
        return rows[np.argsort(-scores[rows], kind="stable")]

    is_suspect, doubts, suggested, rare = survey.verdicts()
    suspects = worst_first(is_suspect, doubts)
    members, groups = faults.groups_of(survey.size, *survey.links())
    outliers = worst_first(faults.is_outlier(survey.isolation), survey.isolation)
    return Audit(
        rows=survey.size,
        suspects=finding(suspects, doubts),
        labels=survey.labels.take(suspects[:limit]),
        suggested=suggested.take(suspects[:limit]),
        duplicates=finding(members, survey.nearest),
        groups=groups[:limit],
        radius=survey.radius,
        outliers=finding(outliers, survey.isolation),
        rare=rare.take(slice(limit)),
    )


class _Survey:
    """A few numbers for each row, in the order of a scan. Vectors are held a page at a time."""

    def __init__(
        self,
        reader: Reader,
        task: Task,
        target: str,
        params: SearchParams,
        k: int,
        radius: float | None,
    ) -> None:
        self._reader, self._task, self._params, self._k = reader, task, params, k
        self._settings = reader.state.schema.settings
        self._metric = METRICS[self._settings.metric]
        self._voting = params._replace(having=target)
        self.size = size = reader.count(params)
        columns = reader.scan(CREATED_SEQ, -1, size, params, [ID, target]).columns
        self.ids, self.labels = columns[ID], columns[target]
        self._created = columns[CREATED_SEQ].values
        self._labelled = self.labels.has_value
        self._voters = int(self._labelled.sum())
        self._classes, codes = factorise(self.labels.take(self._labelled))
        self._codes = np.zeros(size, np.int64)
        self._codes[self._labelled] = codes

        self.isolation, self.nearest = np.zeros(size), np.zeros(size)
        #: The vote for the suggested class, and for the row's own.
        self._shares = np.zeros((2, size))
        self._suggested: Any = np.zeros(size, np.int64 if task == "classify" else np.float64)
        self._hashes = np.zeros(size, np.uint64)
        #: Links between near-duplicates.
        self._pairs = np.empty((2, 0), np.int64)

        #: What a linear model makes of each row's own class, if there is one.
        self._opinion = self._fit_opinion() if task == "classify" else None
        self._chances, self._is_likeliest = np.ones(size), np.zeros(size, bool)

        self.radius, self._temperature = radius or 0.0, 1.0
        if size > 1:
            sample = reader.scan(SAMPLE_KEY, -1, _SAMPLE, params, [CREATED_SEQ], vectors=True)
            distances, _ = self._others(self._queries(sample), self._places(sample.columns), params)
            self._temperature = 4 * votes.natural_temperature(distances)
            if radius is None and self._metric.is_distance:
                self.radius = faults.duplicate_radius(
                    distances[:, -1], k, self._settings.point_format.dim, self._metric.power
                )

    def pages(self) -> Iterator[tuple[int, Batch]]:
        """Each page with the place of its first row. A lone row has no others to judge it."""
        if self.size < 2:
            return
        width = max(self._settings.widest_dim, 8 * self._k)
        step = max(_NUMBERS_PER_PAGE // width, 1)
        for first in range(0, self.size, step):
            after = int(self._created[first]) - 1
            yield first, self._reader.scan(CREATED_SEQ, after, step, self._params, [], vectors=True)

    def look_at(self, first: int, page: Batch) -> None:
        queries, rows = self._queries(page), np.arange(first, first + page.size)
        distances, others = self._others(queries, rows, self._params)
        if not self._metric.is_distance:
            # The largest products are not the nearest rows. What does harm there is a long row.
            self.isolation[rows], self._hashes[rows] = queries.lengths, fingerprints(queries.values)
        else:
            self.isolation[rows], self.nearest[rows] = distances.mean(axis=1), distances[:, 0]
            near = distances <= max(self.radius, self._metric.zero)
            self._pairs = np.hstack([self._pairs, [rows[near.nonzero()[0]], others[near]]])
            if self._pairs.shape[1] > 2 * self.size:  # one link for each row says as much
                members, groups = faults.groups_of(self.size, *self._pairs)
                self._pairs = np.stack([members, members[groups.searchsorted(groups)]])

        if self._voters < self.size:
            queries, rows = queries.take(self._labelled[rows]), rows[self._labelled[rows]]
            if self._voters < 2 or not len(rows):
                return
            distances, others = self._others(queries, rows, self._voting)
        if self._task == "classify":
            weights = votes.weights(distances, "softmax", self._temperature)
            winners, *shares = faults.challenge(self._codes[others], weights, self._codes[rows])
            self._suggested[rows], self._shares[:, rows] = winners, shares
            if self._opinion:
                points = self._metric.points(queries.values, queries.lengths)
                judged = self._opinion.judge(points, self._codes[rows], rows)
                self._chances[rows], self._is_likeliest[rows] = judged
        else:
            self._suggested[rows] = np.median(self.labels.values[others].astype(float), axis=1)

    def links(self) -> tuple[Ints, Ints]:
        """Pairs of rows that are near-duplicates."""
        if not self._metric.is_distance:
            _, firsts, alike = np.unique(self._hashes, return_index=True, return_inverse=True)
            return np.arange(self.size), firsts[alike]
        left, right = self._pairs
        return left, right

    def verdicts(self) -> tuple[Mask, Doubles, Column, Column]:
        """For each row: whether it is suspect, how much, and a better label; then rare classes."""
        doubts, labelled = np.zeros(self.size), self._labelled
        if self._voters < 2:
            return doubts > 0, doubts, self.labels, nulls(0)
        suggested = self._suggested[labelled]
        if self._task == "regress":
            doubts[labelled] = faults.typical_errors(self.labels.filled - suggested)
            return doubts > faults.SUSPECT_ERROR, doubts, Column("float", self._suggested), nulls(0)
        doubts[labelled] = faults.surprise(
            self._codes[labelled], suggested, *self._shares[:, labelled]
        )
        accuracy = (suggested == self._codes[labelled]).mean()
        if self._opinion and accuracy - self._is_likeliest[labelled].mean() < _OPINION_SHORTFALL:
            odds = faults.odds_against(self._shares[1], self._chances)
            doubts = np.where(doubts > 0, odds, 0)
        is_rare = np.bincount(self._codes[labelled]) < self._k
        is_suspect = (doubts > 0) & ~is_rare[self._codes]
        return is_suspect, doubts, self._classes.take(self._suggested), self._classes.take(is_rare)

    def _fit_opinion(self) -> linear.LinearOpinion | None:
        form, classes = self._settings.query_format, self._classes.size
        rows = min(self._voters, _OPINION_ROWS, 2 * _NUMBERS_PER_PAGE // self._settings.widest_dim)
        if form.is_bits or not linear.is_feasible(rows, form.dim, classes):
            return None
        sample = self._reader.scan(SAMPLE_KEY, -1, rows, self._voting, [CREATED_SEQ], vectors=True)
        places, queries = self._places(sample.columns), self._queries(sample)
        points = self._metric.points(queries.values, queries.lengths)
        return linear.LinearOpinion(points, self._codes[places], places, classes)

    def _places(self, columns: Mapping[str, Column]) -> Ints:
        """Where these rows come in the scan."""
        return self._created.searchsorted(columns[CREATED_SEQ].values)

    def _queries(self, page: Batch) -> Queries:
        assert page.matrix
        return queries_of(self._reader.state.schema, page.matrix)

    def _others(self, queries: Queries, rows: Ints, params: SearchParams) -> tuple[Doubles, Ints]:
        """The distances and places of each row's neighbours, without itself."""
        found = self._reader.neighbours(queries, self._k + 1, params, [CREATED_SEQ])
        places = self._places(found.columns).reshape(len(rows), -1)
        voters = Voters(found.table, places)
        return first_of(voters, places != rows[:, None], len(places[0]) - 1)[0]
