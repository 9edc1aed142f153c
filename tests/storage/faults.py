"""Runs one workload again and again, with a fault before or after its nth durable step.

Each run is a fork, so that this process imports only once and never runs Faiss itself.
"""

import errno
import itertools
import logging
import os
import pickle
import shutil
import sqlite3
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas  # noqa: F401  Arrow would import it in each fork

import nearkin
import nearkin_server.transport.in_process  # noqa: F401
from nearkin_server import workers
from nearkin_server.storage.sqlite import Sqlite
from tests.ledger import DIM, Ledger
from tests.storage.together import together

UNREACHED = 3


def inject(fault, nth, crash):
    steps, crashing = itertools.count(), threading.Lock()

    def guarded(real, error, applies=lambda *_: True):
        def step():
            with crashing:  # no other thread may go on to commit
                if next(steps) == nth:
                    if fault == "crash":
                        crash()
                    raise error

        def call(*arguments):
            if not applies(*arguments):
                return real(*arguments)
            step()
            result = real(*arguments)
            step()
            return result

        return call

    def is_write(database, statement, *_):
        database.writing = "IMMEDIATE" in statement if "BEGIN" in statement else database.writing
        return statement == "COMMIT" and database.writing

    refusal = sqlite3.OperationalError("disk I/O error")
    refusal.sqlite_errorcode = sqlite3.SQLITE_IOERR
    os.fsync = guarded(os.fsync, OSError(errno.EIO, "injected"))
    os.replace = guarded(os.replace, OSError(errno.EIO, "injected"))
    Sqlite._execute = guarded(Sqlite._execute, refusal, is_write)
    return steps


def work(directory, fault, nth):
    ledgers = [Ledger(0, 6000), *(Ledger(number, 10) for number in range(600, 603))]

    def end(status=0):
        directory.with_suffix(".ledger").write_bytes(pickle.dumps(ledgers))
        os._exit(status)

    def until_done(call):
        for _ in range(2):
            with suppress(nearkin.NearkinError, OSError):
                return call()
        return call()

    def write(action, size, ledger=ledgers[0]):
        try:
            ledger.write(shop, action, size)
        except nearkin.NearkinError:
            shop.delete([])  # any write brings in one that took effect in spite of its error
            ledger.check(shop)

    steps = inject(fault, nth, end)
    db = until_done(lambda: nearkin.open(directory))
    shop = until_done(lambda: db.create_collection("shop", DIM, index="ivf", exist_ok=True))
    write("upsert", 4200)
    until_done(shop.wait_until_indexed)
    write("delete", 3000)
    write("update", 100)
    until_done(shop.optimize)
    together(db, "shop", [partial(write, "upsert", 5, ledger) for ledger in ledgers])
    db.close()
    end(UNREACHED if next(steps) <= nth else 0)


def verify(directory):
    ledgers = pickle.loads(directory.with_suffix(".ledger").read_bytes())
    with nearkin.open(directory) as db:
        shop = db.create_collection("shop", DIM, exist_ok=True)
        for ledger in ledgers:
            ledger.check(shop)
        os._exit(0)  # closing would wait for an index


def in_fork(function, *arguments):
    if (child := os.fork()) == 0:
        try:
            function(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, UNREACHED), arguments
    return status


if __name__ == "__main__":
    logging.disable()
    workers.cores()
    directory = Path(sys.argv[2]) / "data"
    for nth in itertools.count():
        status = in_fork(work, directory, sys.argv[1], nth)
        in_fork(verify, directory)
        shutil.rmtree(directory)
        if status == UNREACHED:
            break
    print(nth)
