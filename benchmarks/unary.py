"""Plain unary searches under h2load (Debian's nghttp2-client), beside an empty grpcio handler.

    python -m benchmarks.unary [DIRECTORY]

The directory has an optimized collection "wordnet", and is left as it is. Without one, it is built.

h2load sends one file over and over, but reads it anew for each call. So eight of them run at once,
with eight calls under way each, and every millisecond each one's file gets another query.
"""

import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import nearkin
from benchmarks import datasets
from benchmarks.common import copy_of, free_port, in_turn, loaded, print_table, spread
from nearkin.core import connect, wire
from nearkin.core.rpc import SERVICE, path
from nearkin.core.vectors import Matrix
from nearkin.v1 import search_pb2
from nearkin_server.cli.launch import COMMAND, ServerProcess

CALLERS, ROUNDS, SECONDS = 8, 5, 2
WARM_UP_SECONDS = 0.3
WITHOUT_GATHERING = """
import runpy
from nearkin_server.transport.gathering import Gatherer

async def submit(self, calls, unary=False):
    self._dispatcher.dispatch(calls)

Gatherer.submit = submit
runpy.run_module("nearkin_server.cli.main", run_name="__main__")
"""


def protobuf(query):
    request = search_pb2.SearchRequest(collection="wordnet", k=10)
    wire.write_matrix(request.queries, Matrix(query[None]))
    return request.SerializeToString()


def as_json(query):
    # With numbers of one width, a file that is read while it is rewritten is still a query.
    values = ",".join(f"{value: .8f}" for value in query)
    return f'{{"collection": "wordnet", "k": 10, "queries": {{"values": [{values}]}}}}'.encode()


#: For each way to call: the body for a query, and h2load's flags.
GRPC = (
    lambda query: connect.enveloped(protobuf(query)),
    ["-c1", "-m8", "-H", "content-type: application/grpc", "-H", "te: trailers"],
)
HTTP = protobuf, ["--h1", "-c8", "-H", "content-type: application/proto"]
JSON = as_json, ["--h1", "-c8", "-H", "content-type: application/json"]
SERVERS = [
    (COMMAND, [], {"gRPC": GRPC, "HTTP, protobuf": HTTP, "HTTP, JSON": JSON}),
    ([sys.executable, "-c", WITHOUT_GATHERING], [], {"gRPC, without gathering": GRPC}),
    (COMMAND, ["--native"], {"gRPC, native": GRPC}),
]


def serve_nothing(port, ready):
    import grpc
    import uvloop

    async def nothing(request, context):
        return b""

    async def serve():
        server = grpc.aio.server()
        handlers = {"Search": grpc.unary_unary_rpc_method_handler(nothing)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        ready.set()
        await server.wait_for_termination()

    uvloop.run(serve())


def h2load(url, flags, bodies, least_bytes):
    """Calls a second. A response must have `least_bytes`, since gRPC's errors have status 200."""
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.NamedTemporaryFile()) for _ in range(CALLERS)]

        def vary():
            for file in files:
                os.pwrite(file.fileno(), next(bodies), 0)

        vary()
        # The warm-up covers the time in which the others start.
        warm_up = f"{WARM_UP_SECONDS * 1000:.0f}ms"
        command = ["h2load", *flags, "-D", f"{SECONDS}s", "--warm-up-time", warm_up]
        runs = [
            subprocess.Popen(
                [*command, "-d", file.name, url + path("Search")], stdout=subprocess.PIPE
            )
            for file in files
        ]
        while runs[-1].poll() is None:
            vary()
            time.sleep(0.001)
        outputs = b"".join(run.communicate()[0] for run in runs).decode()

    def total(pattern):
        return sum(map(int, re.findall(pattern, outputs)))

    calls = total(r"(\d+) succeeded")
    assert calls and not total(r"(\d+) failed"), outputs
    assert total(r"\((\d+)\) data") >= least_bytes * calls, "the answers had no neighbours"
    return calls / SECONDS


def measure(directory, queries):
    context, port = multiprocessing.get_context("spawn"), free_port()
    ready = context.Event()
    empty = context.Process(target=serve_nothing, args=(port, ready), daemon=True)
    empty.start()
    ready.wait()

    def load(url, way, least_bytes):
        encode, flags = way
        bodies = itertools.cycle([encode(query) for query in queries])
        return lambda: h2load(url, flags, bodies, least_bytes)

    rows = []
    for command, flags, ways in SERVERS:
        with ServerProcess(directory, "--http-port", "0", *flags, command=command) as server:
            with nearkin.Client(server.url) as db:
                db.collection("wordnet").search(queries)
            works = {"empty": load(f"http://127.0.0.1:{port}", GRPC, 0)}
            for name, way in ways.items():
                works[name] = load(
                    f"http://{server.address}" if way is GRPC else server.url, way, 150
                )
            rates = in_turn(works, ROUNDS)
        for name in ways:
            ratio = np.median(rates[name] / rates["empty"])
            rows.append([name, spread(rates[name]), spread(rates["empty"]), f"{ratio:.2f}"])
    empty.terminate()
    print_table(["calls", "searches/s", "empty grpcio handler, calls/s", "ratio"], rows)


def main():
    data = datasets.load("wordnet")
    with ExitStack() as stack:
        if sys.argv[1:]:
            directory = stack.enter_context(copy_of(sys.argv[1]))
        else:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            with nearkin.open(directory) as db:
                loaded(db, data).optimize()
        measure(Path(directory), data.queries)


if __name__ == "__main__":
    main()
