"""The recall contract, on the real indexes."""

import functools

import numpy as np
import pytest

from nearkin.core.schema import Settings
from nearkin.core.vectors import lengths
from nearkin_server import workers
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.calibrated import Effort, Family
from nearkin_server.index.graphs import Symphony
from nearkin_server.index.searcher import Goal
from nearkin_server.index.tuning import choice
from nearkin_server.index.tuning.autotune import autotune
from nearkin_server.index.tuning.calibration import Calibrator
from nearkin_server.index.tuning.difficulty import SHAPE
from nearkin_server.index.tuning.plans import Demand
from nearkin_server.space.vectors import Queries, Vectors
from tests import support

ROWS = 16_000
# The queries are a sample too.
SLACK = 0.015


class Case:
    def __init__(self, kind, metric, shape):
        rng = np.random.default_rng(0)
        rows, self.labels, queries = support.clustered(rng, ROWS, 64, queries=500)
        if shape == "half identical":
            rows[::2], queries[0] = rows[0], rows[0]
        elif shape == "skewed":
            rows *= 10 ** rng.uniform(-1, 1, (ROWS, 1))
        elif shape == "offset":
            rows, queries = rows + 40_000, queries + 40_000
        self.vectors = Vectors(rows, lengths(rows), metric)
        self.queries = Queries.of(queries, lengths(queries), metric)
        self.table = support.distances(queries, rows, metric)
        with workers.Allowance():
            calibrator = Calibrator(self.vectors, 1000, 2)
            index = calibrator.complete(calibrator.calibrate(choice.KINDS[kind], "compact", 0.95))
        self.searcher = choice.Choice(kind, "", [index]).searcher(self.vectors)

    def search(self, k, recall=0.95, mask=None, count=500):
        """One query at a time, as an index pays off soonest then."""
        allowed, plans = Allowed(ROWS, mask), set()
        with workers.Allowance():
            found = [
                self.searcher.nearest(self.queries.take([row]), k, allowed, Goal(recall), plans)
                for row in range(count)
            ]
        rows = np.concatenate([own.rows for own in found])
        return rows, support.recall(rows, self.table[:count], mask), plans


case = functools.lru_cache(maxsize=2)(Case)
KINDS = ["ivf", "hnsw", "pipnn"] + ["symphonyqg"] * Symphony.is_available()


@pytest.mark.parametrize(
    ("kind", "metric", "shape"),
    [(kind, "cosine", "plain") for kind in KINDS]
    + [("hnsw", "l1", "plain"), ("ivf", "dot", "skewed"), ("hnsw", "dot", "skewed")]
    + [("ivf", "l2", "offset"), ("hnsw", "l2", "half identical")],
)
def test_targets_hold_for_any_k(kind, metric, shape):
    own = case(kind, metric, shape)
    for k in (1, 10, 200, 1000):
        for target in (0.9, 0.99) if k > 10 else (0.8, 0.95, 0.99):
            rows, recall, plans = own.search(k, target, count=500 if k <= 10 else 60)
            assert rows.shape[1] == k
            assert recall >= target - SLACK * (2 if k == 1 else 1), (k, target)
            if (k, target) == (10, 0.8):
                assert kind in plans


def test_every_copy_is_found():
    own = case("hnsw", "l2", "half identical")
    assert own.search(50, count=1)[0].tolist() == [list(range(0, 100, 2))]
    for _ in range(50):  # The first of such queries are answered exactly.
        rows, _, plans = own.search(5, mask=np.arange(ROWS) > 2, count=1)
        assert rows.tolist() == [[4, 6, 8, 10, 12]]
    assert plans == {"hnsw filtered"}


@pytest.mark.parametrize("kind", ["ivf", "hnsw"])
def test_targets_hold_under_any_mask(rng, kind):
    own = case(kind, "l2", "plain")
    masks = [rng.random(ROWS) < share for share in (0.01, 0.1, 0.5, 0.99)]
    masks += [own.labels == 0, own.labels < 10, own.labels > 0]
    neighbourhoods = np.ones(ROWS, bool)
    neighbourhoods[np.argsort(own.table[:30])[:, :200]] = False
    seen = set()
    for mask, count in [*((mask, 200) for mask in masks), (neighbourhoods, 30)]:
        rows, recall, plans = own.search(10, mask=mask, count=count)
        assert rows.shape == (count, 10)
        assert recall >= 0.95 - SLACK
        seen |= plans
    assert {"exact", f"{kind} filtered"} <= seen


def test_a_target_that_cannot_be_shown_is_met_exactly():
    own = case("ivf", "l2", "plain")
    assert own.search(10, 0.99999, count=20)[1:] == (1, {"exact"})
    assert own.search(2000, count=3)[1:] == (1, {"exact"})


def test_autotuning_leaves_out_what_does_not_fit_in_memory():
    vectors = case("ivf", "l2", "plain").vectors
    with workers.Allowance():
        chosen = autotune(vectors, Settings(64), 2, ROWS * 100)
    assert chosen.kind in ("ivf", "flat")
    assert "pipnn is over the memory budget" in chosen.reason


@pytest.mark.parametrize("kind", KINDS)
def test_a_far_outlier_is_found_by_the_first_search(kind):
    rows = support.clustered(np.random.default_rng(0), 8000, 64)[0]
    far = np.arange(0, 8000, 1000)
    rows[far] += np.random.default_rng(1).normal(size=(8, 64)) * 30
    vectors = Vectors(rows, lengths(rows), "l2")
    with workers.Allowance():
        calibrator = Calibrator(vectors, 500, 2)
        index = calibrator.complete(calibrator.calibrate(choice.KINDS[kind], "compact", 0.95))
        found = index.nearest(vectors.as_queries(far), 10, Allowed(8000), Effort(0, 16, 128, 0))
    assert found.rows[:, 0].tolist() == far.tolist()
    assert (np.diff(np.sort(found.rows)) > 0).all()


def test_a_graph_that_this_processor_cannot_search_does_not_load(monkeypatch, tmp_path):
    monkeypatch.setattr("faiss.supported_instruction_sets", lambda: {"SSE2"})
    with pytest.raises(ValueError, match="AVX2"):
        Symphony.load(tmp_path / "graph")


@pytest.mark.parametrize("kind", ["ivf", "hnsw"])
def test_calibration_puts_held_out_rows_in_the_cells_that_live_ones_fall_in(kind):
    """Were calibration to see a miss in the distance, it would promise more than cells can tell."""
    own = case(kind, "l2", "plain")
    plan, [index] = own.searcher.plan(Demand(10, 10, 0.8))[0], own.searcher.indexes
    with workers.Allowance():
        found = index.nearest(own.queries, 10, Allowed(ROWS), plan.efforts[0])
    live = plan.grid.cells(found.distances[:, -1], index.transform.offsets(own.queries))
    calibrated = plan.calibration.cells[plan.families == Family.HELD_OUT]
    assert abs((live // SHAPE[1]).mean() - (calibrated // SHAPE[1]).mean()) < 0.4
