"""One client's connection: aiohttp's protocol, with deadlines and a share of the listener's capacity.

A connection serves one request at a time. What `admit` and `reserve` take from the listener's capacity,
`served` gives back.
"""

import asyncio
import logging
import sys
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import StreamReader, web
from aiohttp.http_exceptions import LineTooLong

from gateway.dialects import MESSAGES
from middleware.clock import SECOND, Clock
from middleware.errors import Refusal, invalid

_KEEP_ALIVE_SECONDS = 620
"""Longer than load balancers keep theirs, so that it is they who close."""
_MAX_HEADER_LINE = 32 * 1024
_MAX_HEADERS = 128
_SLOWEST_UPLOAD = 8 * 1024
"""Bytes a second, on average, once `read_timeout` has passed."""
_REQUEST_TIMEOUT_HEAD = (
    b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n"
)

# aiohttp's own messages quote the bytes that it couldn't parse, and those may hold a key.
_quiet = logging.Logger("aiohttp", logging.CRITICAL)
log = logging.getLogger("scallion.http")


@dataclass(frozen=True, slots=True, kw_only=True)
class ListenerLimits:
    """The config's keys of the same names. The timeouts are in seconds."""

    read_timeout: float
    write_timeout: float
    max_calls: int = sys.maxsize
    max_buffered: int = sys.maxsize


@dataclass(slots=True)
class Capacity:
    """What all the connections of one listener share."""

    limits: ListenerLimits
    calls: int = 0
    """Requests in flight."""
    buffered: int = 0
    """Bytes of their bodies."""
    draining: bool = False
    """Whether each reply closes its connection."""


class ClientConnection(web.RequestHandler):
    """Notes when its client was last heard, so that the listener's watchdog can end one that stalls."""

    __slots__ = (
        "capacity",
        "cached_auth",
        "serving",
        "awaited_body",
        "_now",
        "_began_at",
        "_heard_at",
        "_served_its_last",
        "_unsent",
        "_unsent_since",
        "_admitted",
        "_reserved",
    )

    def __init__(self, server: web.Server, capacity: Capacity, clock: Clock) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            max_line_size=_MAX_HEADER_LINE,
            max_field_size=_MAX_HEADER_LINE,
            max_headers=_MAX_HEADERS,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
            logger=_quiet,
        )
        self.capacity = capacity
        self.cached_auth: Any = None
        """The routes keep here who last called on this connection."""
        self.serving = False
        """Whether a handler is at work on a request."""
        self.awaited_body: StreamReader | None = None
        """Set while a handler waits for the rest of a body."""
        self._now = clock.now
        self._began_at: int | None = clock.now()
        """When the request now being read began. It is None between requests."""
        self._heard_at = 0
        self._served_its_last = False
        self._unsent = 0
        self._unsent_since = 0
        self._admitted = False
        self._reserved = 0

    def data_received(self, data: bytes) -> None:
        if data:
            self._heard_at = self._now()
            if self._began_at is None and data != b"\r\n":
                self._began_at = self._heard_at
        super().data_received(data)
        # aiohttp queues a framing error as if it were the next request, and leaves the body waiting.
        if self.awaited_body is not None and self._messages and not self.awaited_body.is_eof():
            self.awaited_body.set_exception(web.RequestPayloadError())

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp asks twice for each request, and runs its parser again even if nothing was paused.
        if self._reading_paused:
            super().resume_reading(resume_parser)

    def admit(self) -> None:
        """Counts the request as a call in flight, or refuses it if the listener has too many."""
        capacity = self.capacity
        if capacity.calls >= capacity.limits.max_calls:
            raise _overloaded(f"{capacity.limits.max_calls:,} calls in flight (max_calls)")
        capacity.calls += 1
        self._admitted = True

    def reserve(self, size: int) -> None:
        """Makes room for the request's body to have this size. A body that is alone may have any."""
        more = size - self._reserved
        if more <= 0:
            return
        capacity = self.capacity
        max_buffered = capacity.limits.max_buffered
        if capacity.buffered + more > max_buffered and capacity.buffered > self._reserved:
            raise _overloaded(f"{max_buffered:,} bytes of requests in flight (max_buffered)")
        capacity.buffered += more
        self._reserved = size

    def release(self) -> None:
        """Gives back the body's room early, once nothing refers to the body."""
        self.capacity.buffered -= self._reserved
        self._reserved = 0

    def served(self, last: bool) -> None:
        """Ends a request. After the `last` one, the connection closes."""
        capacity = self.capacity
        if self._admitted:
            capacity.calls -= 1
            self._admitted = False
        capacity.buffered -= self._reserved
        self._reserved = 0
        self.serving = False
        self._served_its_last = last
        self._began_at = None

    def is_busy(self) -> bool:
        """Whether a request is arriving, is being served, or has a reply that is not yet sent."""
        if self.serving:
            return True
        if self._heard_at and self._began_at is not None and not self._served_its_last:
            return True
        return self.transport is not None and self.transport.get_write_buffer_size() > 0

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp calls this for a request that it can't parse, and for a handler that raised."""
        if status != 400:
            log.error("a handler failed", exc_info=exc)
            refusal = Refusal("The gateway failed; its log has the cause.", code="internal_error", status=500)
        elif isinstance(exc, LineTooLong):
            refusal = Refusal("A header or the URL is too long.", code="request_too_large", status=431)
        elif message is not None and message.startswith("Too many headers"):
            cause = f"The request has more than {_MAX_HEADERS} headers."
            refusal = Refusal(cause, code="request_too_large", status=431)
        else:
            refusal = invalid("The request is not valid HTTP/1.1.")
        response = web.Response(
            status=refusal.status, body=_in_any_dialect(refusal), content_type="application/json"
        )
        response.force_close()
        return response

    def enforce_deadlines(self, now: int) -> None:
        """Cuts off a client that has stopped reading its reply, or that sends its request too slowly."""
        transport = self.transport
        if transport is None:
            return
        unsent = transport.get_write_buffer_size()
        if unsent != self._unsent or not unsent:
            self._unsent = unsent
            self._unsent_since = now
        elif now - self._unsent_since >= self.capacity.limits.write_timeout * SECOND:
            transport.abort()
            return
        if self._began_at is not None and not self._served_its_last:
            self._enforce_read_timeout(transport, now - self._began_at, now - self._heard_at)

    def _enforce_read_timeout(self, transport: asyncio.Transport, elapsed: int, silence: int) -> None:
        timeout = self.capacity.limits.read_timeout * SECOND
        if elapsed < timeout:
            return
        if self.awaited_body is not None:
            earned = self.awaited_body.total_bytes * SECOND // _SLOWEST_UPLOAD
            if silence >= timeout or elapsed >= timeout + earned:
                self.awaited_body.set_exception(self._too_slow("body"))
        elif not self.serving:
            if self._heard_at:
                body = _in_any_dialect(self._too_slow("headers"))
                transport.write(_REQUEST_TIMEOUT_HEAD + b"content-length: %d\r\n\r\n%b" % (len(body), body))
            self.force_close()

    def _too_slow(self, part: str) -> Refusal:
        seconds = self.capacity.limits.read_timeout
        message = f"The request's {part} came too slowly (read_timeout is {seconds:g} s)."
        return Refusal(message, code="request_timeout")


def _overloaded(most: str) -> Refusal:
    return Refusal(f"This gateway process takes at most {most}. Try again.", code="overloaded", retry_after=1)


def _in_any_dialect(refusal: Refusal) -> bytes:
    """The dialect isn't known yet, and OpenAI's clients find what they need in Anthropic's shape too."""
    return msgspec.json.encode(MESSAGES.error_body(refusal, ""))
