"""On SIGTERM, calls that are under way end in their own time."""

import time

import grpc
import numpy as np
import pytest

import nearkin
from nearkin._transport.common import RESPONSES
from nearkin.core.rpc import path
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.service import archive
from nearkin_server.service.methods import METHODS

# Longer than a stopping server waits once it believes that it has nothing left to do.
SLOW_SECONDS = 1.2


@pytest.mark.parametrize("flags", [[], ["--native"]])
def test_a_backup_that_is_read_slowly_is_whole(tmp_path, flags):
    with ServerProcess(tmp_path, *flags) as server, nearkin.Client(server.address) as db:
        shop = db.create_collection("shop", 1024, index="flat")
        shop.add(np.ones((12_000, 1024), np.float32))
        assert shop.count() == 12_000  # This leaves an idle stream open.
        parts = archive.fetch(db, [])
        next(parts)
        server.process.terminate()
        time.sleep(SLOW_SECONDS)
        rows = 0
        for part in parts:
            rows += archive.rows_in(part)
            # The last parts wait in buffers, when the server has nothing more to send.
            time.sleep(0.3 if rows > 7000 else 0)
        assert rows == 12_000
        db.close()
        assert server.process.wait(15) == 0


def test_a_request_that_arrives_slowly_is_answered(tmp_path):
    with ServerProcess(tmp_path) as server, grpc.insecure_channel(server.address) as channel:

        def upload():
            # Once a later call on the connection is answered, the server has these headers too.
            channel.unary_unary(path("ListCollections"))(b"")
            server.process.terminate()
            time.sleep(SLOW_SECONDS)
            request = METHODS["CreateCollection"].request(name="shop", settings={"dim": 1})
            yield request.SerializeToString()

        grpc.channel_ready_future(channel).result(15)
        response = channel.stream_unary(path("CreateCollection"))(upload(), timeout=15)
        assert RESPONSES["CreateCollection"].FromString(response).info.name == "shop"
        assert server.process.wait(15) == 0
