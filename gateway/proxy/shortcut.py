"""The way of most events: from the provider's socket to the client's, with one match and one write.

A provider sends nearly every event as one HTTP chunk of its own. If the event only adds text, and no layer
needs to see it, then that chunk is just what the client is to get.
"""

import asyncio
import re
from functools import cache

from gateway.dialects.common.meter import UsageMeter
from gateway.http.client_sink import ClientSink

_FRAMING = len("\r\n\r\n")


class Shortcut:
    """Serves one stream, between any two of its events.

    A stream's objects have left the CPU's caches by its next event, so this touches as few as it can.
    """

    __slots__ = ("_match", "_meter", "_sink", "_transport", "_now")

    def __init__(self, meter: UsageMeter, sink: ClientSink, transport: asyncio.WriteTransport) -> None:
        self._match = _as_a_chunk(meter.text_event).fullmatch
        self._meter = meter
        self._sink = sink
        self._transport = transport
        self._now = sink.connection.now

    def take(self, chunk: bytes) -> bool:
        """Meters and passes on what one read gave. Returns False, having done nothing, if it can't."""
        found = self._match(chunk)
        if found is None:
            return False
        size = found[1]
        if int(size, 16) + len(size) + _FRAMING != len(chunk):
            return False
        client = self._transport
        if client.is_closing() or client.get_write_buffer_size():  # it is gone, or may be falling behind
            return False
        client.write(chunk)
        self._sink.last_direct_write = self._now()
        self._meter.text_bytes += len(found[found.lastindex or 0])
        return True


@cache
def _as_a_chunk(event: str) -> re.Pattern[bytes]:
    """Only a chunk of under 4 KiB matches, since a larger one must be paced."""
    return re.compile(rf"([0-9a-fA-F]{{1,3}})\r\n{event}\r\n".encode())
