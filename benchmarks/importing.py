"""`nearkin import` against pandas reading the same file and an upsert of its arrays.

Each run is a process of its own, for its peak memory. Both write to a data directory with no index,
since a build would cost them the same and hide the difference.

    python -m benchmarks.importing [--rows 1000000] [--repeats 3]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import nearkin
from benchmarks.common import in_turn, print_table
from nearkin_server.cli.main import app

FEATURES = [f"x{n}" for n in range(32)]


def write_files(folder, rows):
    """A table with an id, 32 features, a price, a brand and a date, in each form."""
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((len(FEATURES), rows), np.float32)
    fields = {
        "id": rng.permutation(rows),
        "price": rng.integers(100, 50_000, rows) / 100,
        "brand": pa.array([f"brand {n}" for n in range(500)]).take(rng.integers(500, size=rows)),
        "added": rng.integers(1_600_000_000, 1_700_000_000, rows).astype("M8[s]"),
    }
    columns = pa.table(fields | dict(zip(FEATURES, vectors, strict=True)))
    lists = pa.FixedSizeListArray.from_arrays(vectors.T.ravel(), len(FEATURES))
    pyarrow.csv.write_csv(columns, folder / "columns.csv")
    pyarrow.parquet.write_table(columns, folder / "columns.parquet")
    pyarrow.parquet.write_table(pa.table(fields | {"vector": lists}), folder / "lists.parquet")


def with_import(path, data):
    options = ["-c", "c", "--id", "id", "--metadata", "price", "--index", "flat", "--data", data]
    with redirect_stdout(StringIO()):
        app(["import", str(path), *options], standalone_mode=False)


def with_pandas(path, data):
    is_csv = path.suffix == ".csv"
    frame = pd.read_csv(path, parse_dates=["added"]) if is_csv else pd.read_parquet(path)
    vectors = np.stack(frame.vector) if "vector" in frame else frame[FEATURES].to_numpy(np.float32)
    with nearkin.open(data) as db:
        collection = db.create_collection("c", len(FEATURES), index="flat")
        collection.upsert(frame.id, vectors, metadata=frame[["price", "brand", "added"]])


def measured(load, path, rows):
    """Seconds on the clock and on the CPU, and the peak megabytes."""
    nearkin.open().close()  # Loading the libraries is no part of it.
    with tempfile.TemporaryDirectory() as data:
        start = time.perf_counter(), time.process_time()
        load(path, data)
        seconds = time.perf_counter() - start[0], time.process_time() - start[1]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        with nearkin.open(data) as db:
            assert db.collection("c").count() == rows
    return *seconds, peak


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    def results(folder):
        for path in sorted(folder.iterdir()):
            works = {
                load: partial(in_new_process, measured, load, path, arguments.rows)
                for load in (with_import, with_pandas)
            }
            ours, theirs = (np.median(own, 0) for own in in_turn(works, arguments.repeats).values())
            yield [
                f"{path.name}, {path.stat().st_size / 2**20:,.0f} MB",
                *(f"{own[0]:.1f} s, {own[2]:,.0f} MB" for own in (ours, theirs)),
                *(f"{ratio:.2f}" for ratio in ours[:2] / theirs[:2]),
            ]

    with tempfile.TemporaryDirectory() as folder:
        # A child starts with the peak of its parent, which must therefore stay small.
        in_new_process(write_files, Path(folder), arguments.rows)
        header = [f"{arguments.rows:,} rows", "import", "pandas and upsert", "Ratio", "CPU ratio"]
        print_table(header, results(Path(folder)))


if __name__ == "__main__":
    main()
