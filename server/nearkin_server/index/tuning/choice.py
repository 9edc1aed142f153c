"""Choosing the indexes of a segment: quickly, by rule. `autotune` chooses by measuring."""

import math
from dataclasses import dataclass, field

from nearkin.core.schema import Settings
from nearkin.core.vectors import Floats
from nearkin.errors import InvalidArgument
from nearkin_server.index.calibrated import CalibratedIndex
from nearkin_server.index.exact import Flat, KdTree
from nearkin_server.index.graphs import Hnsw, Pipnn, Symphony
from nearkin_server.index.ivf import Ivf
from nearkin_server.index.kinds import Index
from nearkin_server.index.searcher import USUAL_K, Searcher
from nearkin_server.index.tuning.calibration import LEAST_ROWS, Calibrator, usual_effort
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Vectors

KINDS: dict[str, type[Index]] = {kind.kind: kind for kind in (Ivf, Hnsw, Pipnn, Symphony)}

_TREE_DIM = 8
# Up to this many numbers, a scan takes no longer than a call does.
_SCANNED_NUMBERS = 1 << 20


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
    if settings.index in KINDS and not serves(KINDS[settings.index], settings):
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
    return settings.index == "hnsw" or not (serves(Ivf, settings) or _takes_tree(settings))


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
    if serves(Ivf, settings):
        entries += [(Ivf, "compact"), (Ivf, "fine")]
    for kind, variant in entries:
        index = calibrator.calibrate(kind, variant, settings.recall)
        if reaches(index, settings.recall):
            return Choice(kind.kind, reason, [calibrator.complete(index)])
        if kind is not Ivf:
            reason = f"{kind.kind} could not reach recall {settings.recall:g}"
    return Choice(
        "flat", f"no approximate index could be shown to reach recall {settings.recall:g}"
    )


def reaches(index: CalibratedIndex, recall: float) -> bool:
    """Whether some effort clearly meets the target on held-out rows."""
    wanted = recall + (1 - recall) / 5
    return usual_effort(index, USUAL_K, wanted)[1] >= wanted


def serves(kind: type[Index], settings: Settings) -> bool:
    return METRICS[settings.metric].kernel in kind.kernels


def _takes_tree(settings: Settings) -> bool:
    few = settings.dim <= _TREE_DIM and METRICS[settings.metric].is_distance
    return settings.index == "kdtree" or (settings.index == "auto" and few)
