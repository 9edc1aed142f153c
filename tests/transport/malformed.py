"""Ways to spoil a sound request: in its fields, its bytes, its JSON and its HTTP."""

import gzip
import json
from contextlib import suppress
from functools import cache

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from nearkin.core import connect
from nearkin.core.rpc import SERVICE
from tests.transport import sound, wires

REQUEST_TYPES = {method.name: GetMessageClass(method.input_type) for method in SERVICE.methods}
STREAMS = ("Backup", "Exchange")

NAMES = [*sound.COLLECTIONS, "table", "spare", "new", "mapped"]
TEXTS = [*NAMES, *sound.cells(0), "", "id", "label", "size", "town", "a", "\0stamp", "@", "../x"]
TEXTS += ["é\n", "x" * 70_000, "l2:9", "2026-05-01", "0000-01-01T25:00+99", '{"a": [1e999]}', "[1"]
FLOATS = [0, 0.5, 1, -1, 2, 1e-320, 1e38, 1e308, -1e308, float("nan"), float("inf")]
INTEGERS = [0, 1, 2, 3, 7, -1, 1000, 100_000, 2**31 - 1, 2**32 - 1, 2**63 - 1, -(2**63)]
JSON_VALUES = [None, True, "", "x", "NaN", 1.5, 10**30, 1e308, [], [None], [[1]], [1, "2"], {}]
# These are near the short forms of columns, vectors and enums.
JSON_VALUES += [[1, 2], [[1, 2], [3]], [[], []], [[[1]]], [True, 1e308], ["a", None], [2**63], "lt"]
JSON_VALUES += [[{}], [{"size": 1, "town": "a"}, {"size": [1]}], [{"": None}, 1], [["a"], {"a": 1}]]
HEADERS = {
    "content_length": [None, 0, 1, -1, "1e3", "2, 2", 10**6, 10**30],
    "content_type": [None, "", "text/plain", "application/proto", "application/connect+json"],
    "content_encoding": ["gzip", "br", "gzip, gzip"],
    "transfer_encoding": ["chunked", "gzip", "chunked, chunked"],
    "connect_timeout_ms": [0, 1, -1, "²", 10**12],
    "connect_protocol_version": [2, ""],
    "connection": ["close", "upgrade", "keep-alive"],
    "upgrade": ["h2c"],
    "expect": ["100-continue", "x"],
    "host": [None, "[", "[::1", "a.b:c", "\x7f"],
    "origin": ["null"],
    "authorization": ["Bearer é", ""],
    "verb": ["GET", "HEAD", "CONNECT", "PRI", ""],
    "padding": ["x" * 70_000],
}
#: The share of requests that each method gets is in proportion to this. Those with many fields get
#: more, and those that take milliseconds get fewer. Any other has 2.
WEIGHTS = {"Search": 30, "Recommend": 12, "Similar": 10, "Upsert": 10, "Count": 8, "Within": 6}
WEIGHTS |= dict.fromkeys(["Classify", "Regress", "Update", "Exchange", "Get", "Scan"], 5)
WEIGHTS |= dict.fromkeys(["Evaluate", "Audit", "Learn", "Backup", "Optimize", "GetServer"], 0.7)
_SEARCHES = ("Search", "Within", "Similar", "Recommend", "Classify", "Count")


def scalar(rng, field):
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice([1, 7, 8, 16, 32]))
    choices = {field.TYPE_STRING: TEXTS, field.TYPE_BOOL: [True, False]}
    choices |= {field.TYPE_DOUBLE: FLOATS, field.TYPE_FLOAT: FLOATS}
    if field.enum_type:
        return rng.randrange(len(field.enum_type.values) + 1)
    return rng.choice(choices.get(field.type, INTEGERS))


def mutate(rng, message):
    present = [field for field, _ in message.ListFields() if field.message_type]
    field = rng.choice(present if present and rng.random() < 0.6 else message.DESCRIPTOR.fields)
    value, inner = getattr(message, field.name), field.message_type
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif inner and inner.GetOptions().map_entry:
        key = rng.choice(sorted(value) if value and rng.random() < 0.7 else TEXTS)
        own = inner.fields_by_name["value"]
        mutate(rng, value[key]) if own.message_type else value.update({key: scalar(rng, own)})
    elif inner and hasattr(value, "add"):
        mutate(rng, rng.choice(value) if value and rng.random() < 0.8 else value.add())
    elif inner:
        mutate(rng, value)
    elif not hasattr(value, "extend"):
        setattr(message, field.name, scalar(rng, field))
    elif value and rng.random() < 0.5:  # The length still fits, so the value itself is reached.
        value[rng.randrange(len(value))] = scalar(rng, field)
    else:
        value[:] = [scalar(rng, field) for _ in range(rng.choice([1, 2, 2, 4]))]


def damaged(rng, data):
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(3) :]


class Spoiler:
    """Makes malformed requests from sound ones, which are serialised and by method."""

    def __init__(self, rng, requests):
        self._rng, self._sound = rng, {"Backup": [b""], "Exchange": [b""], **requests}
        #: The fields that have been set in some request.
        self.fields = set()

    def protobuf(self, methods=tuple(REQUEST_TYPES)):
        """A method's name, and a request for it."""
        rng = self._rng
        [name] = rng.choices(methods, [WEIGHTS.get(name, 2) for name in methods])
        request = REQUEST_TYPES[name].FromString(rng.choice(self._sound[name]))
        if name == "Exchange":
            for id in range(rng.randint(1, 3)):
                method, inner = self.protobuf()
                request.calls.add(id=id, method=method, request=inner)
        elif name == "Backup":
            request.names.append(rng.choice(NAMES))
        elif getattr(request, "collection", "") == "l2" and rng.random() < 0.6:
            is_indexed = name in _SEARCHES and rng.random() < 0.1
            request.collection = sound.INDEXED if is_indexed else rng.choice(NAMES[:6])
        for _ in range(rng.choice([1, 1, 2, 3]) if request.DESCRIPTOR.fields else 0):
            with suppress(ValueError):  # The number does not fit the field.
                mutate(rng, request)
        if len(self.fields) < len(request_fields()):
            self.fields.update(fields_in(request))
        if hasattr(request, "where") and rng.random() < 0.01:
            is_boost = hasattr(request, "boost") and rng.random() < 0.5
            node, step = (request.boost, "log1p") if is_boost else (request.where, "negated")
            for _ in range(rng.choice([33, 90, 300])):
                node = getattr(node, step)
            node.SetInParent()
        data = request.SerializeToString()
        if rng.random() < 0.12:
            data = damaged(rng, data)
        return name, data[: rng.randrange(len(data) + 1)] if rng.random() < 0.03 else data

    def http(self, is_json):
        """A method's name, a body and its headers."""
        rng, (name, body) = self._rng, self.protobuf()
        if is_json:
            document = {}
            with suppress(DecodeError, json_format.Error, RecursionError, ValueError):
                document = json_format.MessageToDict(REQUEST_TYPES[name].FromString(body))
            body = json.dumps(self._json(document) if rng.random() < 0.4 else document).encode()
        is_stream, is_gzipped = name in STREAMS, rng.random() < 0.1
        kind = ("connect+" if is_stream else "") + ("json" if is_json else "proto")
        headers = {"content-type": f"application/{kind}"}
        if is_gzipped:
            body = gzip.compress(body, 1, mtime=0)
            headers["connect-content-encoding" if is_stream else "content-encoding"] = "gzip"
        if is_stream:
            body = connect.enveloped(body, connect.COMPRESSED if is_gzipped else 0)
        return name, damaged(rng, body) if rng.random() < 0.05 else body, headers

    def framing(self):
        """All the bytes of a connection, which has up to three requests."""
        rng, requests = self._rng, []
        for _ in range(rng.choice([1, 1, 2, 3])):
            name, body, headers = self.http(is_json=rng.random() < 0.2)
            headers = {header.replace("-", "_"): value for header, value in headers.items()}
            if rng.random() < 0.3:
                body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
                headers |= {"transfer_encoding": "chunked", "content_length": None}
            for header in rng.sample(list(HEADERS), rng.randrange(3)):
                headers[header] = rng.choice(HEADERS[header])
            requests.append(wires.request(name, body, **headers))
        data = b"".join(requests)
        for _ in range(rng.randint(1, 2)):
            data = damaged(rng, data)
        return data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data

    def _json(self, value):
        rng = self._rng
        if not (value and isinstance(value, dict | list)) or rng.random() < 0.2:
            return rng.choice(JSON_VALUES)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = self._json(value[key])
        return value


def fields_in(message):
    """The full name of each field that is set, at any depth."""
    for field, value in message.ListFields():
        yield field.full_name
        if not (inner := _message_type(field)):
            continue
        is_map, is_one = inner is not field.message_type, hasattr(value, "ListFields")
        for own in value.values() if is_map else [value] if is_one else value:
            yield from fields_in(own)


@cache
def request_fields():
    """The full name of each field that any request can have."""
    names, waiting = set(), [method.input_type for method in SERVICE.methods]
    while waiting:
        for field in waiting.pop().fields:
            if field.full_name not in names and (inner := _message_type(field)):
                waiting.append(inner)
            names.add(field.full_name)
    return names


def _message_type(field):
    """That of a field or of a map's values, if it is one of the contract's own."""
    inner = field.message_type
    if inner and inner.GetOptions().map_entry:
        inner = inner.fields_by_name["value"].message_type
    return inner if inner and inner.file.package == SERVICE.file.package else None
