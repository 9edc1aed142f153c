"""The recall and cost of boosted searches, and `recommend_batch` against a loop of `recommend`.

    python -m benchmarks.boosts [--directory DIR] [--quick] [--only boosts|batch]

It runs on wordnet. DIR is a data directory that has that collection, and is left as it is.
"""

import argparse
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

import nearkin
from benchmarks import common, datasets
from nearkin import col
from nearkin_server.cli.launch import ServerProcess

K = 10
STORES = 1000
HALF_LIFE = timedelta(days=30)


@contextmanager
def catalogue(data, directory, cells):
    """A directory in which the data set is indexed, and has these fields."""
    with common.copy_of(directory) if directory else tempfile.TemporaryDirectory() as path:
        with nearkin.open(path) as db:
            if not directory:
                common.loaded(db, data).optimize()
            db.collection(data.name).update(np.arange(len(data.rows)), metadata=cells)
        yield Path(path)


def random_cells(rng, data, now):
    count = len(data.rows)
    ages = (rng.exponential(180 * 86400, count) * 1e6).astype("m8[us]")
    return {
        "rating": rng.random(count),
        "sales": np.floor(rng.pareto(1, count)),
        "promoted": rng.random(count) < 0.001,
        "added": np.datetime64(now.replace(tzinfo=None)) - ages,
        "price": rng.uniform(1, 100, count),
        "store": rng.integers(STORES, size=count),
        # Rows of one category lie together, as they do in a real catalogue.
        "category": (data.rows @ data.rows[rng.choice(count, 40)].T).argmax(axis=1),
    }


def cosine_distances(data, queries):
    rows, queries = (
        own / np.linalg.norm(own, axis=1, keepdims=True)
        for own in (data.rows.astype(float), queries.astype(float))
    )
    return 1 - queries @ rows.T


def recall(found, scores):
    kth = np.partition(scores, K - 1)[:, K - 1 : K]
    return (np.take_along_axis(scores, np.asarray(found), axis=1) <= kth + 1e-6).mean()


def boost_cases(cells, now):
    """For each: a function that makes the boost anew, as a service would, and its values."""
    ages = (np.datetime64(now.replace(tzinfo=None)) - cells["added"]) / np.timedelta64(HALF_LIFE)
    rating, sales = cells["rating"], cells["sales"]

    def fresh():
        return col("added").decay(datetime.now(UTC), HALF_LIFE)

    return {
        "Small: uniform up to 0.2": (lambda: 0.2 * col("rating"), 0.2 * rating),
        "Uniform up to 1": (lambda: col("rating"), rating),
        "Decay up to 1, from a new `now`": (fresh, 0.5**ages),
        "Sales, that decay and a filter: about 1": (
            lambda: 0.05 * col("sales").log1p() + 0.4 * fresh() + 0.2 * (col("rating") > 0.3),
            0.05 * np.log1p(sales) + 0.4 * 0.5**ages + 0.2 * (rating > 0.3),
        ),
        "1 for 5 of 40 clusters": (lambda: col("category") < 5, cells["category"] < 5),
        "Large: uniform up to 5": (lambda: 5 * col("rating"), 5 * rating),
        "Very large: uniform up to 100": (lambda: 100 * col("rating"), 100 * rating),
        "Rare: 4 for one row in 1,000": (lambda: 4 * col("promoted"), 4 * cells["promoted"]),
        "Heavy-tailed: Pareto sales": (lambda: 1e-3 * col("sales"), 1e-3 * sales),
        "Their logarithm": (lambda: 0.3 * col("sales").log1p(), 0.3 * np.log1p(sales)),
    }


def boost_rows(shop, data, cells, now, count):
    """Recall counts from the first call. The times are of a later round, beside plain searches."""
    queries = data.queries[:count]
    distances = cosine_distances(data, queries)
    spread = float(np.ptp(np.partition(distances, K)[:, :K], axis=1).mean())
    for name, (make, values) in boost_cases(cells, now).items():
        found, together, plain, boosted = measure(shop, queries, make, spread)
        recalls = [f"{recall(own, distances - spread * values):.3f}" for own in (found, together)]
        yield name, *recalls, f"{plain:,.0f}", f"{boosted:,.0f}", f"{boosted / plain:.1f}"


def measure(shop, queries, make, spread):
    calls = {
        "plain": lambda query: shop.search(query).ids,
        "boosted": lambda query: shop.search(query, boost=spread * make()).ids,
    }
    found = [calls["boosted"](query)[0] for query in queries]
    works = {name: partial(common.latencies, call, queries) for name, call in calls.items()}
    return found, calls["boosted"](queries), *map(np.median, common.in_turn(works, 2).values())


def filter_cases(cells, rng, users):
    """For each: a function from a user to their filter, and one to the rows that it matches."""
    budgets, avoided = rng.uniform(30, 100, users), rng.integers(40, size=(users, 3))
    stores = rng.integers(STORES, size=users)
    return {
        "A budget, and 3 categories to avoid": (
            lambda user: (col("price") <= budgets[user]) & ~col("category").isin(avoided[user]),
            lambda user: (
                (cells["price"] <= budgets[user]) & ~np.isin(cells["category"], avoided[user])
            ),
        ),
        f"One of {STORES:,} stores": (
            lambda user: col("store") == stores[user],
            lambda user: cells["store"] == stores[user],
        ),
    }


def batch_rows(shop, data, cells, rng, users, looped):
    """Each user likes 20 rows of one neighbourhood, and has seen 20 more there and 180 others."""
    count, judged = len(data.rows), min(looped, 200)
    near = rng.permuted(shop.search(data.rows[rng.integers(count, size=users)], k=100).ids, axis=1)
    likes = near[:, :20].tolist()
    seen = np.concatenate([near[:, 20:40], rng.integers(count, size=(users, 180))], axis=1)
    matrix = sparse.csr_array((np.ones(seen.size), seen.ravel(), np.arange(users + 1) * 200))
    liked = data.rows[likes[:judged]]
    scores = cosine_distances(data, (liked / np.linalg.norm(liked, axis=2)[..., None]).mean(axis=1))
    np.put_along_axis(scores, np.c_[near[:judged, :20], seen[:judged]], np.inf, axis=1)

    def loop(filter_of):
        return [
            shop.recommend(likes[user], where=filter_of(user), exclude=seen[user]).ids[0]
            for user in range(looped)
        ]

    def batch(filter_of):
        where = list(map(filter_of, range(users)))
        return shop.recommend_batch(likes, where=where, exclude=matrix).ids

    for name, (filter_of, rows_of) in filter_cases(cells, rng, users).items():
        truth = np.where(list(map(rows_of, range(judged))), scores, np.inf)
        recalls = [f"{recall(work(filter_of)[:judged], truth):.3f}" for work in (loop, batch)]
        works = {work: partial(common.seconds, partial(work, filter_of)) for work in (loop, batch)}
        times = common.in_turn(works, 3)
        # The loop counts at its best, since an index is slow to earn its trust from lone calls.
        looping, batched = looped / times[loop].min(), users / times[batch]
        ratio = f"{np.median(batched) / looping:.1f}"
        yield name, *recalls, f"{looping:,.0f}", common.spread(batched), ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", choices=["boosts", "batch"])
    options = parser.parse_args()
    data, rng, now = datasets.load("wordnet"), np.random.default_rng(0), datetime.now(UTC)
    cells = random_cells(rng, data, now)
    queries, users, looped = (50, 1000, 50) if options.quick else (400, 10_000, 1000)

    def print_boosts(where, db):
        shop = db.collection(data.name)
        print(f"\n{where}, with a target of {shop.info().recall}. Boosts are in units of the mean")
        print("spread of the ten nearest distances.")
        header = ["Boost", "Recall alone", "In a batch", "Plain p50, µs", "Boosted", "Ratio"]
        common.print_table(header, boost_rows(shop, data, cells, now, queries))

    with catalogue(data, options.directory, cells) as path:
        if options.only != "batch":
            with nearkin.open(path) as db:
                print_boosts("In process", db)
        with ServerProcess(path) as server, nearkin.Client(server.address) as db:
            if options.only != "batch":
                print_boosts("Through the server", db)
            if options.only != "boosts":
                rows = batch_rows(db.collection(data.name), data, cells, rng, users, looped)
                print(f"\nUsers a second through the server, for {users:,} of them.")
                header = ["Each one's filter", "Loop's recall", "Batch's", "Loop", "Batch", "Ratio"]
                common.print_table(header, rows)


if __name__ == "__main__":
    main()
