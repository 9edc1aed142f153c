"""The manual's examples run and print what it shows, and it names all that there is.

An example is a `python` block with no comment above it, or an `sh` block under `<!-- run -->`.
A `text` block right after an example is its output, in which `...` stands for anything. Under
`<!-- numbers vary -->` its numbers are not compared, since a fit differs between processors.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import pytest

from nearkin.core.rpc import SERVICE
from nearkin_server.cli.commands import COMMANDS
from nearkin_server.cli.launch import ServerProcess

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "client/README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPENINGS = {"python": r"(?<!-->)\n```python\n", "sh": r"<!-- run -->\n```sh\n"}
BODY = r"(?P<code>.*?)```\n(\n(?P<varies><!-- numbers vary -->\n)?```text\n(?P<output>.*?)```)?"
SEPARATOR = "=== end of example ==="


def examples_of(page, language):
    return list(re.finditer(OPENINGS[language] + BODY, page.read_text(), re.DOTALL))


def outputs_of(examples, language, folder):
    """Run a page's examples as one script, and return what each of them printed."""
    is_python = language == "python"
    separator = f"print('{SEPARATOR}')\n" if is_python else f"echo '{SEPARATOR}'\n"
    script = "".join(example["code"] + separator for example in examples)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with ExitStack() as stack:
        if "localhost:746" in script:
            server = stack.enter_context(ServerProcess(folder / "served", "--http-port", "0"))
            script = script.replace("localhost:7464", server.address)
            script = script.replace("localhost:7465", server.url.removeprefix("http://"))
        done = subprocess.run(
            [sys.executable, "-c", script] if is_python else ["sh", "-ec", script],
            cwd=folder,
            env=env | {"COLUMNS": "110"},
            stdout=subprocess.PIPE,
            # The commands print their notes to standard error, and a reader sees those too.
            stderr=None if is_python else subprocess.STDOUT,
            text=True,
        )
    assert done.returncode == 0, done.stdout
    return done.stdout.split(SEPARATOR + "\n")[:-1]


def is_shown(printed, example):
    """Whether an example's output block matches, apart from spacing and the rules of tables."""

    def words(text):
        text = re.sub(r"\d+(\.\d+)?", "0", text) if example["varies"] else text
        return " ".join(re.findall(r"[\w.]+|[^\s━─]", text))

    return OutputChecker().check_output(words(example["output"]), words(printed), ELLIPSIS)


@pytest.mark.parametrize(
    ("page", "language"),
    [
        pytest.param(page, language, id=f"{page.stem}-{language}")
        for page in PAGES
        for language in OPENINGS
        if examples_of(page, language)
    ],
)
def test_examples_print_what_is_shown(tmp_path, page, language):
    examples = examples_of(page, language)
    if any("grpcurl" in example["code"] for example in examples) and not shutil.which("grpcurl"):
        pytest.skip("needs grpcurl")
    for example, printed in zip(examples, outputs_of(examples, language, tmp_path), strict=True):
        assert example["output"] is None or is_shown(printed, example), printed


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


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), f"{target}#{anchor}"


def test_every_rpc_and_command_is_in_its_reference():
    for name in SERVICE.methods_by_name:
        assert f"`{name}`" in (ROOT / "docs/grpc.md").read_text()
    for name in COMMANDS:
        assert f"`{name}" in (ROOT / "docs/cli.md").read_text()
