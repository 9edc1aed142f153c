import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, neighbors
from sklearn.cluster import DBSCAN
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from nearkin.sklearn import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
)
from tests import support

PAIRS = [
    (KNeighborsClassifier, neighbors.KNeighborsClassifier),
    (KNeighborsRegressor, neighbors.KNeighborsRegressor),
]
OPTIONS = [
    {},
    {"n_neighbors": 4},
    {"weights": "distance", "p": 1},
    {"weights": lambda distances: 1 / (1 + distances), "metric": "cosine"},
    {"metric": "chebyshev"},
]


@pytest.mark.parametrize(
    "kind", [KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer, NearestNeighbors]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_own_checks(kind):
    check_estimator(kind())


@pytest.mark.parametrize(("kind", "peer_kind"), PAIRS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_results_equal_scikit_learns(rng, kind, peer_kind, options, outputs):
    rows, queries = rng.normal(size=(200, 5)), rng.normal(size=(50, 5))
    targets = rng.integers(3, size=(200, *outputs))
    own, peer = kind(**options).fit(rows, targets), peer_kind(**options).fit(rows, targets)
    for some in (queries, None):
        assert np.allclose(own.predict(some), peer.predict(some))
        assert np.allclose(own.kneighbors(some, 7), peer.kneighbors(some, 7))
        graphs = [model.kneighbors_graph(some, mode="distance").toarray() for model in (own, peer)]
        assert np.allclose(*graphs)
        if kind is KNeighborsClassifier:
            assert np.allclose(own.predict_proba(some), peer.predict_proba(some))
    assert own.effective_metric_ == peer.effective_metric_


def test_sparse_rows_and_zero_vectors(rng):
    rows, labels = rng.normal(size=(60, 4)), rng.integers(3, size=60)
    with_zero = np.vstack([np.zeros(4), rows[1:]])
    for fitted, queries in ((sparse.csr_array(rows), rows), (rows, with_zero), (with_zero, rows)):
        own, peer = (kind(metric="cosine").fit(fitted, labels) for kind in PAIRS[0])
        assert np.allclose(own.kneighbors(queries)[0], peer.kneighbors(queries)[0])


def test_a_graph_of_neighbours_feeds_a_pipeline():
    rows = datasets.make_blobs(200, 6, centers=3, random_state=0)[0]
    graph = KNeighborsTransformer(n_neighbors=199)
    found = make_pipeline(graph, DBSCAN(2.5, metric="precomputed")).fit_predict(rows)
    assert np.array_equal(found, DBSCAN(2.5).fit_predict(rows))
    assert found.max() == 2


def test_a_search_by_radius_follows_each_fit():
    rows = datasets.load_iris(as_frame=True).data
    own, peer = NearestNeighbors(radius=0.55), neighbors.NearestNeighbors(radius=0.55)
    for some in (rows, rows[60:]):
        graphs = [model.fit(some).radius_neighbors_graph(rows).toarray() for model in (own, peer)]
        assert np.array_equal(*graphs)


def test_queries_keep_their_precision():
    model = NearestNeighbors(n_neighbors=1).fit(np.float32([[1], [1 + 2**-22]]))
    distances, rows = model.kneighbors([[1 + 2**-23 + 2**-40]])
    assert (distances.item(), rows.item()) == (2**-23 - 2**-40, 1)


def test_results_have_scikit_learns_precision(rng):
    rows = rng.normal(size=(20, 3)).astype(np.float32)
    for metric in ("cosine", "euclidean"):
        models = [kind(metric=metric).fit(rows, rows[:, 0]) for kind in PAIRS[1]]
        own, peer = ((m.predict(rows).dtype, m.kneighbors(rows)[0].dtype) for m in models)
        assert own == peer


@pytest.mark.parametrize("k", [0, 2.5, 9])
def test_errors_equal_scikit_learns(k):
    errors = []
    for kind in PAIRS[0]:
        with pytest.raises((TypeError, ValueError)) as caught:
            kind(1).fit([[0], [1]], [0, 1]).kneighbors([[0]], k)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_in_a_pipeline_and_a_grid_search():
    rows, labels = datasets.load_wine(return_X_y=True, as_frame=True)
    grid = {"kneighborsclassifier__n_neighbors": [1, 5, 9]}
    own, peer = (
        GridSearchCV(make_pipeline(StandardScaler(), kind()), grid).fit(rows, labels)
        for kind in PAIRS[0]
    )
    assert np.allclose(own.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"])


@pytest.mark.parametrize(("kind", "peer_kind"), PAIRS)
def test_auto_picks_the_best_k_by_leave_one_out(rng, kind, peer_kind):
    rows = rng.normal(size=(150, 3))
    targets = (rows[:, 0] + rng.normal(size=150) > 0) * 1
    scores = [peer_kind(k).fit(rows, targets).score(None, targets) for k in range(1, 65)]
    assert kind("auto").fit(rows, targets).n_neighbors_ == np.argmax(scores) + 1
    assert kind("auto").fit(np.tile(rows, (2, 1)), np.tile(targets, 2)).n_neighbors_ > 2


def test_an_approximate_model_meets_its_recall_and_pickles(rng):
    rows, labels, queries = support.clustered(rng, 20_000, 64)
    model = KNeighborsClassifier(10, recall=0.9).fit(rows, labels)
    found = model.kneighbors(queries, return_distance=False)
    assert 0.89 <= support.recall(found, support.distances(queries, rows)) < 1
    finer = model.kneighbors(queries.astype(float) + 1e-9, return_distance=False)
    assert support.recall(finer, support.distances(queries, rows)) >= 0.89
    saved = pickle.dumps(model)
    assert len(saved) < 1.5 * rows.nbytes
    assert np.array_equal(pickle.loads(saved).kneighbors(queries)[1], found)


def test_an_approximate_model_fits_in_a_fork_of_a_process_that_used_openmp():
    script = """if True:
        import os, signal
        import numpy as np
        from nearkin.sklearn import KNeighborsClassifier
        from nearkin_server.faiss_loader import faiss
        from tests import support

        rows, labels, _ = support.clustered(np.random.default_rng(0), 20_000, 64)
        faiss.omp_set_num_threads(2)
        faiss.knn(rows[:100], rows, 1)
        if not os.fork():
            signal.alarm(60)
            model = KNeighborsClassifier(1, recall=0.9).fit(rows, labels)
            os._exit(int(model.score(rows[:100], labels[:100]) < 0.9))
        print(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"0\n"
