"""A command or a program loads only the large libraries that it uses."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest

import nearkin
from nearkin import InvalidArgument
from nearkin_server.cli.asking import read_vector
from nearkin_server.cli.launch import COMMAND
from nearkin_server.cli.tables.spellings import vectors

ENGINE = {"faiss", "pyarrow", "nearkin_server.collection"}
READERS = "nearkin_server.cli.tables.readers"
LARGE = {*ENGINE, READERS, "asyncio", "grpc", "narwhals", "pandas", "rich", "scipy", "sklearn"}


def loaded_by(script, *arguments):
    """Which of the large modules a new process has loaded, and what it has printed."""
    script = f"import sys\ntry:\n    {script}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return LARGE & set(done.stderr.split()), done.stdout


def loaded_by_command(*arguments):
    return loaded_by("from nearkin_server.cli.main import main; main()", *arguments)


def test_commands_that_call_a_server(server):
    db = nearkin.Client(server.url)
    shop = db.create_collection("starting", 2)
    shop.upsert([1, 2], [[0, 0], [3, 4]])
    search = "search", "--vector=0,0", "--where", "id > 1", "-c", shop.name
    modules, output = loaded_by_command(*search, "--json", "--server", server.url)
    assert (modules, json.loads(output)) == (set(), [{"query": 1, "id": 2, "distance": 5}])
    # grpcio itself imports asyncio.
    modules, output = loaded_by_command(*search, "--server", server.address)
    assert (modules - {"asyncio"}, "distance" in output) == ({"grpc", "rich"}, True)
    deleting = loaded_by_command("delete", 1, "-c", shop.name, "--server", server.url)
    assert deleting == (set(), "Deleted 1 rows.\n")
    db.drop_collection(shop.name)


def test_an_import_needs_no_pandas_even_for_nested_nanoseconds(tmp_path):
    time, file = pa.timestamp("ns"), tmp_path / "rows.parquet"
    visit = pa.struct({"all": pa.list_(time), "by": pa.map_(pa.string(), time), "last": time})
    cells = pa.array([{"all": [1001], "by": [("a", 2001)], "last": 3001}], visit)
    pyarrow.parquet.write_table(pa.table({"x": [0.5], "visit": cells}), file)
    modules, _ = loaded_by_command("import", file, "-c", "shop", "--data", tmp_path / "data")
    assert not modules & {"grpc", "pandas", "sklearn"}
    assert modules >= ENGINE
    with nearkin.open(tmp_path / "data") as db:
        [[row]] = db.collection("shop").scan()
    text = "1970-01-01T00:00:00.00000{}Z".format
    assert row.metadata["visit"] == {"all": [text(1)], "by": {"a": text(2)}, "last": text(3)}


@pytest.mark.parametrize("type", [pa.timestamp("ns"), pa.duration("ns")])
def test_a_refused_cell_of_nanoseconds_is_named_without_pandas(tmp_path, server, type):
    file = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pa.table({"x": [0.5], "time": pa.array([1001], type)}), file)
    command = [*COMMAND, "import", file, "-c", "no", "--type", "time=bool", "--server", server.url]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert "row 1, column 'time': it holds" in errors


def test_the_asyncio_client_is_loaded_on_first_use():
    script = "from nearkin import *; print(AsyncClient('http://localhost').collection('a').name)"
    assert loaded_by(script) == ({"asyncio"}, "a\n")
    assert set(nearkin.__all__) <= set(dir(nearkin))
    assert not hasattr(nearkin, "AsyncNothing")


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3e2",
        " [1.5, -2,\n300,] ",
        "{1.5;-2; 300}",
        "1.5|-2|300",
        "[[ 1.5 -2.  300. ]]",
        "array([1.5, -2, 300], dtype=float32)",
        "tensor([[1.5, -2, 300]], device='cuda:0')",
        "[np.float32(1.5), np.int64(-2), numpy.float64(300.0)]",
    ],
)
def test_a_vector_is_spelled_on_the_command_line_as_in_a_file(text):
    [in_file] = vectors.split(pa.array([text])).to_pylist()
    assert read_vector(text) == list(map(float, in_file)) == [1.5, -2, 300]
    with pytest.raises(InvalidArgument, match="not a vector"):
        read_vector(text.replace("-2", "two"))
