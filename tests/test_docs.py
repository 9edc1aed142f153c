"""The manual's examples run, and it names all that there is."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nearkin.core.rpc import SERVICE
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    "python": r"(?<!-->)\n```python\n(.*?)```",
    "sh": r"<!-- run -->\n```sh\n(.*?)```",
}
SCRIPTS = {
    f"{page.stem}-{language}": (language, script)
    for page in PAGES
    for language, pattern in EXAMPLES.items()
    if (script := "".join(re.findall(pattern, page.read_text(), re.DOTALL)))
}


@pytest.mark.parametrize(("language", "script"), SCRIPTS.values(), ids=SCRIPTS)
def test_examples_run(tmp_path, language, script):
    if "grpcurl" in script and not shutil.which("grpcurl"):
        pytest.skip("needs grpcurl")
    command = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with ServerProcess(tmp_path / "served", "--http-port", "0") as server:
        script = script.replace("localhost:7464", server.address)
        script = script.replace("localhost:7465", server.url.removeprefix("http://"))
        subprocess.run([*command, script], check=True, cwd=tmp_path, env=env)


def test_the_python_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples/recommend.py"], text=True)
    assert output.count("  wine ") == 8


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_the_node_example(tmp_path, server):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "examples/node")
    subprocess.run(["npm", "install", "--no-audit", "--ignore-scripts"], check=True, cwd=folder)
    output = subprocess.check_output(["node", "client.js", server.address], cwd=folder, text=True)
    assert "nearest: a,c" in output
    assert "label: coffee 1" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower()


def test_every_rpc_and_command_is_in_its_reference():
    for name in SERVICE.methods_by_name:
        assert f"`{name}`" in (ROOT / "docs/grpc.md").read_text()
    for command in app.registered_commands:
        assert f"`{command.name or command.callback.__name__}" in (ROOT / "docs/cli.md").read_text()
