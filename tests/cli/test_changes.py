"""The commands that change a collection."""

import pytest
from typer.testing import CliRunner

import nearkin
from nearkin_server.cli.main import app


@pytest.fixture
def shop(run):
    with nearkin.open("data") as db:
        metadata = {"seen": ["2025-01-01", "2026-01-01", None], "a=b": [1, 2, 3]}
        db.create_collection("shop", 1).upsert([7, 8, 9], [[0], [1], [2]], metadata=metadata)


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"nearkin {nearkin.__version__}\n"


def test_alter(run, shop):
    run("alter", "shop", "--retype", "seen=timestamp", "--rename", "a=b=c", "--recall", 0.99)
    with pytest.raises(nearkin.FailedPrecondition, match="--yes"):
        run("alter", "--drop", "c")
    with pytest.raises(nearkin.InvalidArgument, match="NAME=VALUE"):
        run("alter", "--add", "stock")
    info = run("info")
    assert (info["columns"], info["recall"]) == (
        {"c": "int", "id": "int", "seen": "timestamp"},
        0.99,
    )
    run("alter", "--drop", "c", "--add", "stock=float", "--yes")
    assert run("info")["columns"] == {"id": "int", "seen": "timestamp", "stock": "float"}


def test_alias_and_rename(run, shop):
    run("alias", "live=shop", "old=shop")
    run("rename", "shop", "store")
    assert run("alias", "--remove", "old") == [{"alias": "live", "collection": "store"}]


def test_delete(run, shop):
    with pytest.raises(nearkin.InvalidArgument, match="ids or a filter"):
        run("delete")
    with pytest.raises(nearkin.FailedPrecondition, match="deleting 2 rows"):
        run("delete", "--where", "id > 7")
    assert run("delete", 7, 5) == run("delete", "--where", "id > 8", "--yes") == {"deleted": 1}
    assert run("info")["rows"] == 1
