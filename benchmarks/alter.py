"""The seconds that each kind of `alter` takes on a million rows, through a server."""

from functools import partial

import numpy as np

from benchmarks.common import print_table, seconds, served

ROWS = 1_000_000
CHANGES = {
    "add": {"add": {"stock": "int"}},
    "rename": {"rename": {"count": "sales"}},
    "int to float": {"retype": {"sales": "float"}},
    "text to timestamp": {"retype": {"added": "timestamp"}},
    "text to int": {"retype": {"code": "int"}},
    "int to text": {"retype": {"code": "string"}},
    "text to list": {"retype": {"code": "list"}},
    "float to text": {"retype": {"sales": "string"}},
    "text to JSON": {"retype": {"sales": "json"}},
    "drop": {"drop": "added"},
}


def main():
    numbers = np.arange(ROWS)
    added = np.datetime_as_string(np.datetime64("2026") + numbers.astype("m8[s]"))
    with served() as (_, db):
        shop = db.create_collection("shop", 32, index="flat")
        vectors = np.random.default_rng(0).random((ROWS, 32), np.float32)
        shop.add(vectors, metadata={"count": numbers, "code": numbers.astype(str), "added": added})
        shop.optimize()
        shop.add(vectors[0])  # Any first write after a load may wait for the log to be tidied.
        times = [f"{seconds(partial(shop.alter, **change)):.3f}" for change in CHANGES.values()]
    print_table(CHANGES, [times])


if __name__ == "__main__":
    main()
