"""Classify Fashion-MNIST's test images through a server, beside scikit-learn."""

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from benchmarks import datasets
from benchmarks.common import in_turn, loaded, print_table, seconds, served, spread


def main():
    data = datasets.load("fashion")
    peer = KNeighborsClassifier(5).fit(data.rows, data.labels)
    with served() as (_, db):
        flat = loaded(db, data, "flat", index="flat")
        accuracy = {}

        def rate(name, predict):
            def run():
                accuracy[name] = (predict(data.queries) == data.query_labels).mean()

            return {name: lambda: len(data.queries) / seconds(run)}

        slow = rate("scikit-learn", peer.predict) | rate(
            'nearkin, index="flat", ties="smallest"',
            lambda queries: flat.classify(queries, k=5, ties="smallest").labels,
        )
        rates = in_turn(slow, 2)
        # Loaded last, so that it is timed as a user first meets it: before any autotuning.
        default = loaded(db, data, "default")
        quick = rate("nearkin, defaults", lambda queries: default.classify(queries, k=5).labels)
        rates |= in_turn(quick, 5)
    base = np.median(rates["scikit-learn"])
    print_table(
        ["", "accuracy", "images/s", "ratio"],
        [
            [name, f"{accuracy[name]:.4f}", spread(values), f"{np.median(values) / base:.1f}"]
            for name, values in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
