"""One HTTP/1.1 connection to a provider. It hands a reply to its receiver straight from the read callback."""

import asyncio
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import httptools
from multidict import CIMultiDict

MAX_HEAD = 64 * 1024
"""Also bounds interim replies, chunk extensions and trailers: whatever comes between bytes of the body."""
_MAX_INFLATED_READ = 64 * 2**20


class BadReply(Exception):
    """The provider sent something that can't be used. The text completes "The provider ..."."""


class Receiver(Protocol):
    """Gets a head, then body until `ended`. An error, also one that it raises itself, is the last call."""

    def on_head(self, status: int, headers: CIMultiDict[str]) -> None: ...
    def on_body(self, data: bytes, ended: bool) -> None: ...
    def on_error(self, error: Exception) -> None: ...


class Connection(asyncio.Protocol):
    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self._on_idle = on_idle
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # the parser's callback
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._paused = False
        self.open = True
        self.opened_at = self.idle_since = time.monotonic()
        self.handshake_seconds = 0.0
        self.requests = 0
        self._reset()

    def _reset(self) -> None:
        self.heard = False
        """Whether any byte of the current reply has come."""
        self._status = 0
        self._headers: CIMultiDict[str] = CIMultiDict()
        self._add_header: Callable[[str, str], object] = self._headers.add
        self._head_passed = self._complete = self._reusable = self._ends_at_close = False
        self._overhead = 0
        self._inflater: zlib._Decompress | None = None

    def send(self, head: bytes, body: Sequence[bytes | memoryview], receiver: Receiver) -> None:
        if self.requests:
            self._reset()
        self.requests += 1
        self._receiver = receiver
        self._transport.writelines((head, *body))

    def pause(self, receiver: Receiver, paused: bool) -> None:
        if self._receiver is receiver and self._paused != paused:
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def abandon(self, receiver: Receiver) -> None:
        """Does nothing once the reply has ended: the connection may be serving another call by then."""
        if self._receiver is receiver:
            self.close()

    def close(self) -> None:
        self._receiver = None
        if self.open:
            self.open = False
            self._transport.abort()

    @property
    def usable(self) -> bool:
        return self.open and not self._transport.is_closing()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:
            self.close()
            return
        self.heard = True
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reusable = False
            self._deliver(receiver, "sent a reply that is not valid HTTP")
        else:
            self._deliver(receiver, "")

    def connection_lost(self, error: Exception | None) -> None:
        self.open = False
        del self._parser  # it refers back to us
        if (receiver := self._receiver) is not None:
            self._complete = self._ends_at_close and error is None
            self._deliver(receiver, "closed the connection before its reply was complete")

    def _deliver(self, receiver: Receiver, fault: str) -> None:
        try:
            chunks = self._chunks
            data = chunks[0] if len(chunks) == 1 else b"".join(chunks)
            chunks.clear()
            if self._overhead - len(data) > MAX_HEAD and not (self._head_passed and data):
                self._check_head_size(has_body=bool(data))
            if self._status and not self._head_passed:
                self._head_passed = True
                if "content-encoding" in self._headers:
                    self._inflater = _inflater_for(self._headers["content-encoding"].strip().lower())
                receiver.on_head(self._status, self._headers)
            if data:
                self._overhead = 0
            if self._inflater is not None:
                data = self._inflate(self._inflater, data)
            if self._complete:
                self._release(receiver)
                receiver.on_body(data, True)
                return
            if data:
                receiver.on_body(data, False)
            if fault:
                raise BadReply(fault)
        except Exception as error:
            self.abandon(receiver)
            receiver.on_error(error)

    def _check_head_size(self, has_body: bool) -> None:
        # With body in the same read, the excess may be only the framing of many small chunks.
        if (
            not has_body
            or sum(len(name) + len(value) + 4 for name, value in self._headers.items()) > MAX_HEAD
        ):
            raise BadReply(f"sent more than {MAX_HEAD // 1024} KiB of headers")

    def _inflate(self, inflater: "zlib._Decompress", data: bytes) -> bytes:
        inflated = b""
        try:
            while data:
                if inflater.eof:  # gzip streams may be sent one after another
                    inflater = self._inflater = _new_inflater()
                inflated += inflater.decompress(data, _MAX_INFLATED_READ - len(inflated))
                if len(inflated) >= _MAX_INFLATED_READ:
                    raise BadReply("sent a compressed reply that inflates too far")
                data = inflater.unused_data
        except zlib.error:
            raise BadReply("sent a compressed reply that is corrupt") from None
        if self._complete and not inflater.eof and self._status < 300 and self._status != 204:
            raise BadReply("sent a compressed reply that is cut short")
        return inflated

    def _release(self, receiver: Receiver) -> None:
        # Bytes still unsent mean that the reply came early, and the provider is out of step.
        if self._reusable and self.usable and not self._transport.get_write_buffer_size():
            if self._paused:
                self.pause(receiver, False)
            self._receiver = None
            self._on_idle(self)
        else:
            self.close()

    # The parser's callbacks only take notes, so that nothing of the receiver's runs inside it.

    def on_message_begin(self) -> None:
        if self._complete:
            raise BadReply("sent a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._add_header(name.decode(), value.decode("utf-8", "surrogateescape"))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self._status, self._add_header = status, _ignore_trailer
            if "content-length" not in self._headers:
                self._ends_at_close = "chunked" not in self._headers.get("transfer-encoding", "").lower()
        else:
            self._headers.clear()

    def on_message_complete(self) -> None:
        if self._status:
            self._complete = True
            self._reusable = self._parser.should_keep_alive()


def _ignore_trailer(name: str, value: str) -> None:
    pass


def _inflater_for(encoding: str) -> "zlib._Decompress | None":
    if encoding in ("", "identity"):
        return None
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise BadReply("compressed its reply, unasked, in a way that the gateway can't read")
    return _new_inflater()


def _new_inflater() -> "zlib._Decompress":
    return zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header, gzip's or zlib's
