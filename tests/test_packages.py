"""Both packages work once installed, away from the checkout."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def install(folder, *arguments):
    venv.create(folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *arguments], check=True)
    return folder / "bin"


def assert_has_protos(folder):
    shipped = next(folder.rglob("site-packages/nearkin/protos/nearkin/v1"))
    for source in (ROOT / "protos/nearkin/v1").iterdir():
        assert (shipped / source.name).read_bytes() == source.read_bytes()


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    command = install(tmp_path, "--no-deps", ROOT) / "nearkin"
    # This lends it our dependencies, but not our own link to the checkout.
    next(tmp_path.rglob("site-packages")).joinpath("lent.pth").write_text(
        sysconfig.get_path("purelib")
    )
    output = subprocess.check_output([command, "demo"], cwd=tmp_path)
    assert b"digits" in output
    assert_has_protos(tmp_path)


def test_the_sdk_alone_works_at_its_lowest_versions(tmp_path, server):
    declared = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"][
        "dependencies"
    ]
    lowest = [requirement.replace(">=", "==") for requirement in declared]
    python = install(tmp_path, ROOT / "client", *lowest * (sys.version_info < (3, 13))) / "python"
    script = f"""if True:
        import importlib.util, nearkin
        assert not importlib.util.find_spec("faiss")
        shop = nearkin.Client({server.address!r}).create_collection("alone", 1)
        shop.add([[0], [9]], labels=["low", "high"])
        print(shop.classify([7], k=1).labels[0])"""
    assert subprocess.check_output([python, "-c", script], cwd=tmp_path) == b"high\n"
    assert_has_protos(tmp_path)
