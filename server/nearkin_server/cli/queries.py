"""Commands that search and predict. They load `query_files`, and so Arrow, only for a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from nearkin.core.columns import Column, ColumnType, objects
from nearkin.errors import InvalidArgument
from nearkin_server.cli import asking
from nearkin_server.cli.files import Force, InputFile, check_new
from nearkin_server.cli.output import Output
from nearkin_server.cli.session import CollectionOption, Session, Where
from nearkin_server.cli.tables.options import ReadOptions
from nearkin_server.cli.where import parse_boost, parse_where

K = Annotated[int, typer.Option("--k", "-k", help="The number of neighbours.")]
Voters = Annotated[int | None, typer.Option("--k", "-k", help="By default, what evaluate stored.")]
QueryId = Annotated[str | None, typer.Option("--id", help="A column that names each query.")]
Features = Annotated[
    list[str] | None, typer.Option(help="The file's columns to use, in the collection's order.")
]
Boost = Annotated[
    str | None, typer.Option(help="Rank by distance minus this, such as 0.05 * sales.log1p().")
]
Exact = Annotated[bool, typer.Option("--exact", help="Find the true neighbours.")]
Recall = Annotated[float | None, typer.Option(help="In place of the collection's target.")]
Fields = Annotated[list[str] | None, typer.Option("--field", help="Metadata to show; repeat it.")]
Exclude = Annotated[list[str] | None, typer.Option(help="An id to leave out; repeat it.")]
Diversity = Annotated[float, typer.Option(help="From 0, nearest first, to 1, most spread out.")]
GroupBy = Annotated[str | None, typer.Option(help="Cap the rows that share this field's value.")]
PerGroup = Annotated[int | None, typer.Option(help="That cap; 1 by default.")]
Target = Annotated[str | None, typer.Option(help="A field to predict in place of the label.")]
Temperature = Annotated[float | None, typer.Option(help="For softmax.")]
Coverage = Annotated[float | None, typer.Option(help="Add sets or intervals, such as for 0.9.")]
OutputFile = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")]


def _scope(where: str | None, recall: float | None, exact: bool) -> dict[str, Any]:
    return {"where": parse_where(where), "recall": recall, "exact": exact}


def _deliver(
    out: Output, pages: Iterator[asking.Answers], path: Path | None, types: dict[str, ColumnType]
) -> None:
    """Print the answers, or write them to a file; `types` has the columns that may have nulls."""
    if path is None:
        asking.show(out, pages)
        return
    from nearkin_server.cli.query_files import write_answers

    write_answers(path, pages, types)
    out.result({"file": str(path)}, f"Wrote {path}.")


def search(
    session: Session,
    reading: ReadOptions,
    file: Annotated[Path | None, typer.Argument(exists=True, help="A file of queries.")] = None,
    collection: CollectionOption = None,
    vector: Annotated[list[str] | None, typer.Option(help="A query, such as 1.5,2,3.")] = None,
    like: Annotated[list[str] | None, typer.Option(help="A stored id to search with.")] = None,
    k: K = 10,
    where: Where = None,
    fields: Fields = None,
    exclude: Exclude = None,
    boost: Boost = None,
    diversity: Diversity = 0,
    group_by: GroupBy = None,
    per_group: PerGroup = None,
    recall: Recall = None,
    exact: Exact = False,
    id: QueryId = None,
    features: Features = None,
    output: OutputFile = None,
    force: Force = False,
) -> None:
    """Find the nearest rows to a file's rows, to vectors or to stored rows."""
    if sum(map(bool, (file, vector, like))) != 1:
        raise InvalidArgument("search needs one of a file, --vector and --like")
    check_new(output, force)
    handle = session.collection(collection)
    info = handle.info()
    options: dict[str, Any] = _scope(where, recall, exact) | {
        "exclude": exclude and asking.read_ids(exclude, info.columns.get("id")),
        "fields": fields or (),
        "boost": parse_boost(boost),
        "diversity": diversity,
        "group_by": group_by,
        "per_group": per_group,
    }

    def answer(names: Any, vectors: Any) -> asking.Answers:
        return asking.flattened(names, handle.search(vectors, k, **options), bool(boost))

    if file:
        from nearkin_server.cli.query_files import QueryFile

        pages = QueryFile(file, reading, id, features).ask(session.out, info, answer)
    elif vector:
        pages = iter([answer(np.arange(len(vector)) + 1, list(map(asking.read_vector, vector)))])
    else:
        ids = asking.read_ids(like or [], info.columns.get("id"))
        pages = iter(
            [asking.flattened(np.array(ids), handle.similar(ids, k, **options), bool(boost))]
        )
    own = ["query", "distance", "score"] if boost else ["query", "distance"]
    types = {f"{name}_" if name in own else name: type for name, type in info.columns.items()}
    _deliver(session.out, pages, output, types)


def recommend(
    session: Session,
    positive: Annotated[list[str], typer.Option(help="An id to be like; repeat it.")],
    negative: Annotated[list[str] | None, typer.Option(help="An id to be unlike.")] = None,
    collection: CollectionOption = None,
    source: Annotated[str | None, typer.Option(help="Another collection with those ids.")] = None,
    strategy: Literal["average", "best"] = "average",
    k: K = 10,
    where: Where = None,
    fields: Fields = None,
    exclude: Exclude = None,
    boost: Boost = None,
    diversity: Diversity = 0,
    group_by: GroupBy = None,
    per_group: PerGroup = None,
    recall: Recall = None,
    exact: Exact = False,
) -> None:
    """Find rows like some examples and unlike others."""
    handle = session.collection(collection)
    own_type = handle.info().columns.get("id")
    type = session.db.collection(source).info().columns.get("id") if source else own_type
    hits = handle.recommend(
        asking.read_ids(positive, type),
        asking.read_ids(negative or [], type),
        k,
        strategy=strategy,
        source=source,
        exclude=exclude and asking.read_ids(exclude, own_type),
        fields=fields or (),
        boost=parse_boost(boost),
        diversity=diversity,
        group_by=group_by,
        per_group=per_group,
        **_scope(where, recall, exact),
    )
    asking.show(session.out, iter([asking.flattened(None, hits, bool(boost))]))


def _predictor(task: Literal["classify", "regress"]) -> Any:
    def predict(
        session: Session,
        reading: ReadOptions,
        file: InputFile,
        collection: CollectionOption = None,
        k: Voters = None,
        vote: Literal["majority", "mean", "weighted", "softmax"] | None = None,
        temperature: Temperature = None,
        target: Target = None,
        coverage: Coverage = None,
        balanced: Annotated[bool | None, typer.Option(help="Weigh small classes up.")] = None,
        where: Where = None,
        recall: Recall = None,
        exact: Exact = False,
        id: QueryId = None,
        features: Features = None,
        output: OutputFile = None,
        force: Force = False,
    ) -> None:
        from nearkin_server.cli.query_files import QueryFile

        if task == "regress" and balanced is not None:
            raise InvalidArgument("--balanced is for classes, so only classify takes it")
        check_new(output, force)
        handle = session.collection(collection)
        options = _scope(where, recall, exact)
        options |= {"vote": vote, "temperature": temperature, "target": target}

        def answer(names: Any, vectors: Any) -> asking.Answers:
            if task == "regress":
                means = handle.regress(vectors, k, coverage=coverage, **options)
                answers = {"query": names, "value": means.values, "spread": means.spread}
                if coverage is not None:
                    answers["low"], answers["high"] = means.intervals.T.copy()
                return answers
            votes = handle.classify(vectors, k, coverage=coverage, balanced=balanced, **options)
            answers = {"query": names, "label": votes.labels, "confidence": votes.confidence}
            if coverage is not None:
                answers["set"] = Column("list", objects(list(map(str, own)) for own in votes.sets))
            return answers

        pages = QueryFile(file, reading, id, features).ask(session.out, handle.info(), answer)
        _deliver(session.out, pages, output, {})

    what = "label" if task == "classify" else "number"
    predict.__doc__ = f"Predict a {what} for each row of a file. Columns are matched by name."
    return predict


classify, regress = _predictor("classify"), _predictor("regress")
