"""Recall for each kind of query from its first call, what each costs, and the warm throughput."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nearkin
from benchmarks import datasets
from benchmarks.common import copy_of, in_turn, latencies, loaded, print_table, seconds
from nearkin_server.cli.launch import ServerProcess

K = 10
TARGETS = (0.9, 0.95, 0.99)
FIRST_CALLS, BATCH, MINORITY = 300, 1000, 300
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


def one_by_one(shop, kind, some, **options):
    return np.concatenate([kind.ask(shop, [number], **options) for number in some])


def among_others(shop, kind, some, usual, target):
    """The ids of some queries, each of which follows 99 held-out ones."""
    rng, found = np.random.default_rng(0), []
    for number in some:
        shop.search(usual[rng.integers(len(usual), size=99)], K, recall=target)
        found.append(kind.ask(shop, [number], recall=target))
    return np.concatenate(found)


def warm_up(shop, queries, targets=(None,)):
    for _ in range(24):
        for target in targets:
            shop.search(queries, K, recall=target)
        time.sleep(0.2)


def built(root, data, state, environment=None):
    """A directory with the data in one state, which no query has met. It is built only once."""
    directory = root / f"{data.name}-{state}{'-baseline' if environment else ''}"
    if not directory.exists():
        draft = Path(tempfile.mkdtemp(dir=root))
        with ServerProcess(draft, env=environment) as server, nearkin.Client(server.address) as db:
            loaded(db, data, index=STATES[state]).optimize()
        draft.rename(directory)
    return directory


@contextmanager
def with_users(directory, data, kinds):
    with copy_of(directory) as copy:
        with nearkin.open(copy) as db:
            users = kinds["user means, search"].vectors
            db.create_collection("users", users.shape[1], metric=data.metric).add(users)
            print(f"\n{directory.name}: {db.collection(data.name).info().index_reason}")
        yield copy


def margins(name, kind, oracle, data, fresh, warm):
    """The least margin of recall over its target, in each situation."""
    first, later = np.split(np.arange(2 * FIRST_CALLS), 2)
    everything, minority = np.arange(BATCH), np.arange(BATCH - MINORITY, BATCH)

    def least(directory, some, ask):
        with nearkin.open(directory) as db:
            found = {target: ask(db.collection(data.name), some, target) for target in TARGETS}
        return f"{min(oracle.recall(name, some, ids) - own for own, ids in found.items()):+.3f}"

    def alone(shop, some, target):
        return one_by_one(shop, kind, some, recall=target)

    def together(shop, some, target):
        return kind.ask(shop, some, recall=target)

    def rarely(shop, some, target):
        return among_others(shop, kind, some, data.queries, target)

    with copy_of(fresh) as directory:
        row = [name, least(directory, first, alone), least(directory, later, alone)]
    with copy_of(fresh) as directory:
        row.append(least(directory, everything, together) if kind.examples is None else "")
    with copy_of(warm) as directory:
        return [*row, least(directory, minority, rarely)]


def measure_recall(data, root, states):
    kinds = kinds_of(data)
    oracle = Oracle(data, kinds)
    for state in states:
        with with_users(built(root, data, state), data, kinds) as fresh, copy_of(fresh) as warm:
            with nearkin.open(warm) as db:
                warm_up(db.collection(data.name), data.queries, TARGETS)
            header = ["margin", "first calls", "reopened", "first batch", "1% of traffic"]
            print_table(header, (margins(*own, oracle, data, fresh, warm) for own in kinds.items()))


def costs(name, kind, data, fresh, **options):
    """The mean microseconds of a query: in the first lone calls and batch, and in the next."""
    count = 10 if options else FIRST_CALLS
    with copy_of(fresh) as directory, nearkin.open(directory) as db:
        shop = db.collection(data.name)
        row = [
            seconds(partial(one_by_one, shop, kind, some, **options)) / count
            for some in np.split(np.arange(2 * count), 2)
        ]
    with copy_of(fresh) as directory, nearkin.open(directory) as db:
        shop = db.collection(data.name)
        for some in np.split(np.arange(BATCH), 2) if kind.examples is None else ():
            row.append(seconds(partial(kind.ask, shop, some, **options)) / len(some))
    return [name, *(f"{own * 1e6:,.0f}" for own in row), *[""] * (4 - len(row))]


def measure_costs(data, root, states):
    kinds = kinds_of(data)
    for state in states:
        with with_users(built(root, data, state), data, kinds) as fresh:
            rows = [costs(*own, data, fresh) for own in kinds.items()]
            rows.append(costs("exact search", kinds["held-out rows"], data, fresh, exact=True))
        print_table(["µs a query", "first calls", "next calls", "first batch", "next batch"], rows)


def measure_throughput(data, root, states, baseline):
    """Held-out rows through this code's server and another checkout's, in turn."""
    paths = os.pathsep.join(str(baseline.resolve() / part) for part in ("client", "server"))
    environments = {"this": None, "baseline": os.environ | {"PYTHONPATH": paths}}

    def batch_rate(shop):
        return len(data.queries) / seconds(lambda: shop.search(data.queries))

    def lone_rate(shop):
        return 1e6 / latencies(shop.search, data.queries[:500]).mean()

    for state in states:
        with ExitStack() as stack:
            shops = {}
            for name, environment in environments.items():
                directory = stack.enter_context(copy_of(built(root, data, state, environment)))
                server = stack.enter_context(ServerProcess(directory, env=environment))
                db = stack.enter_context(nearkin.Client(server.address))
                shops[name] = db.collection(data.name)
                warm_up(shops[name], data.queries)
            row = [data.name, state, ", ".join(shop.info().index for shop in shops.values())]
            for rate in (batch_rate, lone_rate):
                rates = in_turn({name: partial(rate, shop) for name, shop in shops.items()}, 15)
                ours, theirs = map(np.median, rates.values())
                row += [f"{ours:,.0f}", f"{ours / theirs:.2f}"]
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=list(datasets.OTHER_DATA))
    parser.add_argument("--states", nargs="*", default=list(STATES))
    parser.add_argument("--costs", action="store_true", help="Time each kind of query instead.")
    parser.add_argument("--baseline", type=Path, help="Compare speed with this checkout instead.")
    parser.add_argument("--keep", type=Path, help="Keep the built indexes here, for later runs.")
    arguments = parser.parse_args()
    sets, states = map(datasets.load, arguments.data), arguments.states
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.keep or Path(temporary)
        root.mkdir(exist_ok=True)
        if baseline := arguments.baseline:
            header = ["data", "state", "indexes", "batch, queries/s", "ratio", "lone, calls/s"]
            rows = (row for own in sets for row in measure_throughput(own, root, states, baseline))
            print_table([*header, "ratio"], rows)
        else:
            for data in sets:
                (measure_costs if arguments.costs else measure_recall)(data, root, states)


if __name__ == "__main__":
    main()
