"""Runs the installed scikit-learn's tests of its neighbour classes on nearkin's.

`make test-sklearn` runs this file. Its arguments go to pytest.
"""

import os
import sys

import pytest
from sklearn import neighbors

import nearkin.sklearn

MODULES = ["test_neighbors", "test_graph", "test_neighbors_pipeline"]
#: The tests that are meant to fail, and why.
DIFFERENT = {
    "test_auto_algorithm": "it reads the private name of a tree that we do not build",
    "test_predict_sparse_ball_kd_tree": "it wants an error for sparse queries, which we answer",
}


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := DIFFERENT.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason))


if __name__ == "__main__":
    for name in nearkin.sklearn.__all__:
        setattr(neighbors, name, getattr(nearkin.sklearn, name))
    os.environ["SKLEARN_RUN_FLOAT32_TESTS"] = "1"
    modules = [f"sklearn.neighbors.tests.{name}" for name in MODULES]
    # Our own settings make errors of warnings that scikit-learn's radius classes give.
    options = ["--override-ini", "filterwarnings=", "--disable-warnings", "--pyargs", *modules]
    sys.exit(pytest.main([*options, *sys.argv[1:]], [sys.modules[__name__]]))
