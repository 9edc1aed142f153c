"""Making in-process writes wait together, so that they are sure to share a commit."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import nearkin


def outcome(call):
    try:
        return np.asarray(call()).tolist()
    except nearkin.NearkinError as error:
        return type(error), str(error)


def together(db, name, calls):
    """The outcomes of calls that queue in this order, behind a write that changes nothing."""
    [collection] = db._transport.engine.resolve(name)
    calls, futures = [partial(db.collection(name).delete, []), *calls], []
    with ThreadPoolExecutor(len(calls)) as pool, collection._committing:
        for call in calls:
            futures.append(pool.submit(outcome, call))
            while len(collection._queue._waiting) < len(futures):
                assert not futures[-1].done(), futures[-1].result()
                time.sleep(0.0002)
    return [future.result() for future in futures[1:]]
