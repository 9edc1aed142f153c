import json

import pandas as pd
import pytest
from sklearn import datasets
from typer.testing import CliRunner

from nearkin_server.cli.main import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command on a data directory, and return its JSON, or its text if `text`."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, text=False, data="data"):
        arguments = [*map(str, arguments), "--data", data, *([] if text else ["--json"])]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout if text else json.loads(result.stdout)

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
