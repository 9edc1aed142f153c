import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import pytest
from sklearn import datasets
from typer.main import get_command

from nearkin_server.cli.main import app
from nearkin_server.cli.session import Session

# Building it takes longer than most commands do.
COMMAND = get_command(app)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command on a data directory, and return its JSON, or its text if `text`."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, text=False, data="data"):
        arguments = [*map(str, arguments), "--data", data, *([] if text else ["--json"])]
        monkeypatch.setattr("sys.stdin", io.StringIO())
        with redirect_stdout(io.StringIO()) as output:
            status = COMMAND.main(arguments, standalone_mode=False)
        assert not status, output.getvalue()
        return output.getvalue() if text else json.loads(output.getvalue())

    return invoke


@pytest.fixture
def imported(run, local, monkeypatch):
    """Import a file, which is first written if its content is given, and return its columns.

    The commands share one database in memory, which is far quicker than a directory each.
    """
    monkeypatch.setattr(Session, "db", local)

    def invoke(name, content=None, *flags):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        invoke.collection = f"c{len(local.list_collections())}"
        invoke.result = run("import", name, "-c", invoke.collection, *flags)
        rows = [row for page in local.collection(invoke.collection).scan() for row in page]
        cells = [
            {"id": row.id, "label": row.label, **row.metadata, "X": row.vector.tolist()}
            for row in rows
        ]
        return {name: [own[name] for own in cells] for name in cells[0]}

    return invoke


def frame(name):
    data = getattr(datasets, f"load_{name}")()
    table = pd.DataFrame(data.data, columns=data.feature_names)
    return table.assign(species=data.target_names[data.target])


@pytest.fixture(params=["iris", "wine"])
def table(request):
    return frame(request.param)


@pytest.fixture
def iris(run):
    frame("iris").to_csv("iris.csv", index=False)
    run("import", "iris.csv", "-c", "iris", "--label", "species")
    return frame("iris")
