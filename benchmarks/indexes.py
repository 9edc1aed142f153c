"""Recall on held-out queries at each target and k, and `auto` beside each named kind of index."""

import argparse

import numpy as np

import nearkin
from benchmarks import datasets
from benchmarks.common import Truth, in_turn, loaded, print_table, seconds

TARGETS, KS = (0.9, 0.95, 0.99), (1, 10, 100)


def shortfall(collection, data, truth):
    """The least margin of recall over its target."""
    return min(
        truth.recall(collection.search(data.queries, k, recall=target).ids, k) - target
        for target in TARGETS
        for k in KS
    )


def measure(data):
    data.queries = data.queries[:2000]
    truth = Truth(data)
    kinds = ["flat", "ivf", "kdtree" if data.rows.shape[1] <= 8 else "hnsw"]
    with nearkin.open() as db:
        collections = {"auto": loaded(db, data, "auto")}
        margins = [shortfall(collections["auto"], data, truth)]
        collections["auto"].optimize()
        margins.append(shortfall(collections["auto"], data, truth))
        collections |= {kind: loaded(db, data, kind, index=kind) for kind in kinds}
        margins.append(min(shortfall(collections[kind], data, truth) for kind in kinds[1:]))

        def rate(kind):
            queries = data.queries[: 500 if kind == "flat" else None]
            return lambda: len(queries) / seconds(lambda: collections[kind].search(queries))

        rates = {k: np.median(r) for k, r in in_turn({k: rate(k) for k in collections}, 7).items()}
        winner = collections["auto"].info().index
    best = max(kinds, key=rates.get)
    shape = f"{len(data.rows):,} by {data.rows.shape[1]}, {data.metric}"
    speeds = [f"{winner}, {rates['auto']:,.0f}", f"{best}, {rates[best]:,.0f}"]
    return [data.name, shape, *(f"{margin:+.3f}" for margin in margins), *speeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=list(datasets.BUILDERS))
    header = ["data", "shape", "margin: quick", "optimized", "named"]
    header += ["auto, queries/s", "best named, queries/s"]
    print_table(header, (measure(datasets.load(name)) for name in parser.parse_args().data))


if __name__ == "__main__":
    main()
