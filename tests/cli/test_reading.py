"""Commands that only read leave a data directory alone, and so work beside its writer."""

import tarfile
from pathlib import Path

from nearkin_server.cli.launch import ServerProcess

FORMAT_1 = Path(__file__).parents[1] / "storage/format-1/directory.tar.gz"


def test_they_work_beside_a_server(run, iris, tmp_path):
    commands = [
        ["list"],
        ["search", "--like", 0],
        ["recommend", "--positive", 0],
        ["classify", "iris.csv"],
        ["evaluate"],
        ["audit"],
        ["export", "iris.parquet", "--force"],
        ["backup", "iris.backup", "--force"],
    ]
    alone = [run(*command) for command in commands]
    with ServerProcess(tmp_path / "data"):
        assert [run(*command) for command in commands] == alone
        assert run("info")["rows"] == len(iris)


def test_a_backup_does_not_upgrade_the_directory(run, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    with tarfile.open(FORMAT_1) as archive:
        archive.extractall(tmp_path / "old", filter="data")
    [directory] = (path.parent for path in (tmp_path / "old").rglob("FORMAT"))
    before = contents()
    assert run("backup", "old.backup", data=str(directory))
    assert contents() == before
