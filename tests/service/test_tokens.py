import numpy as np
import pytest
import xxhash

from nearkin.v1.rows_pb2 import UpdateRequest, UpsertRequest
from nearkin_server.service.tokens import request_of


@pytest.mark.parametrize("type", [UpsertRequest, UpdateRequest])
@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize("rows", [1, 3000])
def test_a_digest_is_that_of_the_whole_request_at_any_size(rng, type, is_packed, rows):
    values = rng.random(rows * 100, np.float32)
    vectors = {"packed": values.tobytes()} if is_packed else {"values": values.tolist()}
    vectors |= {"rows": rows, "dim": 100, "feature_names": ["x", "y"]}
    metadata = {name: {"strings": [name] * rows} for name in "zebra"}
    batch = {"ids": {"ints": range(rows)}, "vectors": vectors, "metadata": metadata}
    request = type(collection="shop", request_id="a", rows=batch)
    whole = xxhash.xxh3_64_hexdigest(request.SerializeToString(deterministic=True))
    assert request_of(request).digest == type.__name__ + whole
