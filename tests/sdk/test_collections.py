import numpy as np
import pytest

import nearkin
from nearkin import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound


def test_create_list_and_drop(db, create):
    shop = create(3, metric="euclidean", dtype=np.float64)
    shop.add([[1, 2, 3]], labels=["a"], metadata={"price": [1.5]})
    info = shop.info()
    assert (info.dim, info.metric, info.dtype, info.recall) == (3, "l2", "float64", 0.95)
    assert (info.rows, info.index, info.requested_index) == (1, "flat", "auto")
    assert info.columns == {"id": "int", "label": "string", "price": "float"}
    assert info.bytes > 0
    assert shop.name in db.list_collections()
    db.drop_collection(shop.name)
    assert shop.name not in db.list_collections()
    for call in (shop.count, shop.info, lambda: db.drop_collection(shop.name)):
        with pytest.raises(NotFound, match=shop.name):
            call()


def test_exist_ok_compares_only_what_is_stated(db, create):
    shop = create(metric="cosine", recall=0.9)
    shop.add([1, 2])
    with pytest.raises(AlreadyExists, match="exist_ok"):
        db.create_collection(shop.name, 2)
    assert db.create_collection(shop.name, 2, exist_ok=True).count() == 1
    with pytest.raises(AlreadyExists, match="metric='cosine', not 'l2'"):
        db.create_collection(shop.name, 2, metric="l2", exist_ok=True)
    with pytest.raises(AlreadyExists, match="dim=2, not 3"):
        db.create_collection(shop.name, 3, exist_ok=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": 0}, "at least 1"),
        ({"dim": 2.5}, "integer"),
        ({"dim": 10**6}, "limit of 65,536"),
        ({"metric": "jaccard"}, "one of 'l2'"),
        ({"index": "lsh"}, "one of 'auto'"),
        ({"dtype": "int32"}, "one of 'float32'"),
        ({"recall": 0}, "above 0"),
        ({"recall": float("nan")}, "above 0"),
        ({"index": "ivf", "metric": "l1"}, "cannot serve"),
        ({"index": "kdtree", "metric": "dot"}, "true distance"),
    ],
)
def test_impossible_settings_are_refused(db, create, settings, message):
    before = db.list_collections()
    with pytest.raises(InvalidArgument, match=message):
        create(**settings)
    assert db.list_collections() == before


@pytest.mark.parametrize("name", ["../up", "a/b", "Ünï côde", "'; DROP TABLE heads; --", "."])
def test_any_printable_name_stays_a_name(db, name):
    db.create_collection(name, 1).add([1])
    assert db.collection(name).info().name == name
    db.drop_collection(name)


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 256, "@uid", 7])
def test_bad_names(db, name):
    with pytest.raises(InvalidArgument, match="name"):
        db.create_collection(name, 1)


def test_aliases(db, create):
    old, new = create(), create()
    old.add([1, 1], labels=["old"])
    new.add([1, 1], labels=["new"])
    live = db.collection("live")
    db.set_aliases({"live": old.name, "next": new.name})
    assert live.classify([0, 0], k=1).labels[0] == "old"
    assert live.info().aliases == ("live",)
    with pytest.raises(NotFound):
        db.set_aliases({"live": new.name, "next": "nowhere"})
    assert db.list_aliases() == {"live": old.name, "next": new.name}
    with pytest.raises(FailedPrecondition, match="alias 'live'"):
        db.drop_collection(old.name)
    with pytest.raises(FailedPrecondition, match="is an alias"):
        db.drop_collection("live")
    with pytest.raises(AlreadyExists):
        db.create_collection("live", 2)
    with pytest.raises(AlreadyExists):
        db.set_aliases({old.name: new.name})
    db.set_aliases({"live": "next", "next": None})
    assert list(live.classify([0, 0], k=1).classes) == ["new"]
    db.drop_collection(old.name)
    db.set_aliases({"live": None})
    assert db.list_aliases() == {}


def test_a_scan_stays_on_its_collection_when_the_alias_moves(db, create):
    old, new = create(), create()
    old.add(np.zeros((6, 2)))
    new.add(np.ones((6, 2)))
    db.set_aliases({"moving": old.name})
    pages = db.collection("moving").scan(page_size=2)
    seen = [next(pages)]
    db.set_aliases({"moving": new.name})
    seen += pages
    db.set_aliases({"moving": None})
    assert np.array_equal(np.concatenate([page.vectors for page in seen]), np.zeros((6, 2)))


def test_errors_form_one_tree():
    assert issubclass(InvalidArgument, ValueError)
    kinds = nearkin.NearkinError.__subclasses__()
    assert len({kind.code for kind in kinds}) == 10
    assert {kind.__name__ for kind in kinds} <= set(nearkin.__all__)
