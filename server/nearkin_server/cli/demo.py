"""`nearkin demo`."""

import json
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table


def demo() -> None:
    """Start a server, load two small real data sets, and search and vote on them."""
    from sklearn import datasets

    import nearkin
    from nearkin_server.cli.launch import ServerProcess

    console = Console(highlight=False)
    with (
        tempfile.TemporaryDirectory() as data,
        ServerProcess(Path(data), "--http-port", "0") as server,
        nearkin.Client(server.url) as db,
    ):
        console.print(f"A server is running on {server.url}, and for gRPC on {server.address}.\n")
        iris = datasets.load_iris()
        flowers = db.create_collection("flowers", dim=4)
        flowers.add(iris.data, labels=iris.target_names[iris.target])
        query = [6.0, 2.8, 4.9, 1.6]
        _show_one_query(console, flowers, query)
        _show_json(console, server.url, query)

        table = Table("data", "vote", "nearkin", "scikit-learn", title="Accuracy on held-out rows")
        for name, dataset in (("iris", iris), ("digits", datasets.load_digits())):
            _compare(table, db.create_collection(name, dim=dataset.data.shape[1]), dataset)
        console.print(table)
    console.print("Run [bold]nearkin serve --http-port 7465[/] for a server of your own.")


def _show_one_query(console: Console, flowers: Any, query: list[float]) -> None:
    table = Table("id", "distance", "species", title=f"Irises near {query}")
    for neighbor in flowers.search(query, k=5)[0]:
        table.add_row(str(neighbor.id), f"{neighbor.distance:.3f}", neighbor.label)
    console.print(table)
    table = Table("vote", "species", "confidence", title="Their votes")
    for vote in ("majority", "weighted", "softmax"):
        result = flowers.classify(query, k=5, vote=vote)
        table.add_row(vote, result.labels[0], f"{result.confidence[0]:.2f}")
    console.print(table)


def _show_json(console: Console, url: str, query: list[float]) -> None:
    from http.client import HTTPConnection

    from nearkin.core.rpc import path

    body = json.dumps({"collection": "flowers", "queries": {"values": query}})
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", path("Classify"), body, {"Content-Type": "application/json"})
        labels = json.load(connection.getresponse())["labels"]
    console.print("Any language can ask, as in:")
    console.out(f"  curl {url}{path('Classify')} \\\n    --json '{body}'")
    console.out(f'  {{"labels": {json.dumps(labels)}, ...}}\n')


def _compare(table: Table, collection: Any, dataset: Any) -> None:
    from sklearn.model_selection import train_test_split
    from sklearn.neighbors import KNeighborsClassifier

    rows, queries, labels, truth = train_test_split(dataset.data, dataset.target, random_state=0)
    collection.add(rows, labels=labels)
    for vote, weights in (("majority", "uniform"), ("weighted", "distance"), ("softmax", None)):
        ours = (collection.classify(queries, k=5, vote=vote).labels == truth).mean()
        peer = weights and KNeighborsClassifier(weights=weights).fit(rows, labels)
        theirs = f"{peer.score(queries, truth):.3f}" if peer else "no such vote"
        table.add_row(collection.name, vote, f"{ours:.3f}", theirs)
