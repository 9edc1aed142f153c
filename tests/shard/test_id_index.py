"""Finding rows by id, over several segments."""

import numpy as np
import pytest
import xxhash

from nearkin_server.shard.apply import TAIL_ROWS


@pytest.mark.parametrize("kind", [int, str])
def test_ids_are_found_in_any_order_though_hashes_collide(local, rng, monkeypatch, kind):
    full_hash = xxhash.xxh3_64_intdigest
    monkeypatch.setattr(xxhash, "xxh3_64_intdigest", lambda data: full_hash(data) % 1000)
    shop, expected = local.create_collection("shop", 1, index="flat"), {}
    for label, size in enumerate([3 * TAIL_ROWS, TAIL_ROWS, 50, 50]):
        ids = list(map(kind, rng.choice(5000, size, replace=False).tolist()))
        shop.upsert(ids, np.ones((size, 1)), labels=[label] * size)
        expected |= dict.fromkeys(ids, label)
    wanted = list(map(kind, rng.integers(6000, size=3000).tolist()))
    for ids in (wanted, *([id] for id in wanted[:50])):
        found = [(row.id, row.label) for row in shop.get(ids, missing="skip")]
        assert found == [(id, expected[id]) for id in ids if id in expected]
