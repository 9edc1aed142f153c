"""Writes that come at once may share a commit, and each still has its own outcome."""

from concurrent.futures import ThreadPoolExecutor

import nearkin


def test_each_of_many_concurrent_writes_has_its_own_outcome(create):
    shop = create(1)

    def write(number):
        try:
            [id] = shop.add([number, number] if number % 10 == 0 else [number]).tolist()
        except nearkin.InvalidArgument:
            return None
        assert shop.update([id], labels=[number]) == 1
        assert number % 3 or shop.delete([id]) == 1
        return id

    with ThreadPoolExecutor(16) as pool:
        ids = list(pool.map(write, range(100)))
    assert ids[::10] == [None] * 10
    assert sorted(id for id in ids if id is not None) == list(range(90))
    rows = shop.get(range(90), missing="skip")
    kept = {ids[number]: number for number in range(100) if number % 10 and number % 3}
    assert dict(zip(rows.ids.tolist(), rows.vectors[:, 0].tolist(), strict=True)) == kept
    assert rows.labels.tolist() == rows.vectors[:, 0].tolist()
