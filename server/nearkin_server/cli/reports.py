"""`nearkin evaluate`, `nearkin learn` and `nearkin audit`."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nearkin.core.limits import quoted
from nearkin.errors import FailedPrecondition
from nearkin_server.cli.files import check_new
from nearkin_server.cli.output import Output
from nearkin_server.cli.queries import Target
from nearkin_server.cli.session import (
    CollectionArgument,
    CollectionOption,
    ScoringOption,
    Session,
    Task,
    Where,
)

if TYPE_CHECKING:
    from nearkin import Collection, Evaluation

SCORE_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "f1_macro": "macro F1",
    "r2": "R²",
}
_SHOWN = 20


def evaluate(
    session: Session,
    name: CollectionArgument = None,
    collection: CollectionOption = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Make the best choice the default.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw it in a .png, .svg or .pdf file.")] = None,
    scoring: ScoringOption = None,
    task: Task = None,
    target: Target = None,
    where: Where = None,
    sample: Annotated[int, typer.Option(help="The most rows to predict.")] = 10_000,
) -> None:
    """Find the best k and vote, by predicting stored rows from the others."""
    from nearkin_server.cli.where import parse_where

    session.only_reads = not apply
    check_new(plot, force=True)
    if plot and not find_spec("matplotlib"):
        raise FailedPrecondition('--plot needs the "plot" extra of nearkin')
    handle, condition = session.collection(name or collection), parse_where(where)
    with session.out.working("Evaluating"):
        report = handle.evaluate(
            apply=apply, scoring=scoring, task=task, target=target, where=condition, sample=sample
        )
        if plot:
            from nearkin_server.cli.plot import draw

            draw(plot, report, handle, target, condition)
    if session.out.json:
        result: dict[str, Any] = {k: v for k, v in vars(report).items() if k[0] != "_"}
        if report.task == "classify":
            result |= {name: getattr(report, name) for name in ("support", "precision", "recall")}
            result["confusion"] = report.confusion if len(report.classes) <= 1000 else None
        session.out.result(result | {"grid": list(map(vars, report.grid))})
        return
    _show(session.out, report)
    session.out.say("It is now the default." if apply else "Pass --apply to make it the default.")


def _show(out: Output, report: "Evaluation") -> None:
    score = SCORE_NAMES[report.scoring]
    curves = [
        [vote_name(own), own.temperature, int(own.scores.argmax()) + 1, f"{own.scores.max():.4f}"]
        for own in report.grid
    ]
    out.table(
        ["vote", "temperature", "best k", score], curves, f"{report.rows:,} rows, each left out"
    )
    if report.task == "classify":
        columns = [
            report.classes,
            report.support,
            report.precision.round(3),
            report.recall.round(3),
        ]
        order = (-report.support).argsort(kind="stable")[: 5 * _SHOWN]
        rows = zip(*(column[order].tolist() for column in columns), strict=True)
        out.table(["class", "rows", "precision", "recall"], rows)
    else:
        out.say(f"The mean absolute error is {report.mae:.4g}, and the RMSE {report.rmse:.4g}.")
    if report.copies:
        out.say(
            f"{report.copies:.1%} of the rows have an exact copy. "
            f"Without those votes, {score} is {report.score_without_copies:.4f}."
        )
    out.say(
        f"Best: k={report.k} with the {vote_name(report)} vote. Expect {score} {report.score:.4f}; "
        f"always guessing gives {report.baseline:.4f}."
    )


def vote_name(choice: Any) -> str:
    return f"balanced {choice.vote}" if choice.balanced else str(choice.vote)


def learn(
    session: Session,
    new_name: Annotated[str, typer.Argument(help="The name of the new collection.")],
    collection: CollectionOption = None,
    scoring: ScoringOption = None,
    task: Task = None,
    target: Target = None,
) -> None:
    """Copy a collection into a space that is learned from its labels."""
    options = {"scoring": scoring, "task": task, "target": target}
    result, lines = learned(session.out, session.collection(collection), new_name, options)
    session.out.result(result, *lines)


def learned(
    out: Output, source: "Collection", name: str, options: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Learn with a progress bar. Returns the report, for JSON and as lines."""
    with out.working("Learning", 100) as advance:
        shown = 0

        def progress(stage: str, share: float) -> None:
            nonlocal shown
            advance(int(100 * share) - shown)
            shown = int(100 * share)

        report = source.learn(name, progress=progress, **options)
    score, shares = SCORE_NAMES[report.scoring], list(report.importance.items())
    if report.method == "plain":
        lines = [f"Learning did not help, so {quoted(name)} keeps the plain space."]
    else:
        kind = "a weight for each feature" if report.method == "weights" else "a linear map"
        largest = ", ".join(f"{quoted(feature)} {share:.0%}" for feature, share in shares[:8])
        lines = [
            f"Learned {kind}: {quoted(name)} searches {report.dim} dimensions.",
            f"The features that matter most: {largest}.",
        ]
    before = "" if report.method == "plain" else f"{report.score_before:.4f} before and "
    lines.append(
        f"On {report.rows:,} unseen rows, {score} is {report.score:.4f}, against "
        f"{before}{report.baseline:.4f} for always guessing. "
        f"The default is k={report.k} with the {vote_name(report)} vote."
    )
    importance = {str(feature): share for feature, share in shares}
    return vars(report) | {"collection": name, "importance": importance}, lines


def audit(
    session: Session,
    name: CollectionArgument = None,
    collection: CollectionOption = None,
    k: Annotated[int, typer.Option("--k", "-k", help="The neighbours that judge a row.")] = 20,
    radius: Annotated[float | None, typer.Option(help="Of near-duplicates.")] = None,
    task: Task = None,
    target: Target = None,
    where: Where = None,
    limit: Annotated[
        int | None,
        typer.Option(help="The most rows in each list.", show_default="20; in JSON 100,000"),
    ] = None,
) -> None:
    """List likely wrong labels, near-duplicates and outliers."""
    from nearkin_server.cli.where import parse_where

    out, handle = session.out, session.collection(name or collection)
    limit = (100_000 if out.json else _SHOWN) if limit is None else limit
    with out.working("Auditing"):
        found = handle.audit(
            k=k, radius=radius, task=task, target=target, where=parse_where(where), limit=limit
        )
    if out.json:
        out.result({name: getattr(part, "__dict__", part) for name, part in vars(found).items()})
        return
    suspects, duplicates = found.suspect_labels, found.duplicates
    for title, finding, columns in (
        ("Suspect labels", suspects, {"label": suspects.labels, "suggested": suspects.suggested}),
        ("Near-duplicates", duplicates, {"group": duplicates.group}),
        ("Outliers", found.outliers, {}),
    ):
        out.say(f"{title}: {finding.total:,} of {found.rows:,} rows.")
        if finding.total:
            columns = {"id": finding.ids, **columns, "score": finding.scores}
            out.table(list(columns), zip(*(a.tolist() for a in columns.values()), strict=True))
    if len(found.rare_labels):
        out.say(f"Classes with fewer than {k} rows: {', '.join(map(str, found.rare_labels))}.")
