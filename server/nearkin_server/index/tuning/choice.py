"""Choosing the indexes of a segment: quickly, by rule. `autotune` chooses by measuring."""

import math
from dataclasses import dataclass, field

from nearkin.core.schema import MetricName, Settings
from nearkin.core.vectors import Floats, default_dtype
from nearkin.errors import InvalidArgument
from nearkin_server.index.bits import BitHnsw, BitIvf
from nearkin_server.index.calibrated import CalibratedIndex
from nearkin_server.index.exact import KdTree
from nearkin_server.index.graphs import Hnsw, Pipnn, Symphony
from nearkin_server.index.ivf import Ivf
from nearkin_server.index.kinds import Index
from nearkin_server.index.searcher import USUAL_K, Searcher, flat_of
from nearkin_server.index.tuning.calibration import LEAST_ROWS, Calibrator, usual_effort
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Vectors

KINDS: dict[str, type[Index]] = {kind.kind: kind for kind in (Ivf, Hnsw, Pipnn, Symphony)}
_BIT_KINDS: tuple[type[Index], ...] = (BitIvf, BitHnsw)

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
        flat = flat_of(vectors, keep_copy=self.kind == "flat")
        return Searcher(flat, KdTree(vectors) if self.kind == "kdtree" else None, self.indexes)


def kinds_for(metric: MetricName) -> dict[str, type[Index]]:
    """The approximate indexes that can serve a metric, by name."""
    kinds = [*KINDS.values(), *_BIT_KINDS]
    return {kind.kind: kind for kind in kinds if METRICS[metric].kernel in kind.kernels}


def check_pair(settings: Settings) -> None:
    """Refuse settings that cannot work together."""
    metric, index = METRICS[settings.metric], settings.index
    if settings.row_format.is_bits and settings.dtype != default_dtype(metric.name):
        raise InvalidArgument(
            f'metric="{metric.name}" packs bits into "{default_dtype(metric.name)}", '
            f'so it cannot take dtype="{settings.dtype}"'
        )
    if settings.row_format.is_bits and settings.scale:
        raise InvalidArgument(f'metric="{metric.name}" counts bits, so it cannot take a scale')
    if index == "kdtree" and not metric.is_distance:
        raise InvalidArgument(f'index="kdtree" needs a true distance, which "{metric.name}" is not')
    has_no_tree = index == "kdtree" and metric.kernel not in KdTree.kernels
    if has_no_tree or (index in KINDS and index not in kinds_for(metric.name)):
        raise InvalidArgument(f'index="{index}" cannot serve metric="{metric.name}"; use "auto"')


def least_indexed_rows(settings: Settings) -> float:
    """The size from which a segment gets an index."""
    if _takes_tree(settings):
        return LEAST_ROWS
    if settings.index == "flat" or settings.recall >= 1:
        return math.inf
    if settings.index == "auto":
        return max(LEAST_ROWS, min(_SCANNED_NUMBERS // settings.point_format.width, 4 * LEAST_ROWS))
    return LEAST_ROWS


def builds_graph(settings: Settings) -> bool:
    has_lists = "ivf" in kinds_for(settings.metric)
    return settings.index == "hnsw" or not (has_lists or _takes_tree(settings))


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
    kinds = kinds_for(settings.metric)
    names = ["hnsw", "ivf"] if builds_graph(settings) else ["ivf"]
    entries = [
        (kinds[name], own) for name in names if name in kinds for own in kinds[name].variants
    ]
    for kind, variant in entries:
        index = calibrator.calibrate(kind, variant, settings.recall)
        if reaches(index, settings.recall):
            return Choice(kind.kind, reason, [calibrator.complete(index)])
        if kind.kind != "ivf":
            reason = f"{kind.kind} could not reach recall {settings.recall:g}"
    return Choice(
        "flat", f"no approximate index could be shown to reach recall {settings.recall:g}"
    )


def reaches(index: CalibratedIndex, recall: float) -> bool:
    """Whether some effort clearly meets the target on held-out rows."""
    wanted = recall + (1 - recall) / 5
    return usual_effort(index, USUAL_K, wanted)[1] >= wanted


def suits_tree(settings: Settings, most_dim: int) -> bool:
    """Whether a tree may be chosen. Its float64 copy would undo what narrow rows save."""
    format = settings.point_format
    serves = METRICS[settings.metric].kernel in KdTree.kernels
    return serves and format.dim <= most_dim and not format.is_narrow


def _takes_tree(settings: Settings) -> bool:
    index = settings.index
    return index == "kdtree" or (index == "auto" and suits_tree(settings, _TREE_DIM))
