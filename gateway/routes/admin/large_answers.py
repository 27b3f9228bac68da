"""Answers that grow with the number of teams or keys, and so are made a little at a time."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec
from multidict import CIMultiDict

from gateway.http.client_sink import ClientSink
from gateway.http.types import HttpRequest
from middleware.reply import Reply

_BYTES_AT_ONCE = 64 * 1024


async def send_in_parts(
    request: HttpRequest, sink: ClientSink, content_type: str, parts: AsyncIterator[bytes]
) -> None:
    """Sends a small body whole, and streams a large one as fast as the client takes it."""
    reply = Reply(headers=CIMultiDict({"content-type": content_type}))
    unsent = bytearray()
    async for part in parts:
        unsent += part
        if len(unsent) >= _BYTES_AT_ONCE:
            if request.method == "HEAD":  # it needs the length, and gets no stream
                continue
            if not sink.started:
                sink.start(reply)
            sink.write(bytes(unsent))
            unsent.clear()
            await sink.drain()
    if sink.started:
        sink.write(bytes(unsent))
    else:
        reply.body = bytes(unsent)
        sink.send(reply)


async def json_list(name: str, parts: AsyncIterator[Iterable[Any]]) -> AsyncIterator[bytes]:
    """The JSON of `{name: [...]}`, with the items of all the parts."""
    yield b"{%b:[" % msgspec.json.encode(name)
    comma = b""
    async for part in parts:
        for item in part:
            yield comma + msgspec.json.encode(item)
            comma = b","
    yield b"]}"
