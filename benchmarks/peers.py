"""Measure nearkin and its peers in one run, each at the least effort that reaches the recall.

It needs the `bench` extra, and redis-server, initdb and postgres (with pgvector) on the PATH.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.common import Truth, in_turn, latencies, print_table, seconds, spread
from benchmarks.systems import FIRST_LOT, SYSTEMS, K, Lots, Nearkin

RECALL = 0.95
CALLERS = 32
#: Each measurement gets about this long.
SECONDS = 0.4
_NEW_BOUNDS = itertools.count(1)


class Entrant:
    """A system at one filter, with the least effort that reaches the recall."""

    def __init__(self, system, queries, truth, warm_up, lots=None):
        self.system, self.lots, self.warm_up = system, lots, warm_up
        self.curve = []
        self.effort = None
        for effort in system.efforts:
            # A slow system gets fewer queries.
            each = seconds(lambda: system.batch(queries[:32], effort, lots)) / 32  # noqa: B023
            some = queries[: max(int(4 * SECONDS / each), 200)]
            if isinstance(system, Nearkin):  # Its first queries of a kind also gather evidence.
                for _ in range(warm_up if effort == RECALL else 1):
                    system.batch(some := queries, effort, lots)
            start = time.perf_counter()
            found = system.batch(some, effort, lots)
            rate = len(some) / (time.perf_counter() - start)
            recall = truth.recall(found, K)
            self.curve.append((recall, rate))
            # nearkin is given the target, and not the knob that happens to suffice.
            stated = not isinstance(system, Nearkin) or effort >= RECALL
            if self.effort is None and recall >= RECALL and stated:
                self.effort, self.recall, self.queries = effort, recall, some
            if self.effort is not None and (lots or recall > 0.985 or effort == 200):
                break

    def new_filter(self):
        """One that no system has seen, and that keeps the same rows."""
        return self.lots and self.lots._replace(low=next(_NEW_BOUNDS))

    def batch_rate(self):
        lots = self.new_filter()
        return len(self.queries) / seconds(
            lambda: self.system.batch(self.queries, self.effort, lots)
        )

    def latency(self, new_filters=False):
        search, times = self.system.searcher(self.effort), []
        end = time.perf_counter() + SECONDS
        for query in self.queries:
            lots = self.new_filter() if new_filters else self.lots
            start = time.perf_counter()
            search(query, lots)
            times.append(time.perf_counter() - start)
            if start > end:
                break
        return np.median(times) * 1e6

    async def concurrently(self, callers):
        """The median latency and the throughput of asyncio callers that send single queries."""
        async with AsyncExitStack() as stack:
            search, times = await self.system.async_searcher(self.effort, stack), []

            async def caller(queries):
                for query in queries:
                    start = time.perf_counter()
                    await search(query)
                    times.append(time.perf_counter() - start)

            await asyncio.gather(*(search(query) for query in self.queries[:callers]))
            work = np.concatenate([self.queries] * (1 if callers == 1 else 4))
            start = time.perf_counter()
            await asyncio.gather(*map(caller, np.array_split(work, callers)))
            return np.median(times) * 1e6, len(work) / (time.perf_counter() - start)


def compare(entrants, repeats, loads=None):
    reaching = {name: e for name, e in entrants.items() if e.effort is not None}
    columns = {
        "batch, queries/s": {name: e.batch_rate for name, e in reaching.items()},
        "one query, p50 µs": {name: e.latency for name, e in reaching.items()},
    }
    if not loads:
        columns["with a new filter each, p50 µs"] = {
            name: partial(e.latency, new_filters=True) for name, e in reaching.items()
        }
    else:
        awaited = {name: e for name, e in reaching.items() if e.system.async_searcher}
        for title, callers, part in (
            ("asyncio, p50 µs", 1, 0),
            ("32 callers, queries/s", CALLERS, 1),
        ):
            columns[title] = {
                name: lambda e=e, n=callers, part=part: asyncio.run(e.concurrently(n))[part]
                for name, e in awaited.items()
            }
    results = [in_turn(works, repeats) for works in columns.values()]
    rows = []
    for name, entrant in entrants.items():
        best = max(recall for recall, _ in entrant.curve)
        row = [name, f"{entrant.recall:.3f}" if name in reaching else f"at most {best:.3f}"]
        row += [spread(result[name]) if name in result else "" for result in results]
        rows.append(row + ([f"{loads[name]:.1f}" if name in loads else ""] if loads else []))
    print_table(["", "recall", *columns, *(["load, s"] if loads else [])], rows)


def compare_calls(entrant, repeats):
    """nearkin's other reads beside its search."""
    collection, queries = entrant.system.collection, entrant.queries
    ids = np.random.default_rng(0).integers(collection.count(), size=len(queries))
    calls = {
        "search": (lambda some: collection.search(some, K).ids, queries),
        "classify": (lambda some: collection.classify(some, k=K).labels, queries),
        "similar": (lambda some: collection.similar(some, K).ids, ids.tolist()),
    }

    def batch_rate(call, arguments):
        return len(arguments) / seconds(lambda: call(arguments))

    def latency(call, arguments):
        return np.median(latencies(call, arguments))

    for call, arguments in calls.values():
        for _ in range(entrant.warm_up - 1):
            call(arguments)
    columns = [
        in_turn({name: partial(measure, *own) for name, own in calls.items()}, 2 * repeats)
        for measure in (batch_rate, latency)
    ]
    rows = [[name, *(spread(column[name]) for column in columns)] for name in calls]
    print_table(["nearkin", "batch, queries/s", "one call, p50 µs"], rows)
    print("\n" + collection.info().index_reason)


def plot(entrants, title, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for name, entrant in entrants.items():
        axes.plot(
            *zip(*entrant.curve, strict=True),
            "o-" if entrant.system.is_server else "o--",
            label=name,
            markersize=4,
        )
    axes.set(xlabel=f"measured recall at k={K}", ylabel="queries a second, in batches")
    axes.set(yscale="log", xlim=(0.8, 1.005), title=title)
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper", title="dashed: in-process")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="wordnet", choices=["wordnet", "fashion", "sift"])
    parser.add_argument("--systems", nargs="+", default=list(SYSTEMS), choices=SYSTEMS)
    parser.add_argument("--filters", nargs="*", type=float, default=[0.01, 0.1, 0.5])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--warm-up", type=int, default=20, help="untimed batches for nearkin")
    parser.add_argument("--load-only", action="store_true")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    data = datasets.load(options.data)
    enter = partial(Entrant, queries=data.queries, warm_up=options.warm_up)
    lots = FIRST_LOT + np.random.default_rng(0).integers(10_000, size=len(data.rows))
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        systems, loads = {}, {}
        for name in options.systems:
            if name != "Redis" or data.metric == "cosine":
                system = systems[name] = SYSTEMS[name](Path(tempfile.mkdtemp(dir=root)), stack)
                loads[name] = seconds(partial(system.load, data, lots))
                print(f"{name} loaded {data.name} in {loads[name]:.1f} s", flush=True)
                if options.load_only:
                    stack.close()
                else:
                    systems |= {f"{name}, {how}": own for how, own in system.variants().items()}
        if options.load_only:
            return
        truth = Truth(data)
        entrants = {name: enter(s, truth=truth) for name, s in systems.items() if s.plain}
        compare(entrants, options.repeats, loads)
        if "nearkin" in entrants:
            compare_calls(entrants["nearkin"], options.repeats)
        if options.plot:
            plot(entrants, f"{data.name}: {len(data.rows):,} rows", options.plot)
        for share in options.filters:
            kept = Lots(0, FIRST_LOT + round(share * 10_000))
            truth = Truth(data, lots < kept.high)
            print(f"\nA filter that matches {share:.0%} of the rows:")
            filtering = {name: s for name, s in systems.items() if s.filtered}
            compare({name: enter(s, truth=truth, lots=kept) for name, s in filtering.items()}, 3)


if __name__ == "__main__":
    main()
