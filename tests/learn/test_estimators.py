"""The estimators with learn=True."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import neighbors
from sklearn.base import clone

from nearkin.sklearn import KNeighborsClassifier, KNeighborsRegressor


def test_a_classifier_votes_in_the_learned_space(rng):
    rows = rng.normal(size=(900, 10))
    labels = np.where(rows[:, 0] * rows[:, 1] > 0, "same", "other")
    model = KNeighborsClassifier("auto", metric="cosine", learn=True).fit(rows[:400], labels[:400])
    plain = clone(model).set_params(learn=False).fit(rows[:400], labels[:400])
    assert model.score(rows[400:], labels[400:]) > plain.score(rows[400:], labels[400:]) + 0.1

    points = model.scale_.transform(rows)
    peer = neighbors.KNeighborsClassifier(model.n_neighbors_).fit(points[:400], labels[:400])
    copy = pickle.loads(pickle.dumps(model))
    assert np.allclose(copy.predict_proba(rows[400:]), peer.predict_proba(points[400:]))
    assert (model.n_features_in_, model.metric) == (10, "cosine")
    with pytest.raises(ValueError, match="expecting 10 features"):
        model.predict(rows[:, :9])


def test_a_regressor_takes_a_table(rng):
    table = pd.DataFrame(rng.normal(size=(600, 6)), columns=list("abcdef"))
    table["town"] = rng.choice(["Ayr", "Bath", None], 600)
    prices = table.a + 2 * (table.town == "Bath")
    table.loc[::7, "b"] = np.nan
    model = KNeighborsRegressor(learn=True).fit(table[:400], prices[:400])
    assert model.score(table[400:], prices[400:]) > 0.95 > model.learning_.score_before
    assert set(list(model.learning_.importance)[:2]) == {"a", "town"}
    assert model.feature_names_in_.tolist() == table.columns.tolist()


def test_what_cannot_be_learned_is_refused(rng):
    rows, model = rng.normal(size=(30, 3)), KNeighborsClassifier(learn=True)
    for X, y, message in [
        (sparse.csr_array(rows), np.arange(30) % 2, "sparse"),
        (rows, np.zeros((30, 2)), "1d array"),
        (rows, rows[:, 0], "continuous"),
        (rows, np.arange(29) % 2, "inconsistent"),
        (rows * 0, np.arange(30) % 2, "distinct"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, y)
