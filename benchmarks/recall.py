"""Recall for each kind of query from its first call, what each costs, and the warm throughput."""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nearkin
from benchmarks import datasets
from benchmarks.common import in_turn, latencies, loaded, print_table, seconds, served

K = 10
TARGETS = (0.9, 0.95, 0.99)
FIRST_CALLS, BATCH, MINORITY = 300, 1000, 400
#: The quick index is named, so that it is not replaced while the collection is at rest.
STATES = {"quick": "ivf", "optimized": "auto"}


class Kind(NamedTuple):
    """One kind of query, and the vectors that it searches with."""

    vectors: np.ndarray
    #: From a collection, some of the queries' numbers and options, to ids.
    ask: Callable
    #: The rows that each query leaves out, if it is a `recommend`, which has no batches.
    examples: np.ndarray | None = None


def kinds_of(data):
    rng, rows = np.random.default_rng(0), data.rows

    def mean(examples):
        own = rows[examples].astype(float)
        if data.metric == "cosine":
            own /= np.linalg.norm(own, axis=2, keepdims=True)
        return own.mean(axis=1)

    def drawn(size):
        return np.array([rng.choice(len(rows), size, replace=False) for _ in range(BATCH)])

    def searched(vectors):
        vectors = np.asarray(vectors[:BATCH], np.float32)
        return Kind(vectors, lambda shop, some, **how: shop.search(vectors[some], K, **how).ids)

    def recommended(likes, dislikes=0):
        examples = drawn(likes + dislikes)
        liked, disliked = np.split(examples, [likes], axis=1)
        vectors = 2 * mean(liked) - mean(disliked) if dislikes else mean(liked)

        def ask(shop, some, **how):
            return shop.recommend(liked[some[0]], disliked[some[0]], K, **how).ids

        return Kind(vectors, ask, examples)

    users = searched(mean(drawn(30)))
    return {
        "held-out rows": searched(data.queries),
        "recommend, 1 like": recommended(1),
        "recommend, 3 likes": recommended(3),
        "recommend, 30 likes": recommended(30),
        "recommend, 3 likes, 2 dislikes": recommended(3, 2),
        "user means, search": users,
        "user means, similar": Kind(
            users.vectors,
            lambda shop, some, **how: shop.similar(some, K, source="users", **how).ids,
        ),
        "other data": searched(datasets.OTHER_DATA[data.name]()),
        "random directions": searched(rng.normal(size=(BATCH, rows.shape[1])) * rows.std()),
    }


class Oracle:
    """Judges ids by NumPy in float64."""

    def __init__(self, data, kinds):
        self._rows, self._kinds = data.rows.astype(float), kinds
        if data.metric == "cosine":
            self._rows /= np.linalg.norm(self._rows, axis=1, keepdims=True)
        self._terms = (self._rows**2).sum(axis=1) / 2 * (data.metric == "l2")
        self._kth = {name: self._kth_scores(kind) for name, kind in kinds.items()}

    def recall(self, name, some, ids):
        vectors, kth = self._kinds[name].vectors[some], self._kth[name][some, None]
        scores = self._terms[ids] - np.einsum("ijk,ik->ij", self._rows[ids], vectors)
        return (scores <= kth + 1e-7 * np.abs(kth)).mean()

    def _kth_scores(self, kind):
        parts = []
        for some in np.array_split(np.arange(BATCH), BATCH // 50):
            scores = self._terms - kind.vectors[some] @ self._rows.T
            if kind.examples is not None:
                np.put_along_axis(scores, kind.examples[some], np.inf, axis=1)
            scores.partition(K - 1)
            parts.append(scores[:, K - 1].copy())
        return np.concatenate(parts)


@contextmanager
def copy_of(directory):
    """A directory whose indexes have met only the queries that the original's have."""

    def link_or_copy(source, target):
        (os.link if Path(source).parent.name == "segments" else shutil.copy2)(source, target)

    with tempfile.TemporaryDirectory() as parent:
        yield shutil.copytree(directory, Path(parent) / "data", copy_function=link_or_copy)


def one_by_one(shop, kind, some, **options):
    """The ids, and the mean microseconds of a call."""
    found = []
    times = latencies(lambda number: found.append(kind.ask(shop, [number], **options)), some)
    return np.concatenate(found), times.mean()


def among_others(shop, kind, some, usual, target):
    """The ids of some queries, each of which follows 99 held-out ones."""
    rng, found = np.random.default_rng(0), []
    for number in some:
        shop.search(usual[rng.integers(len(usual), size=99)], K, recall=target)
        found.append(kind.ask(shop, [number], recall=target))
    return np.concatenate(found)


def warm_up(shop, queries, targets=(None,)):
    for _ in range(12):
        for target in targets:
            shop.search(queries, K, recall=target)
        time.sleep(0.5)


def measure_kind(name, kind, oracle, data, fresh, warm):
    """The least margin over the targets in each situation, and some costs at 0.95."""
    first, later = np.split(np.arange(2 * FIRST_CALLS), 2)
    everything, minority = np.arange(BATCH), np.arange(BATCH - MINORITY, BATCH)
    margins, costs = {}, {}

    def record(situation, some, target, ids, cost=None):
        margin = oracle.recall(name, some, ids) - target
        margins[situation] = min(margins.get(situation, 1), margin)
        if target == 0.95:
            costs[situation] = cost

    with copy_of(fresh) as directory:
        for situation, some in (("first", first), ("reopened", later)):
            with nearkin.open(directory) as db:
                for target in TARGETS:
                    found = one_by_one(db.collection(data.name), kind, some, recall=target)
                    record(situation, some, target, *found)
    with copy_of(fresh) as directory, nearkin.open(directory) as db:
        for target in TARGETS if kind.examples is None else ():
            start = time.perf_counter()
            ids = kind.ask(db.collection(data.name), everything, recall=target)
            record("batch", everything, target, ids, (time.perf_counter() - start) / BATCH * 1e6)
    with copy_of(warm) as directory, nearkin.open(directory) as db:
        for target in TARGETS:
            ids = among_others(db.collection(data.name), kind, minority, data.queries, target)
            record("minority", minority, target, ids)
    return [
        name,
        *(
            f"{margins[own]:+.3f}" if own in margins else ""
            for own in ("first", "batch", "reopened", "minority")
        ),
        *(f"{costs[own]:,.0f}" if own in costs else "" for own in ("first", "reopened", "batch")),
    ]


def measure_recall(data, kinds, oracle, state):
    with tempfile.TemporaryDirectory() as fresh:
        with nearkin.open(fresh) as db:
            shop, users = loaded(db, data, index=STATES[state]), kinds["user means, search"].vectors
            shop.optimize()
            db.create_collection("users", users.shape[1], metric=data.metric).add(users)
            index, held_out = shop.info().index, kinds["held-out rows"]
            lone = one_by_one(shop, held_out, range(30), exact=True)[1]
            batch = seconds(lambda: shop.search(held_out.vectors, exact=True)) / BATCH * 1e6
        print(
            f"\n{data.name}, {state} ({index}). Exact: {lone:,.0f} µs alone, {batch:,.0f} batched"
        )
        with copy_of(fresh) as warm:
            with nearkin.open(warm) as db:
                warm_up(db.collection(data.name), data.queries, TARGETS)
            header = ["queries", "margin: first calls", "first batch", "reopened", "1% of traffic"]
            header += ["µs: first calls", "reopened", "first batch"]
            rows = (measure_kind(*pair, oracle, data, fresh, warm) for pair in kinds.items())
            print_table(header, rows)


def measure_throughput(data, baseline):
    """Held-out rows through this code's server and another checkout's, in turn."""
    paths = os.pathsep.join(str(baseline.resolve() / part) for part in ("client", "server"))
    environments = {"this": None, "baseline": os.environ | {"PYTHONPATH": paths}}
    for state, index in STATES.items():
        with ExitStack() as stack:
            shops = {}
            for name, environment in environments.items():
                db = stack.enter_context(served(env=environment))[1]
                shops[name] = loaded(db, data, index=index)
                shops[name].optimize()
                warm_up(shops[name], data.queries)

            def batch_rate(shop):
                return lambda: len(data.queries) / seconds(lambda: shop.search(data.queries))

            def lone_rate(shop):
                return lambda: 1e6 / latencies(shop.search, data.queries[:500]).mean()

            row = [data.name, ", ".join(shop.info().index for shop in shops.values()), state]
            for rate in (batch_rate, lone_rate):
                rates = in_turn({name: rate(shop) for name, shop in shops.items()}, 15)
                ours, theirs = map(np.median, rates.values())
                row += [f"{ours:,.0f}", f"{ours / theirs:.2f}"]
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=list(datasets.OTHER_DATA))
    parser.add_argument("--states", nargs="*", default=list(STATES))
    parser.add_argument("--baseline", type=Path, help="Only compare speed with this checkout.")
    arguments = parser.parse_args()
    sets = map(datasets.load, arguments.data)
    if arguments.baseline:
        header = ["data", "indexes", "state", "batch, queries/s", "ratio", "lone, calls/s", "ratio"]
        rows = (row for data in sets for row in measure_throughput(data, arguments.baseline))
        print_table(header, rows)
        return
    for data in sets:
        kinds = kinds_of(data)
        oracle = Oracle(data, kinds)
        for state in arguments.states:
            measure_recall(data, kinds, oracle, state)


if __name__ == "__main__":
    main()
