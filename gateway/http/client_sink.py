"""Writes a reply to the client's socket.

aiohttp's responses must be awaited, and a stream is written from the provider's read callback. So this
writes to the transport itself, and hands aiohttp a response that has nothing left to send.
"""

import asyncio
import math
import random
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from aiohttp import HttpVersion11, web
from multidict import CIMultiDict

from gateway.dialects import Dialect
from gateway.http.listener import ClientConnection
from gateway.proxy.failures import StreamError
from gateway.transport.headers import FRAMING, header_lines
from middleware import ModelCall, Refusal, Reply, Sink, UpstreamError
from middleware.errors import Failure
from middleware.limits.counter_set import CounterSet
from middleware.limits.rules import Limit

_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}
_NOT_FROM_LAYERS = (*FRAMING, "x-gateway-request-id")
_LEVEL = attrgetter("level")
_ONE_WRITE_BELOW = 16 * 1024


class _AlreadySent(web.StreamResponse):
    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


class _KeepAlive(_AlreadySent):
    keep_alive = True


_CLOSE, _KEEP_ALIVE = _AlreadySent(), _KeepAlive()


class Limits(NamedTuple):
    """Where a reply's rate headers come from."""

    ledger: CounterSet
    claims_on: Callable[[str, str, str], tuple[Limit, ...]]


class ClientSink(Sink):
    _limited_upstream = False
    """The provider's own rate headers are then the ones that matter."""

    def __init__(self, request: web.BaseRequest, dialect: Dialect, limits: Limits | None = None) -> None:
        self._request = request
        self._connection: ClientConnection = request.protocol  # type: ignore[assignment]
        self._connection.serving = True
        self._limits = limits
        self._chunked = self._keep_alive = False
        self._held: list[bytes] | None = None
        self.dialect = dialect
        self.request_id = new_request_id()
        self.call: ModelCall | None = None
        """Whose limits the reply's headers describe."""
        self.status = 0

    @property
    def blocked(self) -> bool:
        return self._connection.writing_paused

    def start(self, head: Reply) -> None:
        chunked = self._request.version == HttpVersion11
        framing = "transfer-encoding: chunked\r\n" if chunked else ""
        if "x-accel-buffering" not in head.headers:
            framing += "x-accel-buffering: no\r\n"  # or an nginx in front of us would buffer the stream
        self._put(self._head(head, framing, reusable=chunked))
        self._started, self._chunked = True, chunked

    def write(self, event: bytes) -> None:
        if not self._started:
            self.start(Reply(headers=CIMultiDict({"content-type": "text/event-stream"})))
        data = b"%x\r\n%b\r\n" % (len(event), event) if self._chunked and event else event
        if self._held is not None:
            self._held.append(data)
        elif (transport := self._connection.transport) is not None and not transport.is_closing():
            transport.write(data)

    def closing(self) -> None:
        self._held = self._held or []

    async def drain(self) -> None:
        try:
            await self._request.writer.drain()
        except ConnectionError:
            raise asyncio.CancelledError from None  # the client left, which is not the provider's fault

    def send(self, reply: Reply) -> None:
        body = reply.body
        head = self._head(reply, f"content-length: {len(body)}\r\n")
        if self._request.method == "HEAD":
            self._put(head)
        elif len(body) < _ONE_WRITE_BELOW:
            self._put(head + body)
        else:
            self._put(head)
            self._put(body)

    def send_json(self, value: Any, status: int = 200, headers: dict[str, str] | None = None) -> None:
        all_headers = CIMultiDict({"content-type": "application/json", **(headers or {})})
        self.send(Reply(status=status, headers=all_headers, body=msgspec.json.encode(value)))

    def fail(self, failure: Failure) -> None:
        if self._started:
            self._held = None
            if not (isinstance(failure, StreamError) and failure.delivered):
                self.write(self.dialect.error_event(failure, self.request_id))
        elif isinstance(failure, UpstreamError) and failure.reply is not None:
            self._limited_upstream = failure.status == 429
            self.send(failure.reply)
        else:
            headers = {self.dialect.request_id_header: self.request_id, **_advice(failure)}
            self.send_json(self.dialect.error_body(failure, self.request_id), failure.status, headers)

    def abort(self) -> None:
        """So that a stream that was cancelled can't look whole."""
        if self._connection.transport is not None:
            self._connection.transport.abort()

    def close(self) -> web.StreamResponse:
        """Ends a stream, only now that the chain has unwound and the call has settled."""
        if self._started:
            self._put(b"".join(self._held or ()) + (b"0\r\n\r\n" if self._chunked else b""))
        self.call = None  # it refers back to us
        self._connection.served(last=not self._keep_alive)
        return _KEEP_ALIVE if self._keep_alive else _CLOSE

    def _put(self, data: bytes) -> None:
        transport = self._connection.transport
        if transport is not None and not transport.is_closing():
            transport.write(data)

    def _lines_about(self, call: ModelCall) -> str:
        assert self._limits is not None
        lines, (ledger, claims_on) = "", self._limits
        if call.cache:
            lines = f"x-gateway-cache: {call.cache}\r\n"
            call.claims = call.claims or claims_on(call.team, call.key, call.model)  # a hit is not admitted
        if call.claims and not self._limited_upstream:
            now = ledger.clock.now()
            for buckets in ledger.rates(call):
                tightest = min(buckets, key=_LEVEL)
                lines += self.dialect.limit_headers(tightest.limit, *tightest.standing(now), ledger.clock)
        return lines

    def _head(self, reply: Reply, lines: str, reusable: bool = True) -> bytes:
        request, headers, call = self._request, reply.headers, self.call
        theirs = header_lines(headers, _NOT_FROM_LAYERS)
        if call is not None and (ours := self._lines_about(call)):
            if call.cache or "ratelimit" in theirs.lower():
                replaced = [line.partition(":")[0] for line in ours.splitlines()]
                theirs = header_lines(headers, (*_NOT_FROM_LAYERS, *replaced))
            lines += ours
        if "date" not in headers:
            lines += _date_line(int(time.time()))
        if "content-type" not in headers and reply.body:
            lines += "content-type: application/json\r\n"
        if (
            reusable
            and request.keep_alive
            and request.content.is_eof()
            and not self._connection.listener.draining
        ):
            self._keep_alive = True
            if request.version != HttpVersion11:
                lines += "connection: keep-alive\r\n"
        else:
            lines += "connection: close\r\n"
        self.status = reply.status
        first = _STATUS_LINES.get(reply.status) or f"HTTP/1.1 {reply.status:d} Unknown\r\n"
        return f"{first}{theirs}x-gateway-request-id: {self.request_id}\r\n{lines}\r\n".encode(
            "utf-8", "surrogateescape"
        )


def new_request_id() -> str:
    return "req_" + random.getrandbits(96).to_bytes(12).hex()


def _advice(failure: Failure) -> dict[str, str]:
    """Whether and when to come back."""
    headers = {}
    if failure.retry_after is not None:
        headers["retry-after"] = str(max(math.ceil(failure.retry_after), 1))
        headers["retry-after-ms"] = str(max(math.ceil(failure.retry_after * 1000), 1))
    if isinstance(failure, Refusal) and failure.limit:
        headers["x-gateway-limit"] = failure.limit
    lasting = isinstance(failure, UpstreamError) and not failure.retryable
    if lasting or failure.final or failure.code == "insufficient_quota":
        headers["x-should-retry"] = "false"
    return headers


@lru_cache(maxsize=1)
def _date_line(second: int) -> str:
    return f"date: {formatdate(second, usegmt=True)}\r\n"
