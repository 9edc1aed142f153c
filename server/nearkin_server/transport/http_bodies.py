"""HTTP bodies to serialised messages and back: gzip and JSON, each where it stalls nothing."""

import asyncio
import zlib
from concurrent.futures import ThreadPoolExecutor

from nearkin.core import connect, limits
from nearkin.core.rpc import SERVICE
from nearkin.errors import InvalidArgument
from nearkin_server.transport.http_routes import Route, body_too_large
from nearkin_server.transport.json_messages import (
    QUICK_BYTES,
    JsonProcess,
    TooSlow,
    from_json,
    to_json,
)

_REQUESTS = {method.name: method.input_type.full_name for method in SERVICE.methods}
_RESPONSES = {method.name: method.output_type.full_name for method in SERVICE.methods}
# This much is inflated, or parsed by orjson, in under a millisecond.
_SMALL_BYTES = 64 << 10
_INFLATED_AT_ONCE = 1 << 20
# The request of a stream is parsed on the event loop.
_STREAM_BYTES = 1 << 20


def decode_quickly(route: Route, body: bytes) -> bytes:
    """A unary call's serialised request. This raises `TooSlow` if it is for `Codec.decode`."""
    if len(body) > _SMALL_BYTES:
        raise TooSlow
    if route.is_gzipped:
        body = _gunzip(body, _SMALL_BYTES, TooSlow())
    return from_json(_REQUESTS[route.name], body, quickly=True) if route.is_json else body


def encode_quickly(route: Route, response: bytes) -> bytes:
    """A serialised response as JSON. This raises `TooSlow` if it is for `Codec.encode`."""
    if len(response) > QUICK_BYTES:
        raise TooSlow
    return to_json(_RESPONSES[route.name], response)


class Codec:
    """Converts the bodies that are too large for the event loop, which alone may call it.

    It inflates one and converts one at a time, which bounds the memory that they can take.
    """

    def __init__(self) -> None:
        self._gzip_thread = ThreadPoolExecutor(1, "nearkin-gzip")
        self._json_thread = ThreadPoolExecutor(1, "nearkin-json")
        self._json = JsonProcess()

    async def decode_stream(self, route: Route, body: bytes) -> bytes:
        """The one serialised message in the request of a stream."""
        start = connect.ENVELOPE.size
        flags, size = connect.ENVELOPE.unpack_from(body.ljust(start, b"\xff"))
        if flags not in (0, connect.COMPRESSED) or size != len(body) - start:
            raise InvalidArgument("over HTTP, the request of a stream is one enveloped message")
        if size > _STREAM_BYTES:
            raise body_too_large(_STREAM_BYTES)
        return await self.decode(route, body[start:], bool(flags), _STREAM_BYTES)

    async def decode(
        self, route: Route, body: bytes, is_gzipped: bool, most: int = limits.MESSAGE_BYTES
    ) -> bytes:
        if not (is_gzipped or route.is_json):
            return body

        def decode() -> bytes:
            data = _gunzip(body, most, body_too_large(most)) if is_gzipped else body
            if route.is_json:
                data = self._json.convert(from_json, _REQUESTS[route.name], data)
            if len(data) > most:
                raise body_too_large(most)
            return data

        thread = self._json_thread if route.is_json else self._gzip_thread
        return await asyncio.wrap_future(thread.submit(decode))

    async def encode(self, route: Route, response: bytes) -> bytes:
        if not route.is_json:
            return response
        try:
            return encode_quickly(route, response)
        except TooSlow:
            job = self._json_thread.submit(
                self._json.convert, to_json, _RESPONSES[route.name], response
            )
        return await asyncio.wrap_future(job)

    def close(self) -> None:
        self._gzip_thread.shutdown(wait=False, cancel_futures=True)
        self._json_thread.shutdown(wait=False, cancel_futures=True)
        self._json.close()


def _gunzip(body: bytes, most: int, too_large: Exception) -> bytes:
    """Inflate in short steps, so that a bomb is found before it has taken more than `most`."""
    inflater, outputs, size = zlib.decompressobj(zlib.MAX_WBITS | 16), [], 0
    try:
        for start in range(0, len(body), _SMALL_BYTES):
            piece = body[start : start + _SMALL_BYTES]
            while output := inflater.decompress(piece, min(most + 1, _INFLATED_AT_ONCE)):
                if (size := size + len(output)) > most:
                    raise too_large
                outputs.append(output)
                piece = b"" if inflater.eof else inflater.unconsumed_tail
            if inflater.unused_data:
                raise zlib.error("there is more after its end")
        if body and not inflater.eof:  # Connect has an empty body stand for itself.
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise InvalidArgument(f"the request cannot be read as gzip: {error}") from None
    return b"".join(outputs)
