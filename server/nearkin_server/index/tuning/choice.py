"""Choosing the indexes of a segment: quickly by rule, or by measuring the candidates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from nearkin.core.schema import Settings
from nearkin.core.vectors import Floats
from nearkin.errors import InvalidArgument
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.calibrated import CalibratedIndex, Family
from nearkin_server.index.exact import Flat, KdTree
from nearkin_server.index.graphs import Hnsw, Pipnn, Symphony
from nearkin_server.index.ivf import Ivf
from nearkin_server.index.kinds import Index
from nearkin_server.index.searcher import USUAL_K, Goal, Searcher
from nearkin_server.index.tuning.calibration import LEAST_ROWS, Calibrator, timed, usual_effort
from nearkin_server.index.tuning.plans import Demand
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Vectors

KINDS: dict[str, type[Index]] = {kind.kind: kind for kind in (Ivf, Hnsw, Pipnn, Symphony)}

_TREE_DIM = 8
_TREE_AUTOTUNE_DIM = 24
# Up to this many numbers, a scan takes no longer than a call does.
_SCANNED_NUMBERS = 1 << 20
# A candidate that is dearer to build and to hold must be this much faster.
_CLEAR_WIN = 1.05
# From this many on, remembered queries say more about the traffic than held-out rows do.
_TELLING_QUERIES = 256


@dataclass
class Choice:
    """The indexes that a segment gets."""

    #: The kind that serves plain searches, and why.
    kind: str
    reason: str
    #: The approximate indexes to keep.
    indexes: list[CalibratedIndex] = field(default_factory=list)

    def searcher(self, vectors: Vectors) -> Searcher:
        flat = Flat(vectors, keep_copy=self.kind == "flat")
        return Searcher(flat, KdTree(vectors) if self.kind == "kdtree" else None, self.indexes)


def check_pair(settings: Settings) -> None:
    metric = METRICS[settings.metric]
    if settings.index == "kdtree" and not metric.is_distance:
        raise InvalidArgument(f'index="kdtree" needs a true distance, which "{metric.name}" is not')
    if settings.index in KINDS and not _serves(KINDS[settings.index], settings):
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
    return settings.index == "hnsw" or not (_serves(Ivf, settings) or _takes_tree(settings))


def choose_quickly(
    vectors: Vectors, settings: Settings, threads: int, remembered: Floats | None = None
) -> Choice:
    """The index that was asked for, or the one that a rule picks; failing the target, another."""
    named = settings.index != "auto"
    if _takes_tree(settings):
        return Choice("kdtree", "it was asked for" if named else "a tree suits so few dimensions")
    calibrator = Calibrator(vectors, 1000, threads, remembered)
    if calibrator.distinct < LEAST_ROWS:
        return Choice("flat", f"there are only {calibrator.distinct} distinct vectors")
    reason = (
        "it was asked for" if named else "it is quick to build; optimize() looks for a faster one"
    )
    entries: list[tuple[type[Index], str]] = [(Hnsw, "")] if builds_graph(settings) else []
    if _serves(Ivf, settings):
        entries += [(Ivf, "compact"), (Ivf, "fine")]
    for kind, variant in entries:
        index = calibrator.calibrate(kind, variant, settings.recall)
        if _reaches(index, settings.recall):
            return Choice(kind.kind, reason, [calibrator.complete(index)])
        if kind is not Ivf:
            reason = f"{kind.kind} could not reach recall {settings.recall:g}"
    return Choice(
        "flat", f"no approximate index could be shown to reach recall {settings.recall:g}"
    )


def autotune(
    vectors: Vectors,
    settings: Settings,
    threads: int,
    memory: float,
    remembered: Floats | None = None,
) -> Choice:
    """Build each candidate that fits in `memory`, and keep the fastest at the recall target.

    They are judged on the remembered queries if there are enough, and else on held-out rows.
    A graph keeps the best IVF beside it, which finds what the graph misses for hard queries.
    """
    calibrator = Calibrator(vectors, 2000, threads, remembered)
    is_live = remembered is not None and len(remembered) >= _TELLING_QUERIES
    family = Family.REMEMBERED if is_live else Family.HELD_OUT

    def seconds_each(choice: Choice) -> float:
        searcher = choice.searcher(vectors)
        if choice.indexes:
            planned = searcher.plan(Demand(USUAL_K, USUAL_K, settings.recall))
            return planned[0].mean_seconds(family) if planned else math.inf
        some, everything = calibrator.queries.take(slice(128)), Allowed(vectors.size)
        k = min(USUAL_K, vectors.size)
        return timed(lambda: searcher.nearest(some, k, everything, Goal(1), set())) / some.size

    best, least = Choice("flat", ""), math.inf
    ivf, ivf_seconds = list[CalibratedIndex](), math.inf
    results = []
    for name, choice in _candidates(calibrator, settings, memory):
        if isinstance(choice, str):
            results.append(f"{name} {choice}")
            continue
        if choice.indexes and choice.kind != "ivf":
            choice.indexes += ivf
        seconds = seconds_each(choice)
        results.append(f"{name} {seconds * 1e6:,.0f} µs")
        if choice.kind == "ivf" and seconds < ivf_seconds:
            ivf, ivf_seconds = choice.indexes, seconds
        if seconds * _CLEAR_WIN < least:
            best, least = choice, seconds
    sample = "live queries" if is_live else "held-out rows"
    reason = (
        f"the fastest at recall {settings.recall:g}, per query on {sample}: {', '.join(results)}"
    )
    return Choice(best.kind, reason, [calibrator.complete(index) for index in best.indexes])


def _reaches(index: CalibratedIndex, recall: float) -> bool:
    """Whether some effort clearly meets the target on held-out rows."""
    wanted = recall + (1 - recall) / 5
    return usual_effort(index, USUAL_K, wanted)[1] >= wanted


def _serves(kind: type[Index], settings: Settings) -> bool:
    return METRICS[settings.metric].kernel in kind.kernels


def _takes_tree(settings: Settings) -> bool:
    few = settings.dim <= _TREE_DIM and METRICS[settings.metric].is_distance
    return settings.index == "kdtree" or (settings.index == "auto" and few)


def _candidates(
    calibrator: Calibrator, settings: Settings, memory: float
) -> Iterator[tuple[str, Choice | str]]:
    """Each candidate by name: built and calibrated, or why it is out."""
    yield "flat", Choice("flat", "")
    if settings.dim <= _TREE_AUTOTUNE_DIM and METRICS[settings.metric].is_distance:
        yield "kdtree", Choice("kdtree", "")
    if settings.recall >= 1 or calibrator.distinct < LEAST_ROWS:
        return
    entries: list[tuple[type[Index], str]] = [(Ivf, "compact"), (Ivf, "fine")]
    # Each Faiss graph is tried only where it can win, since a graph is slow to build.
    if not _serves(Pipnn, settings) or settings.dim < Symphony.least_dim:
        entries.append((Hnsw, ""))
    else:
        entries.append((Pipnn, ""))
    if settings.dim >= Symphony.least_dim and Symphony.is_available():
        entries.append((Symphony, ""))
    for kind, variant in entries:
        name = f"{kind.kind} {variant}".strip()
        if not _serves(kind, settings):
            continue
        if calibrator.distinct * kind.row_bytes(settings.dim) > memory:
            yield name, "is over the memory budget"
            continue
        try:
            index = calibrator.calibrate(kind, variant, settings.recall)
        except (ValueError, RuntimeError) as error:
            yield name, f"could not be built ({error})"
            continue
        reaches = _reaches(index, settings.recall)
        yield name, Choice(kind.kind, "", [index]) if reaches else "missed the target"
