"""Plain unary searches under h2load (Debian's nghttp2-client), beside an empty grpcio handler."""

import multiprocessing
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import nearkin
from benchmarks import datasets
from benchmarks.common import free_port, in_turn, loaded, print_table, spread
from nearkin.core import wire
from nearkin.core.rpc import SERVICE, path
from nearkin.core.vectors import Matrix
from nearkin.v1 import search_pb2
from nearkin_server.cli.launch import COMMAND, ServerProcess

CALLS = 10_000
WITHOUT_GATHERING = """
import runpy
from nearkin_server.transport.gathering import Gatherer

async def submit(self, calls, unary=False):
    self._dispatcher.dispatch(calls)

Gatherer.submit = submit
runpy.run_module("nearkin_server.cli.main", run_name="__main__")
"""
SERVERS = [
    ("grpcio", COMMAND, []),
    ("grpcio, without gathering", [sys.executable, "-c", WITHOUT_GATHERING], []),
    ("native", COMMAND, ["--native"]),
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


def h2load(address, body):
    command = ["h2load", "-n", str(CALLS), "-c", "4", "-m", "16", "-d", body]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    output = subprocess.check_output([*command, f"http://{address}{path('Search')}"], text=True)
    assert f"{CALLS} succeeded" in output, output
    return float(re.search(r"([\d.]+) req/s", output)[1]), int(
        re.search(r"\((\d+)\) data", output)[1]
    )


def measure(directory, query):
    request = search_pb2.SearchRequest(collection="wordnet", k=10)
    wire.write_matrix(request.queries, Matrix(query[None]))
    context, port = multiprocessing.get_context("spawn"), free_port()
    ready = context.Event()
    empty = context.Process(target=serve_nothing, args=(port, ready), daemon=True)
    empty.start()
    ready.wait()
    with tempfile.NamedTemporaryFile() as body:
        body.write(struct.pack(">BI", 0, request.ByteSize()) + request.SerializeToString())
        body.flush()

        def search(address):
            rate, received = h2load(address, body.name)
            assert received > 160 * CALLS, "the calls were answered without neighbours"
            return rate

        rows = []
        for name, command, flags in SERVERS:
            with ServerProcess(directory, *flags, command=command) as server:
                works = {
                    "empty": lambda: h2load(f"127.0.0.1:{port}", body.name)[0],
                    name: lambda: search(server.address),
                }
                base, ours = in_turn(works, 5).values()
            rows.append([name, spread(ours), spread(base), f"{sorted(ours / base)[2]:.2f}"])
    empty.terminate()
    print_table(["server", "searches/s", "empty grpcio handler, calls/s", "ratio"], rows)


def main():
    data = datasets.load("wordnet")
    with tempfile.TemporaryDirectory() as directory:
        with nearkin.open(directory) as db:
            loaded(db, data).optimize()
        measure(Path(directory), data.queries[0])


if __name__ == "__main__":
    main()
