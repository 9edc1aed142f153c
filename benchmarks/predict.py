"""What evaluate, coverage, audit and the estimators achieve on real data, beside scikit-learn."""

import numpy as np
from sklearn import neighbors
from sklearn.datasets import load_iris

import nearkin.sklearn
from benchmarks import datasets
from benchmarks.common import in_turn, loaded, print_table, seconds, served

COVERAGES = (0.8, 0.9, 0.95)


def peer_score(data):
    scores = []
    peer = neighbors.KNeighborsClassifier().fit(data.rows, data.labels)
    return seconds(lambda: scores.append(peer.score(data.queries, data.query_labels))), scores[0]


def choose_and_cover(db, data):
    peer_seconds, peer_accuracy = peer_score(data)
    collection, reports = loaded(db, data), []
    own_seconds = seconds(lambda: reports.append(collection.evaluate(apply=True)))
    [report] = reports
    accuracy = (collection.classify(data.queries).labels == data.query_labels).mean()
    row = [data.name, f"{peer_accuracy:.4f}", f"{accuracy:.4f}", f"{report.score:.4f}"]
    row += [f"k={report.k}, {report.vote}", f"{own_seconds:.2f}", f"{peer_seconds:.1f}"]
    for coverage in COVERAGES:
        sets = collection.classify(data.queries, coverage=coverage).sets
        covered = np.mean([true in own for true, own in zip(data.query_labels, sets, strict=True)])
        row.append(f"{covered:.3f} ({np.mean(list(map(len, sets))):.1f})")
    db.drop_collection(data.name)
    return row, peer_seconds


def audit(db, data):
    rng = np.random.default_rng(0)
    flipped = rng.choice(len(data.rows), len(data.rows) // 20, replace=False)
    collection = loaded(db, data)
    collection.update(
        flipped, labels=(data.labels[flipped] + rng.integers(1, 10, len(flipped))) % 10
    )
    found = []
    elapsed = seconds(lambda: found.append(collection.audit().suspect_labels))
    share = np.isin(found[0].ids[: len(flipped)], flipped).mean()
    print(f"\nOf the top {len(flipped)} suspects, {share:.1%} are flips; it took {elapsed:.1f} s.")


def estimators(data, peer_seconds):
    rows = []
    for recall in (None, 0.95):
        model = nearkin.sklearn.KNeighborsClassifier(recall=recall)
        fit = seconds(lambda: model.fit(data.rows, data.labels))  # noqa: B023
        predict = [seconds(lambda: model.predict(data.queries)) for _ in range(3 if recall else 1)]  # noqa: B023
        accuracy = model.score(data.queries, data.query_labels)
        speed = peer_seconds / np.median(predict)
        rows.append([f"recall={recall}", f"{accuracy:.4f}", f"{fit:.2f}", f"{speed:.1f}"])
    print_table(["fashion", "accuracy", "fit, s", "predict, times scikit-learn's speed"], rows)
    X, y = load_iris(return_X_y=True)
    ours, theirs = in_turn(
        {
            kind: lambda kind=kind: seconds(lambda: kind().fit(X, y).predict(X))
            for kind in (nearkin.sklearn.KNeighborsClassifier, neighbors.KNeighborsClassifier)
        },
        50,
    ).values()
    print(f"\nOn Iris, fit and predict take {np.median(ours / theirs):.2f} times as long.")


def main():
    fashion = datasets.load("fashion")
    with served() as (_, db):
        first, peer_seconds = choose_and_cover(db, fashion)
        second, _ = choose_and_cover(db, datasets.load("wordnet"))
        header = ["", "scikit-learn", "nearkin", "expected", "choice", "evaluate, s"]
        header += ["scikit-learn's predict, s", *(f"coverage {c} (labels)" for c in COVERAGES)]
        print_table(header, [first, second])
        audit(db, fashion)
    estimators(fashion, peer_seconds)


if __name__ == "__main__":
    main()
