"""Which shard holds a row."""

import numpy as np
import xxhash

from nearkin.core.columns import ID, Column
from nearkin_server.arrays import Ints
from nearkin_server.segment.columns import scrambled
from nearkin_server.shard.apply import numbered
from nearkin_server.storage.entries import Entry


def shard_of(ids: Column, shards: int) -> Ints:
    """Stored data depends on this, so it must never change."""
    if ids.type == "string":
        hashes = map(xxhash.xxh3_64_intdigest, map(str.encode, ids.values))
        return (np.fromiter(hashes, np.uint64, ids.size) % np.uint64(shards)).astype(np.int64)
    return scrambled(ids.values.astype(np.int64)) % shards


def own_part(entry: Entry, shard: int) -> Entry:
    """The rows of an entry that one shard holds."""
    shards = entry.state.schema.settings.shards
    if shards == 1:
        return entry
    batch = numbered(entry)  # A row's sequence number tells its place in the whole entry.
    own = shard_of(batch.columns[ID], shards) == shard
    return entry._replace(batch=batch.take(own), points=None)
