"""Choosing the indexes of a segment: quickly by rule, or by a measured contest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from nearkin._schema import Settings
from nearkin.errors import InvalidArgument
from nearkin_server.index.exact import Flat, KdTree
from nearkin_server.index.graphs import Hnsw, Pipnn, Symphony
from nearkin_server.index.ivf import Ivf
from nearkin_server.index.kinds import Index
from nearkin_server.index.searcher import Searcher, Target
from nearkin_server.index.tuned import Tuned
from nearkin_server.index.tuning import LEAST_ROWS, Bench, stretch_for, timed
from nearkin_server.index.vectors import Allowed, Queries, Vectors

KINDS: dict[str, type[Index]] = {kind.kind: kind for kind in (Ivf, Hnsw, Pipnn, Symphony)}

#: The k that indexes are judged at.
USUAL_K = 10
_TREE_DIM = 8
_TREE_CONTEST_DIM = 24
# Up to this many numbers, a scan takes no longer than a call does.
_SCANNED_NUMBERS = 1 << 20
# A candidate that is dearer to build and to hold must be this much faster.
_CLEAR_WIN = 1.05


@dataclass
class Choice:
    #: The kind that serves plain searches, and why.
    kind: str
    reason: str
    #: The approximate indexes to keep.
    tuned: list[Tuned] = field(default_factory=list)

    def searcher(self, vectors: Vectors) -> Searcher:
        flat = Flat(vectors, keep_copy=self.kind == "flat")
        return Searcher(flat, KdTree(vectors) if self.kind == "kdtree" else None, self.tuned)


def check_pair(settings: Settings) -> None:
    if settings.index == "kdtree" and settings.metric == "dot":
        raise InvalidArgument('index="kdtree" needs a true distance, which "dot" is not')
    if settings.index in KINDS and settings.metric not in KINDS[settings.index].metrics:
        raise InvalidArgument(
            f'index="{settings.index}" cannot serve metric="{settings.metric}"; use "auto"'
        )


def least_indexed_rows(settings: Settings) -> float:
    """The size from which a segment gets an index."""
    if _takes_tree(settings):
        return LEAST_ROWS
    if settings.index == "flat" or settings.recall >= 1:
        return math.inf
    if settings.index == "auto":
        return max(LEAST_ROWS, min(_SCANNED_NUMBERS // settings.dim, 4 * LEAST_ROWS))
    return LEAST_ROWS


def builds_graph(settings: Settings) -> bool:
    return settings.index == "hnsw" or (settings.metric == "l1" and not _takes_tree(settings))


def choose_quickly(vectors: Vectors, settings: Settings, threads: int) -> Choice:
    """The index that was asked for, or the one that a rule picks; failing the target, another."""
    named = settings.index != "auto"
    if _takes_tree(settings):
        return Choice("kdtree", "it was asked for" if named else "a tree suits so few dimensions")
    bench = Bench(vectors, 1000, threads)
    if bench.distinct < LEAST_ROWS:
        return Choice("flat", f"there are only {bench.distinct} distinct vectors")
    reason = (
        "it was asked for" if named else "it is quick to build; optimize() looks for a faster one"
    )
    entries: list[tuple[type[Index], str]] = [(Hnsw, "")] if builds_graph(settings) else []
    if settings.metric in Ivf.metrics:
        entries += [(Ivf, "compact"), (Ivf, "fine")]
    for kind, variant in entries:
        tuned = bench.tune(kind, variant, settings.recall)
        if all(tuned.plan(k, settings.recall) for k in (1, USUAL_K)):
            return Choice(kind.kind, reason, [bench.complete(tuned)])
        if kind is not Ivf:
            reason = f"{kind.kind} could not reach recall {settings.recall:g}"
    return Choice(
        "flat", f"no approximate index could be shown to reach recall {settings.recall:g}"
    )


def hold_contest(
    vectors: Vectors, settings: Settings, threads: int, memory: float, live: Queries | None
) -> Choice:
    """Build each candidate that fits in `memory`, and keep the fastest at the recall target.

    They are timed on the `live` queries if there are any, and else on held-out rows. A winning
    graph keeps the best IVF beside it, for the long reaches that masks call for.
    """
    bench = Bench(vectors, 2000, threads)
    queries = live or bench.queries
    everything = Allowed(vectors.size)

    def seconds_each(choice: Choice) -> float:
        searcher = choice.searcher(vectors)
        stretch = stretch_for(searcher, live, USUAL_K, settings.recall) if live else 1
        target = Target(settings.recall, stretch)
        some = queries.take(slice(1000 if choice.tuned else 128))
        return timed(lambda: searcher.nearest(some, USUAL_K, everything, target, set())) / some.size

    best, least = Choice("flat", ""), math.inf
    ivf, ivf_seconds = [], math.inf
    results = []
    for name, choice in _candidates(bench, settings, memory):
        if isinstance(choice, str):
            results.append(f"{name} {choice}")
            continue
        seconds = seconds_each(choice)
        results.append(f"{name} {seconds * 1e6:,.0f} µs")
        if choice.kind == "ivf" and seconds < ivf_seconds:
            ivf, ivf_seconds = choice.tuned, seconds
        if seconds * _CLEAR_WIN < least:
            best, least = choice, seconds
    kept = best.tuned + (ivf if best.tuned and best.kind != "ivf" else [])
    sample = "live queries" if live else "held-out rows"
    reason = (
        f"the fastest at recall {settings.recall:g}, per query on {sample}: {', '.join(results)}"
    )
    return Choice(best.kind, reason, [bench.complete(tuned) for tuned in kept])


def _takes_tree(settings: Settings) -> bool:
    few = settings.dim <= _TREE_DIM and settings.metric != "dot"
    return settings.index == "kdtree" or (settings.index == "auto" and few)


def _candidates(
    bench: Bench, settings: Settings, memory: float
) -> Iterator[tuple[str, Choice | str]]:
    """Each candidate by name: built and tuned, or why it is out."""
    yield "flat", Choice("flat", "")
    if settings.dim <= _TREE_CONTEST_DIM and settings.metric != "dot":
        yield "kdtree", Choice("kdtree", "")
    if settings.recall >= 1 or bench.distinct < LEAST_ROWS:
        return
    entries: list[tuple[type[Index], str]] = [(Ivf, "compact"), (Ivf, "fine")]
    # Each Faiss graph is tried only where it can win, since a graph is slow to build.
    if settings.metric == "l1" or settings.dim < Symphony.least_dim:
        entries.append((Hnsw, ""))
    else:
        entries.append((Pipnn, ""))
    if settings.dim >= Symphony.least_dim and Symphony.is_available():
        entries.append((Symphony, ""))
    for kind, variant in entries:
        name = f"{kind.kind} {variant}".strip()
        if settings.metric not in kind.metrics:
            continue
        if bench.distinct * kind.row_bytes(settings.dim) > memory:
            yield name, "is over the memory budget"
            continue
        try:
            tuned = bench.tune(kind, variant, settings.recall)
        except (ValueError, RuntimeError) as error:
            yield name, f"could not be built ({error})"
            continue
        reaches = tuned.plan(USUAL_K, settings.recall)
        yield name, Choice(kind.kind, "", [tuned]) if reaches else "missed the target"
