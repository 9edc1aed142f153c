"""Drawing an evaluation."""

from pathlib import Path
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

import nearkin
from nearkin.errors import InvalidArgument
from nearkin_server.cli.output import printable
from nearkin_server.cli.reports import SCORE_NAMES, vote_name
from nearkin_server.space.metrics import METRICS

_CLASSES = 10
_POINTS = 1500
_PIXELS = 200


def draw(
    path: Path,
    report: nearkin.Evaluation,
    collection: nearkin.Collection,
    target: str | None,
    where: nearkin.Filter | None,
) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidArgument(f"{path.name} must end in .png, .svg or .pdf")
    info = collection.info()
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(11, 7.2), layout="constrained")
        top, bottom = np.ravel(cast(Any, figure.subfigures(2, 1)))
        known = ~nearkin.col(target or "label").is_null()
        commonest = None
        if report.task == "classify":
            left, right = top.subplots(1, 2, width_ratios=[3, 2])
            commonest = np.sort((-report.support).argsort(kind="stable")[:_CLASSES])
            _confusion(right, report, commonest)
            known = nearkin.col(target or "label").isin(report.classes[commonest])
        else:
            left = top.subplots()
        _scores(left, report, info.name)
        vectors, labels = _sample(collection, target, known if where is None else known & where)
        _regions(bottom, report, *_on_a_plane(vectors, info), labels)
        figure.savefig(path, dpi=100)


def _scores(axes: Any, report: nearkin.Evaluation, name: str) -> None:
    softmax = [curve for curve in report.grid if curve.vote == "softmax"]
    best = max(softmax, key=lambda curve: curve.scores.max())
    for curve in report.grid:
        is_faint = curve in softmax and curve is not best
        label = vote_name(curve) + (
            f", temperature {curve.temperature:.3g}" if curve is best else ""
        )
        style = {"color": "0.85", "zorder": 1} if is_faint else {"label": label}
        axes.plot(np.arange(len(curve.scores)) + 1, curve.scores, **style)
    peak = max(curve.scores.max() for curve in report.grid)
    axes.plot(report.k, peak, "k*", markersize=11, label=f"best: k={report.k}, {vote_name(report)}")
    score = SCORE_NAMES[report.scoring]
    axes.set(xlabel="k", ylabel=score, title=f"{name}: leave-one-out {score}")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=4, frameon=False)


def _confusion(axes: Any, report: nearkin.Evaluation, shown: NDArray[Any]) -> None:
    true, predicted, counts = report._cells
    kept = np.isin(true, shown) & np.isin(predicted, shown)
    table = np.zeros((len(shown), len(shown)), int)
    table[shown.searchsorted(true[kept]), shown.searchsorted(predicted[kept])] = counts[kept]
    axes.imshow(table, cmap="Blues")
    for (row, column), count in np.ndenumerate(table):
        colour = "white" if count > table.max() / 2 else "black"
        axes.text(column, row, count or "", ha="center", va="center", color=colour, size=8)
    names = _names(report.classes[shown])
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    some = f" among the {len(shown)} commonest classes" if len(shown) < len(report.classes) else ""
    axes.set(xlabel="predicted", ylabel="true", title=f"Confusion{some}")


def _names(classes: NDArray[Any]) -> list[str]:
    return [printable(str(label))[:18] for label in classes]


def _sample(
    collection: nearkin.Collection, target: str | None, where: nearkin.Filter
) -> tuple[NDArray[Any], NDArray[Any]]:
    rng, share = np.random.default_rng(0), _POINTS / collection.count(where)
    vectors, labels = [], []
    for page in collection.scan(where):
        kept = rng.random(len(page)) < share
        vectors.append(page.vectors[kept])
        labels.append(
            {**page.metadata, "label": page.labels, "id": page.ids}[target or "label"][kept]
        )
    return np.concatenate(vectors).astype(float), np.concatenate(labels)


def _on_a_plane(
    vectors: NDArray[Any], info: nearkin.CollectionInfo
) -> tuple[NDArray[Any], list[str]]:
    if info.metric == "hamming":
        vectors = np.unpackbits(vectors.astype(np.uint8), axis=1, count=info.dim).astype(float)
    points = info.scale.apply(vectors) if info.scale else vectors
    if METRICS[info.metric].ignores_length:
        points = points / np.linalg.norm(points, axis=1, keepdims=True)
    if info.dim <= 2 and (not info.scale or info.scale.is_plain):
        names = [*(info.feature_names or ["feature 1", "feature 2"][: info.dim]), ""][:2]
        return np.pad(points, [(0, 0), (0, 2 - info.dim)]), names
    points = np.pad(points - points.mean(axis=0), [(0, 0), (0, max(2 - points.shape[1], 0))])
    axes = np.linalg.svd(points, full_matrices=False)[2][:2]
    return points @ axes.T, ["first component", "second component"]


def _regions(
    figure: Any, report: nearkin.Evaluation, points: NDArray[Any], names: list[str], labels: Any
) -> None:
    """The votes are held in the plane, so these show how k smooths, not the exact predictions."""
    margin = np.where(np.ptp(points, axis=0) > 0, 0.05 * np.ptp(points, axis=0), 1)
    (left, low), (right, high) = points.min(axis=0) - margin, points.max(axis=0) + margin
    pixels = np.meshgrid(np.linspace(left, right, _PIXELS), np.linspace(low, high, _PIXELS))
    queries = np.stack(pixels, axis=-1).reshape(-1, 2)
    colours: dict[str, Any] = {"cmap": "viridis", "vmin": None, "vmax": None}
    if report.task == "classify":
        classes, labels = np.unique(labels, return_inverse=True)
        palette = ListedColormap([f"C{n}" for n in range(_CLASSES)])
        colours = {"cmap": palette, "vmin": -0.5, "vmax": _CLASSES - 0.5}
    else:
        colours |= {"vmin": labels.min(), "vmax": labels.max()}
    ks = sorted({min(k, len(points)) for k in (1, report.k if 1 < report.k < 64 else 15, 64)})
    panels = figure.subplots(1, len(ks), sharey=True, squeeze=False)[0]
    with nearkin.open() as db:
        plane = db.create_collection("plane", 2, dtype="float64")
        plane.add(points, labels=labels)
        for axes, k in zip(panels, ks, strict=True):
            is_class = report.task == "classify"
            votes = (
                plane.classify(queries, k).labels if is_class else plane.regress(queries, k).values
            )
            box = {"extent": (left, right, low, high), "origin": "lower", "aspect": "auto"}
            axes.imshow(
                votes.reshape(_PIXELS, -1), alpha=0.3, interpolation="nearest", **box, **colours
            )
            dots = axes.scatter(*points.T, c=labels, s=12, edgecolors="white", lw=0.3, **colours)
            axes.set(title=f"k={k}, voting in this plane", xlabel=names[0])
    panels[0].set(ylabel=names[1])
    if report.task == "classify":
        handles = dots.legend_elements(num=None)[0]
        panels[-1].legend(handles, _names(classes), loc="upper left", bbox_to_anchor=(1, 1))
    else:
        figure.colorbar(dots, ax=panels)
