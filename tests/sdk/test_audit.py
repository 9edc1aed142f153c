import numpy as np
import pytest
from sklearn.datasets import load_digits

from nearkin import col
from tests import support

DIGITS, NUMBERS = load_digits(return_X_y=True)


@pytest.mark.parametrize("metric", ["l2", "l1", "cosine"])
def test_planted_faults_come_first(create, rng, metric):
    labels, flipped = NUMBERS.astype(str).astype(object), rng.choice(1700, 40, replace=False) + 20
    labels[flipped] = ((NUMBERS[flipped] + 3) % 10).astype(str)
    labels[[0, 1, 2]] = "rare", "rare", None
    shop = create(64, metric=metric)
    shop.add(DIGITS, labels=labels)
    shop.upsert([5000, 5001, 5002], DIGITS[[7, 7, 9]] + [[0], [0.01], [0]])
    shop.upsert([6000], [16 * (np.arange(64) % 8 == 0)])
    audit = shop.audit()
    suspects = audit.suspect_labels
    assert np.isin(flipped, suspects.ids).mean() >= 0.95
    assert np.isin(suspects.ids[:40], flipped).mean() >= 0.8  # some digits are misleading as drawn
    is_flip = np.isin(suspects.ids, flipped)
    assert (suspects.suggested == NUMBERS[suspects.ids].astype(str))[is_flip].mean() >= 0.9
    assert suspects.labels.tolist() == labels[suspects.ids].tolist()
    assert (np.diff(suspects.scores) <= 0).all()
    assert audit.rare_labels.tolist() == ["rare"]
    assert not {0, 1, 2} & set(suspects.ids)
    assert [group.tolist() for group in audit.duplicates.groups] == [[7, 5000, 5001], [9, 5002]]
    assert (audit.outliers.ids[0], audit.rows) == (6000, 1801)
    assert len(audit.outliers) < 10
    few = shop.audit(limit=3).suspect_labels
    assert (few.ids.tolist(), few.total) == (suspects.ids[:3].tolist(), len(suspects))


def test_wrong_numbers(create, rng):
    rows = rng.random((500, 2))
    values = rows[:, 0] + 0.05 * rng.normal(size=500)
    values[[3, 77]] += [2, -5]
    shop = create()
    shop.add(rows, labels=values)
    suspects = shop.audit().suspect_labels
    assert suspects.ids[:2].tolist() == [77, 3]
    assert suspects.suggested[:2] == pytest.approx(rows[[77, 3], 0], abs=0.1)
    assert shop.audit(where=col("id") < 50).suspect_labels.ids[0] == 3


def test_under_dot_copies_and_long_rows_are_found(create, rng):
    rows = rng.normal(size=(300, 16))
    rows[5], rows[9] = rows[4], 30 * rows[9]
    shop = create(16, metric="dot")
    shop.add(rows)
    audit = shop.audit()
    assert (audit.duplicates.ids.tolist(), audit.outliers.ids.tolist()) == ([4, 5], [9])


@pytest.mark.parametrize("metric", support.METRICS)
@pytest.mark.parametrize("rows", [0, 1, 2, 40])
def test_few_rows_or_all_alike(local, metric, rows):
    shop = local.create_collection("shop", 2, metric=metric)
    shop.add(np.ones((rows, 2)), labels=["a"] * rows)
    audit = shop.audit()
    assert len(audit.suspect_labels) == len(audit.outliers) == 0
    assert audit.duplicates.group.tolist() == [0] * rows * (rows > 1)


@pytest.mark.parametrize("shape", ["blobs", "rings"])
def test_flips_rank_above_hard_rows(local, rng, shape):
    """Among blobs in many dimensions a linear model sees more than a vote. On rings it is lost."""
    truth = rng.integers(8, size=1200)
    if shape == "blobs":
        rows = 0.55 * rng.normal(size=(8, 60))[truth] + rng.normal(size=(1200, 60))
        rows[:, :15] *= 3
    else:
        angles = rng.uniform(0, 2 * np.pi, 1200)
        rows = (1 + truth % 3 + 0.2 * rng.normal(size=1200))[:, None] * np.c_[
            np.cos(angles), np.sin(angles)
        ]
        truth %= 3
    labels = np.where(np.arange(1200) < 60, (truth + 1) % (truth.max() + 1), truth)
    shop = local.create_collection("shop", rows.shape[1])
    shop.add(rows, labels=labels)
    assert (shop.audit().suspect_labels.ids[:60] < 60).mean() > 0.7
