"""TLS between the event loop's plain transport and a `Connection`, which takes this for its transport.

The loop's own TLS does far more for each read than a client of this kind needs, and a stream has one read
for each event. A large request is encrypted a slice at a time, as fast as the provider takes it.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Iterable
from typing import cast

_RECORD = 16 * 1024
"""The most that one TLS record holds."""
_SLICE = 256 * 1024


class TlsClient(asyncio.Protocol):
    """Await `handshake` once it is connected. `protocol` is told of nothing until that has succeeded."""

    __slots__ = (
        "_incoming",
        "_tls",
        "_protocol",
        "_is_established",
        "handshake",
        "_transport",
        "_outgoing",
        "_unsent",
        "_is_writing_paused",
        "_error",
    )

    def __init__(self, context: ssl.SSLContext, host: str, protocol: asyncio.Protocol) -> None:
        self.handshake: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._protocol = protocol
        self._is_established = False
        self._unsent: deque[memoryview] = deque()
        """What is not yet encrypted."""
        self._is_writing_paused = False
        self._error: ssl.SSLError | None = None

    # As a transport, for the protocol.

    def writelines(self, pieces: Iterable[bytes | memoryview]) -> None:
        self._unsent.extend(map(memoryview, pieces))
        self._send()

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size() + sum(map(len, self._unsent))

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def abort(self) -> None:
        self._transport.abort()

    # As a protocol, for the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._shake_hands()

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming.write(data)
        if not self._is_established:
            self._shake_hands()
            if not self._is_established:
                return
        records = []
        size = min(len(data), _RECORD)  # for one event, a small buffer is much cheaper to allocate
        try:
            while True:
                record = self._tls.read(size)
                if not record:  # the server has said that it is done
                    self._transport.abort()
                    break
                records.append(record)
                if len(record) < size and not incoming.pending:
                    break
                size = _RECORD
        except ssl.SSLWantReadError:
            self._send()  # the server may have asked for an answer, or unblocked a write
        except ssl.SSLError as error:
            self._fail(error)
        if records:
            self._protocol.data_received(b"".join(records))

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        asyncio.get_running_loop().call_soon(self._send)

    def connection_lost(self, error: Exception | None) -> None:
        self._unsent.clear()
        if self._is_established:
            self._protocol.connection_lost(self._error or error)
        elif not self.handshake.done():
            self.handshake.set_exception(self._error or error or ConnectionResetError())
        del self._protocol  # it refers back to us

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            self._flush()
        except ssl.SSLError as error:
            self._fail(error)
        else:
            self._flush()
            self._is_established = True
            self._protocol.connection_made(cast(asyncio.Transport, self))
            if not self.handshake.done():
                self.handshake.set_result(None)

    def _send(self) -> None:
        unsent = self._unsent
        try:
            while unsent and not self._is_writing_paused and not self._transport.is_closing():
                piece = unsent[0]
                if piece:
                    self._tls.write(piece[:_SLICE])
                if len(piece) > _SLICE:
                    unsent[0] = piece[_SLICE:]
                else:
                    unsent.popleft()
                if self._outgoing.pending >= _SLICE:
                    self._flush()
        except ssl.SSLWantReadError:
            pass  # the server is renegotiating, and its next message has us try again
        except ssl.SSLError as error:
            self._fail(error)
        self._flush()

    def _flush(self) -> None:
        if self._outgoing.pending and not self._transport.is_closing():
            self._transport.write(self._outgoing.read())

    def _fail(self, error: ssl.SSLError) -> None:
        self._error = error
        self._transport.abort()
