"""Malformed requests get clear refusals, on every wire.

Set NEARKIN_FUZZ_REQUESTS for a longer run, and NEARKIN_SEED for another. `-s` shows the counts.
"""

import http.client
import json
import os
import random
import re
import resource
import socket
from collections import Counter, defaultdict
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

import grpc

import nearkin
from nearkin.core import connect
from nearkin.core.rpc import path
from nearkin.v1.service_pb2 import ExchangeRequest, ExchangeResponse
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.service.methods import METHODS
from tests.transport import sound
from tests.transport.malformed import REQUEST_TYPES, STREAMS, Spoiler, request_fields
from tests.transport.wires import Caller

REQUESTS = int(os.environ.get("NEARKIN_FUZZ_REQUESTS", 5500))
SEED = int(os.environ.get("NEARKIN_SEED", 0))
#: So many must set every field, and get every method to accept some on every wire.
THOROUGH = 100_000
CLEAR = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION"}
CLEAR |= {"RESOURCE_EXHAUSTED"}
#: Broken HTTP may also be refused for its head, run into its own timeout, or get no answer.
CLEAR_HTTP = {"no answer", *(f"HTTP {status}" for status in (100, 200, 400, 403, 404, 405, 409))}
CLEAR_HTTP |= {f"HTTP {status}" for status in (415, 429, 431, 501, 504)}
#: How often each wire is used. One use of the stream sends `STREAMED` requests.
WIRES = {"gRPC": 20, "gRPC stream": 2, "HTTP protobuf": 20, "HTTP JSON": 20, "broken HTTP": 20}
STREAMED = 16
READS = [name for name, method in METHODS.items() if not method.writes]


class Outcome(NamedTuple):
    """What became of one request."""

    method: str
    status: str
    message: str
    sent: object


class Sender:
    """Sends malformed requests on any wire, and gives their outcomes."""

    def __init__(self, server, spoiler):
        self._url, self._spoiler = server.url, spoiler
        options = [("grpc.max_receive_message_length", -1)]
        self._channel = channel = grpc.insecure_channel(server.address, options)
        self._calls = {
            name: (channel.unary_stream if name in STREAMS else channel.unary_unary)(path(name))
            for name in REQUEST_TYPES
        }
        self._http = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)

    def send(self, wire):
        match wire:
            case "gRPC":
                return [self._over_grpc()]
            case "gRPC stream":
                return self._over_stream()
            case "broken HTTP":
                return [self._broken()]
        return [self._over_http(is_json=wire == "HTTP JSON")]

    def close(self):
        self._channel.close()
        self._http.close()

    def _over_grpc(self):
        name, data = self._spoiler.protobuf()
        try:
            response = self._calls[name](data, timeout=60)
            answers = answers_in(response) if name == "Exchange" else []
            if name == "Backup":
                list(response)
        except grpc.RpcError as error:
            return Outcome(name, error.code().name, error.details(), data)
        for answer in answers:  # Each of these calls may have a timeout of its own.
            if status_of(answer) not in (*CLEAR, "DEADLINE_EXCEEDED"):
                return Outcome(name, status_of(answer), answer.message, data)
        return Outcome(name, "OK", "", data)

    def _over_stream(self):
        """A sound exchange of malformed reads."""
        request = ExchangeRequest()
        for id in range(STREAMED):
            name, data = self._spoiler.protobuf(READS)
            request.calls.add(id=id, method=name, request=data)
        answers = answers_in(self._calls["Exchange"](request.SerializeToString(), timeout=60))
        assert [answer.id for answer in answers] == list(range(STREAMED))
        return [
            Outcome(call.method, status_of(answer), answer.message, call.request)
            for call, answer in zip(request.calls, answers, strict=True)
        ]

    def _over_http(self, is_json):
        name, body, headers = self._spoiler.http(is_json)
        try:
            self._http.request("POST", path(name), body, headers)
            response = self._http.getresponse()
            answer, error = response.read(), None
        except (OSError, http.client.HTTPException) as failure:
            self._http.close()
            return Outcome(name, "dropped", repr(failure), (headers, body))
        if response.status != 200:
            error = json.loads(answer)
        elif name in STREAMS:
            error = json.loads(last_envelope(answer)).get("error")
        status, message = (error["code"].upper(), error["message"]) if error else ("OK", "")
        return Outcome(name, status, message, (headers, body))

    def _broken(self):
        data, answer = self._spoiler.framing(), b""
        with Caller(self._url) as caller, suppress(ConnectionError):
            caller.send(data)
            caller.socket.shutdown(socket.SHUT_WR)
            while piece := caller.socket.recv(1 << 20):
                answer += piece
        statuses = [f"HTTP {int(own)}" for own in re.findall(rb"HTTP/1.1 (\d{3}) [A-Z]", answer)]
        unclear = [status for status in statuses if status not in CLEAR_HTTP]
        return Outcome("", [*unclear, *statuses, "no answer"][0], repr(answer[-300:]), data)


def answers_in(responses):
    answers = [answer for own in responses for answer in ExchangeResponse.FromString(own).answers]
    return sorted(answers, key=lambda answer: answer.id)


def status_of(answer):
    return connect.CODES[answer.code][0].upper() if answer.code else "OK"


def last_envelope(stream):
    while True:
        flags, size = connect.ENVELOPE.unpack_from(stream)
        start = connect.ENVELOPE.size
        if flags == connect.END_OF_STREAM:
            return stream[start:]
        stream = stream[start + size :]


def outcomes_of(server, spoiler, rng):
    """An endless run of wires, each with the outcome of a request on it."""
    with closing(Sender(server, spoiler)) as sender, nearkin.Client(server.url) as db:
        while True:
            sound.refill(db)
            for wire in rng.choices(list(WIRES), WIRES.values(), k=1500):
                yield from ((wire, outcome) for outcome in sender.send(wire))


def test_malformed_requests_get_clear_refusals(tmp_path, pytestconfig):
    rng, counts, accepted, faults = random.Random(SEED), defaultdict(Counter), defaultdict(set), {}
    flags = "--http-port", "0", "--workers", str(pytestconfig.option.workers)
    with ServerProcess(tmp_path, *flags) as server:
        if hasattr(resource, "prlimit"):
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        spoiler = Spoiler(rng, sound.record(server.url))
        with closing(outcomes_of(server, spoiler, rng)) as outcomes:
            for number, (wire, outcome) in enumerate(islice(outcomes, REQUESTS)):
                counts[wire][outcome.status] += 1
                if outcome.status == "OK":
                    accepted[wire].add(outcome.method)
                # A long run goes on, so that it shows every kind of fault at once.
                if outcome.status not in CLEAR | CLEAR_HTTP or "out of memory" in outcome.message:
                    faults.setdefault(outcome[:3], (number, wire, str(outcome.sent)[:2000]))

    print(f"\n{REQUESTS:,} requests with seed {SEED}")
    print(f"They set {len(spoiler.fields)} of the {len(request_fields())} fields of requests.")
    for wire in WIRES:
        reach = f", where {len(accepted[wire])} RPCs accepted some" if accepted[wire] else ""
        print(f"{counts[wire].total():9,} by {wire}{reach}")
        for status, count in counts[wire].most_common():
            print(f"{count:18,} {status}")
    complaints = [line for line in server.lines if "ERROR" in line or "Warning" in line]
    assert not (faults or complaints), "\n".join([*map(str, faults.items()), "".join(server.lines)])
    assert counts.pop("broken HTTP")["HTTP 400"] > REQUESTS / 100
    for wire, own in counts.items():
        assert min(own["OK"], own["INVALID_ARGUMENT"]) > own.total() / 10
        methods = READS if wire == "gRPC stream" else REQUEST_TYPES
        assert accepted[wire] == set(methods) or REQUESTS < THOROUGH
    assert spoiler.fields == request_fields() or REQUESTS < THOROUGH
