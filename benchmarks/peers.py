"""Measure nearkin and its peers in one run, each at the least effort that reaches the recall.

It needs the `bench` extra, and redis-server, initdb and postgres (with pgvector) on the PATH.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.common import Truth, in_turn, print_table, seconds, spread
from benchmarks.systems import SYSTEMS, K, Nearkin

RECALL = 0.95
CALLERS = 32
#: Each measurement gets about this long.
SECONDS = 0.6


class Entrant:
    """A system at one filter, with the least effort that reaches the recall."""

    def __init__(self, system, queries, truth, below=None):
        self.system, self.below = system, below
        self.curve = []
        self.effort = None
        for effort in system.efforts:
            # A slow system gets fewer queries.
            each = seconds(lambda: system.batch(queries[:32], effort, below)) / 32  # noqa: B023
            some = queries[: max(int(4 * SECONDS / each), 200)]
            start = time.perf_counter()
            found = system.batch(some, effort, below)
            rate = len(some) / (time.perf_counter() - start)
            recall = truth.recall(found, K)
            self.curve.append((recall, rate))
            # nearkin is given the target, and not the knob that happens to suffice.
            stated = not isinstance(system, Nearkin) or effort >= RECALL
            if self.effort is None and recall >= RECALL and stated:
                self.effort, self.recall, self.queries = effort, recall, some
            if self.effort is not None and (below or recall > 0.985 or effort == 200):
                break

    def batch_rate(self):
        return len(self.queries) / seconds(
            lambda: self.system.batch(self.queries, self.effort, self.below)
        )

    def latency(self):
        search, times = self.system.searcher(self.effort, self.below), []
        end = time.perf_counter() + SECONDS
        for query in self.queries:
            start = time.perf_counter()
            search(query)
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
    if loads:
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


def compare_votes(entrant, repeats):
    collection, queries = entrant.system.collection, entrant.queries
    works = {
        call: lambda call=call: (
            len(queries) / seconds(lambda: getattr(collection, call)(queries, K))
        )
        for call in ("search", "classify")
    }
    rates = in_turn(works, 4 * repeats)
    print_table(["nearkin", "batch, queries/s"], [[call, spread(r)] for call, r in rates.items()])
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
    parser.add_argument("--load-only", action="store_true")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    data = datasets.load(options.data)
    sample_keys = np.random.default_rng(0).integers(10_000, size=len(data.rows))
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        systems, loads = {}, {}
        for name in options.systems:
            if name != "Redis" or data.metric == "cosine":
                system = systems[name] = SYSTEMS[name](Path(tempfile.mkdtemp(dir=root)), stack)
                loads[name] = seconds(lambda: system.load(data, sample_keys))  # noqa: B023
                print(f"{name} loaded {data.name} in {loads[name]:.1f} s", flush=True)
                if options.load_only:
                    stack.close()
                else:
                    system.settle()
        if options.load_only:
            return
        if "Redis" in systems:
            systems["Redis, NOTHREAD"] = systems["Redis"].without_threads()
        truth = Truth(data)
        entrants = {name: Entrant(system, data.queries, truth) for name, system in systems.items()}
        compare(entrants, options.repeats, loads)
        if "nearkin" in entrants:
            compare_votes(entrants["nearkin"], options.repeats)
        if options.plot:
            plot(entrants, f"{data.name}: {len(data.rows):,} rows", options.plot)
        for share in options.filters:
            below = round(share * 10_000)
            truth = Truth(data, sample_keys < below)
            print(f"\nA filter that matches {share:.0%} of the rows:")
            servers = {name: s for name, s in systems.items() if s.is_server}
            compare(
                {name: Entrant(s, data.queries, truth, below) for name, s in servers.items()}, 3
            )


if __name__ == "__main__":
    main()
