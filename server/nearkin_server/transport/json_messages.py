"""Protobuf messages from JSON and back, and a process that converts the large ones.

A JSON parser holds the interpreter's lock until it is done, so in any thread of the server a
large document would stop the event loop. Run as a program, this module is that process.
"""

import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import orjson
from google.protobuf import descriptor_pool, json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

import nearkin.v1.service_pb2  # noqa: F401  # This defines every message.
from nearkin.errors import InvalidArgument, ResourceExhausted
from nearkin_server.transport.json_shapes import VECTORS, field_of, spell_out

#: json_format takes a few microseconds for each value, so this much is worth a few milliseconds.
QUICK_BYTES = 2 << 10
_FLOATS = (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
_SIZE = struct.Struct("<Q")


class TooSlow(Exception):
    """The conversion would hold up the event loop, and has not been done."""


def from_json(type_name: str, text: bytes, quickly: bool = False) -> bytes:
    """The serialised message. Unknown fields are refused, so a misspelt filter is not ignored."""
    message = _new(type_name)
    try:
        document = orjson.loads(text)
        if not isinstance(document, dict):
            raise ValueError("it is not an object")
        arrays = list(_take_floats(document, message.DESCRIPTOR, ()))
        if quickly and len(orjson.dumps(document)) > QUICK_BYTES:
            raise TooSlow
        document = spell_out(document, message.DESCRIPTOR)
        arrays += _take_floats(document, message.DESCRIPTOR, ())  # These are from short forms.
        json_format.ParseDict(document, message)
        for names, numbers in arrays:
            field = message
            for name in names:
                field = getattr(field, name)
            field.extend(numbers)
    except (json_format.ParseError, ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())[:500]
        raise InvalidArgument(f"the request cannot be read as JSON: {cause}") from None
    serialised: bytes = message.SerializeToString()
    return serialised


def to_json(type_name: str, serialised: bytes) -> bytes:
    message = _new(type_name)
    message.ParseFromString(serialised)
    return orjson.dumps(json_format.MessageToDict(message))


def _new(type_name: str) -> Any:
    return GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(type_name))()


def _take_floats(
    document: dict[str, Any], message_type: Any, names: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], list[float]]]:
    """Take the arrays of floats out of a document, each with the names that lead to its field.

    They are most of a request, and protobuf copies one far faster than json_format reads it.
    """
    for key, value in document.items():
        field = field_of(message_type, key)
        if field is None:
            continue
        if isinstance(value, dict) and field.message_type and field.has_presence:
            yield from _take_floats(value, field.message_type, (*names, field.name))
        elif field.type in _FLOATS and isinstance(value, list) and _are_numbers(value):
            document[key] = []  # json_format still refuses it if the field is not repeated.
            yield (*names, field.name), value
        elif field.message_type is VECTORS and isinstance(value, list) and _are_numbers(value):
            document[key] = {}  # One vector in its short form is as quick as in the standard one.
            yield (*names, field.name, "doubles"), value


def _are_numbers(values: list[Any]) -> bool:
    return set(map(type, values)) <= {int, float}


_CONVERSIONS: dict[bytes, Callable[[str, bytes], bytes]] = {
    b"from_json": from_json,
    b"to_json": to_json,
}


class JsonProcess:
    """A child process that converts one message at a time. It starts when it is first needed.

    One thread converts with it, and any other may close it.
    """

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def convert(self, conversion: Callable[..., bytes], type_name: str, data: bytes) -> bytes:
        """Run `from_json` or `to_json` in the child."""
        if self._child is None or self._child.poll() is not None:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            # In a session of its own, it outlives a Ctrl-C while the server drains.
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        child = self._child
        assert child.stdin and child.stdout
        try:
            _send(child.stdin, conversion.__name__.encode(), type_name.encode(), data)
            fault, result = _receive(child.stdout), _receive(child.stdout)
        except (EOFError, BrokenPipeError):
            self.close()
            raise ResourceExhausted(
                "the server could not convert this much JSON; send less at once, or use protobuf"
            ) from None
        if fault:
            raise InvalidArgument(fault.decode())
        return result

    def close(self) -> None:
        if child := self._child:
            child.kill()
            child.wait()


def _send(pipe: IO[bytes], *parts: bytes) -> None:
    for part in parts:
        pipe.write(_SIZE.pack(len(part)))
        pipe.write(part)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    if len(prefix := pipe.read(_SIZE.size)) == _SIZE.size:
        [size] = _SIZE.unpack(prefix)
        if len(part := pipe.read(size)) == size:
            return part
    raise EOFError


def _convert_next(source: IO[bytes], sink: IO[bytes]) -> None:
    conversion, type_name, data = (_receive(source) for _ in range(3))
    try:
        _send(sink, b"", _CONVERSIONS[conversion](type_name.decode(), data))
    except InvalidArgument as error:
        _send(sink, str(error).encode(errors="replace"), b"")


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, MemoryError):  # The server sees the pipe close.
        while True:
            _convert_next(sys.stdin.buffer, sys.stdout.buffer)
