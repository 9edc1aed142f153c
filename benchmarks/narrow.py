"""Narrow types beside float32 on sift, and hamming beside Faiss's own binary indexes.

Throughput is in queries for each second of processor time, at the same measured recall.
"""

import argparse
import math
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import nearkin
from benchmarks import datasets
from benchmarks.common import Truth, in_turn, print_table
from nearkin_server.faiss_loader import faiss

K, RECALL, BITS = 10, 0.95, 256
TARGETS = (0.8, 0.87, 0.92, 0.95, 0.98)
QUERIES, LONE_QUERIES, EXACT_QUERIES = 2000, 1000, 300
# Until an index has evidence on each sort of query, it answers some of them exactly.
WARM_UPS = 20


def load(stack, rows, dim, **settings):
    """A collection of one indexed segment, opened anew from its files; and their directory."""
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    with nearkin.open(directory) as db:
        collection = db.create_collection("rows", dim, **settings)
        collection.upsert(np.arange(len(rows)), rows)
        collection.optimize()
    return stack.enter_context(nearkin.open(directory)).collection("rows"), directory


def searcher(collection, **options):
    return lambda queries: collection.search(queries, K, **options).ids


def around_the_recall(searches, queries, recall_of):
    """Of searches in order of effort, the two on either side of `RECALL`, with their weights."""
    below = None
    for search in searches:
        for _ in range(WARM_UPS):
            search(queries)
        if (recall := recall_of(search(queries))) >= RECALL:
            if below is None:
                raise SystemExit(f"the least effort has a recall of {recall:.3f} already")
            share = (RECALL - below[1]) / (recall - below[1])
            return [(below[0], 1 - share), (search, share)]
        below = search, recall
    raise SystemExit(f"no effort reaches a recall of {RECALL}")


def rates(systems, queries, repeats):
    """For each system's weighted searches: its lone and its batch throughput."""

    def cost(search, batches):
        start = time.process_time()
        for batch in batches:
            search(batch)
        return (time.process_time() - start) / sum(map(len, batches))

    modes = {"lone": list(queries[:LONE_QUERIES, None]), "batch": [queries]}
    works = {
        (mode, search): partial(cost, search, batches)
        for mode, batches in modes.items()
        for searches in systems.values()
        for search, _ in searches
    }
    costs = in_turn(works, repeats)
    return {
        name: np.array(
            [
                math.prod(costs[mode, own].min() ** -weight for own, weight in searches)
                for mode in modes
            ]
        )
        for name, searches in systems.items()
    }


def beside(values, base, unit=1):
    return [f"{own / unit:,.0f} ({own / its:.3f})" for own, its in zip(values, base, strict=True)]


def compare_types(data, repeats):
    truth, sizes, systems = Truth(data), {}, {}
    with ExitStack() as stack:
        for dtype in ("float32", "float16", "uint8"):
            collection, directory = load(
                stack, data.rows, data.rows.shape[1], dtype=dtype, index="ivf"
            )
            searches = (searcher(collection, recall=target) for target in TARGETS)
            systems[dtype] = around_the_recall(searches, data.queries, partial(truth.recall, k=K))
            maps = psutil.Process().memory_maps()
            sizes[dtype] = (
                sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()),
                # A file that is mapped twice takes its memory once.
                sum(
                    Path(own.path).stat().st_size
                    for own in maps
                    if own.path.startswith(str(directory))
                ),
            )
        speeds = rates(systems, data.queries, repeats)
    print_table(
        ["dtype", "disk, MB", "mapped, MB", "lone queries/s", "batch queries/s"],
        (
            [
                own,
                *beside(sizes[own], sizes["float32"], 1e6),
                *beside(speeds[own], speeds["float32"]),
            ]
            for own in systems
        ),
    )


def faiss_searches(kind, rows):
    """Searches of Faiss's index in order of effort. It is built as nearkin builds its own."""
    lists = round(2 * math.sqrt(len(rows)))
    recipe = {"flat": "BFlat", "ivf": f"BIVF{lists}", "hnsw": "BHNSW16"}[kind]
    index, efforts = faiss.index_binary_factory(BITS, recipe), [None]
    steps = np.unique(np.geomspace(1, 1024, 32).astype(int)).tolist()
    if kind == "ivf":
        index.cp.niter, index.cp.min_points_per_centroid = 8, 1
        index.cp.max_points_per_centroid = 32
        index.train(rows)
        faiss.downcast_IndexBinary(index.quantizer).use_heap = False
        efforts = [faiss.SearchParametersIVF(nprobe=step) for step in steps]
    elif kind == "hnsw":
        index.hnsw.efConstruction = 80
        efforts = [faiss.SearchParametersHNSW(efSearch=step) for step in steps]
    index.add(rows)

    def search(effort, queries):
        return index.search(queries, K, params=effort)[1]

    return [partial(search, effort) for effort in efforts]


def compare_bits(data, repeats):
    """The bits are the signs of random projections of sift."""
    planes = np.random.default_rng(0).normal(size=(data.rows.shape[1], BITS)).astype(np.float32)
    centre = data.rows.mean(axis=0)
    rows, queries = (np.packbits((x - centre) @ planes > 0, 1) for x in (data.rows, data.queries))
    kth = faiss.knn_hamming(queries, rows, K)[0][:, -1:]

    def recall_of(ids):
        distances = np.bitwise_count(rows[ids] ^ queries[:, None]).sum(axis=2)
        return ((distances <= kth) & (ids >= 0)).mean()

    def row(kind):
        with ExitStack() as stack:
            collection = load(stack, rows, BITS, metric="hamming", index=kind)[0]
            ours = [searcher(collection, recall=target) for target in (0.5, 0.7, *TARGETS)]
            systems = {"faiss": faiss_searches(kind, rows), "nearkin": ours}
            for name, own in systems.items():
                is_exact = kind == "flat"
                systems[name] = (
                    [(own[0], 1)] if is_exact else around_the_recall(own, queries, recall_of)
                )
            speeds = rates(systems, queries[:EXACT_QUERIES] if kind == "flat" else queries, repeats)
        return [
            kind,
            *(f"{own:,.0f}" for own in speeds["faiss"]),
            *beside(speeds["nearkin"], speeds["faiss"]),
        ]

    header = [f"{BITS} bits", "Faiss, lone", "batch", "nearkin, lone", "batch"]
    print_table(header, map(row, ("flat", "ivf", "hnsw")))


def main():
    parts = {"types": compare_types, "bits": compare_bits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rows", type=int, help="Use only the first rows, as in --rows 50000.")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    data = datasets.load("sift")
    data.rows, data.queries = data.rows[: options.rows], data.queries[:QUERIES]
    faiss.omp_set_num_threads(1)  # Idle threads would add to Faiss's processor time.
    print(f"{len(data.rows):,} rows, k={K}, recall {RECALL}; ratios are in brackets")
    for part in options.parts:
        parts[part](data, options.repeats)


if __name__ == "__main__":
    main()
