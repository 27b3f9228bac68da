"""aiohttp's low-level server, with deadlines for clients that stall.

One watchdog looks over all the connections, which costs a request far less than timers of its own.
"""

import asyncio
import logging
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import cast

import msgspec
from aiohttp import StreamReader, web
from aiohttp.http_exceptions import LineTooLong

from gateway.auth.keys import CachedAuth
from gateway.dialects import MESSAGES
from gateway.http.sockets import BACKLOG
from middleware import Refusal
from middleware.clock import SECOND, Clock
from middleware.errors import invalid

_KEEP_ALIVE_SECONDS = 620
"""Longer than load balancers keep theirs, so that it is they who close."""
_MAX_HEADER_LINE = 32 * 1024
_MAX_HEADERS = 128
_SLOWEST_UPLOAD = 8 * 1024
"""Bytes a second, on average, once `read_timeout` has passed."""

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# aiohttp's own messages quote the bytes that it couldn't parse, and those may hold a key.
_quiet = logging.Logger("aiohttp", logging.CRITICAL)
log = logging.getLogger("scallion.http")


class ClientConnection(web.RequestHandler):
    __slots__ = (
        "listener",
        "cached_auth",
        "now",
        "began_at",
        "heard_at",
        "serving",
        "last_served",
        "body",
        "unsent",
        "unsent_since",
        "admitted",
        "buffered",
    )

    def __init__(self, listener: "Listener") -> None:
        super().__init__(
            listener,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            max_line_size=_MAX_HEADER_LINE,
            max_field_size=_MAX_HEADER_LINE,
            max_headers=_MAX_HEADERS,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
            logger=_quiet,
        )
        self.listener = listener
        self.cached_auth: CachedAuth | None = None
        self.now = listener.clock.now
        self.began_at: int | None = self.now()
        """When the request now being read began."""
        self.heard_at = 0
        self.serving = self.last_served = False
        self.body: StreamReader | None = None
        """Set while a handler waits for it."""
        self.unsent = self.unsent_since = 0
        self.admitted = False
        self.buffered = 0

    def data_received(self, data: bytes) -> None:
        if data:
            self.heard_at = self.now()
            if self.began_at is None and data != b"\r\n":
                self.began_at = self.heard_at
        super().data_received(data)
        # aiohttp queues a framing error as if it were the next request, and leaves the body waiting.
        if self.body is not None and self._messages and not self.body.is_eof():
            self.body.set_exception(web.RequestPayloadError())

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp asks twice for each request, and runs its parser again even if nothing was paused.
        if self._reading_paused:
            super().resume_reading(resume_parser)

    def admit(self) -> None:
        """Counts its request as a call in flight, until that is served."""
        if (listener := self.listener).calls >= listener.max_calls:
            raise _overloaded(f"{listener.max_calls:,} calls in flight (max_calls)")
        listener.calls += 1
        self.admitted = True

    def reserve(self, size: int) -> None:
        """For its request's body to have this size. One that is alone may have any."""
        listener, more = self.listener, size - self.buffered
        if more > 0:
            if listener.buffered + more > listener.max_buffered and listener.buffered > self.buffered:
                raise _overloaded(f"{listener.max_buffered:,} bytes of requests in flight (max_buffered)")
            listener.buffered += more
            self.buffered = size

    def release(self) -> None:
        self.listener.buffered -= self.buffered
        self.buffered = 0

    def served(self, last: bool) -> None:
        listener = self.listener
        listener.calls -= self.admitted
        listener.buffered -= self.buffered
        self.admitted, self.buffered = False, 0
        self.serving, self.last_served, self.began_at = False, last, None

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != 400:
            log.error("a handler failed", exc_info=exc)
            refusal = Refusal("The gateway failed; its log has the cause.", code="internal_error", status=500)
        elif isinstance(exc, LineTooLong):
            refusal = Refusal("A header or the URL is too long.", code="request_too_large", status=431)
        elif (message or "").startswith("Too many headers"):
            cause = f"The request has more than {_MAX_HEADERS} headers."
            refusal = Refusal(cause, code="request_too_large", status=431)
        else:
            refusal = invalid("The request is not valid HTTP/1.1.")
        response = web.Response(
            status=refusal.status, body=_in_any_dialect(refusal), content_type="application/json"
        )
        response.force_close()
        return response

    def watch(self, now: int) -> None:
        transport, listener = self.transport, self.listener
        if transport is None:
            return
        unsent = transport.get_write_buffer_size()
        if unsent != self.unsent or not unsent:
            self.unsent, self.unsent_since = unsent, now
        elif now - self.unsent_since >= listener.write_timeout * SECOND:
            transport.abort()
            return
        patience = listener.read_timeout * SECOND
        if self.began_at is None or now - self.began_at < patience or self.last_served:
            return
        if self.body is not None:
            earned = self.body.total_bytes * SECOND // _SLOWEST_UPLOAD
            if now - self.heard_at >= patience or now - self.began_at >= patience + earned:
                self.body.set_exception(self._too_slow("body"))
        elif not self.serving:
            if self.heard_at:
                body = _in_any_dialect(self._too_slow("headers"))
                head = (
                    b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n"
                )
                transport.write(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))
            self.force_close()

    def _too_slow(self, part: str) -> Refusal:
        message = f"The request's {part} came too slowly (read_timeout is {self.listener.read_timeout:g} s)."
        return Refusal(message, code="request_timeout")


class Listener(web.Server):
    def __init__(self, handler: Handler, clock: Clock, read_timeout: float, write_timeout: float) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.clock = clock
        self.read_timeout = read_timeout
        self.write_timeout = write_timeout
        self.draining = False
        """Whether each reply closes its connection."""
        self.calls = self.buffered = 0
        self.max_calls = self.max_buffered = sys.maxsize

    def __call__(self) -> ClientConnection:
        return ClientConnection(self)

    async def listen(self, sockets: Sequence[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        self._sockets = sockets
        self._servers = [await loop.create_server(self, sock=each, backlog=BACKLOG) for each in sockets]
        self._watch()

    async def stop_accepting(self) -> None:
        """It first takes the connections that the kernel has queued, which closing would reset."""
        queued = []
        for listening in self._sockets:
            with suppress(OSError):
                for _ in range(BACKLOG):
                    queued.append(listening.accept()[0])
        self._close_servers()
        for each in queued:
            with suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(self, each)

    def _close_servers(self) -> None:
        self.draining, self._sockets = True, ()
        for server in self._servers:
            server.close()

    def busy(self) -> bool:
        return any(
            each.serving
            or (each.heard_at and each.began_at is not None and not each.last_served)
            or (each.transport and each.transport.get_write_buffer_size())
            for each in self._clients()
        )

    async def close(self) -> None:
        """Cuts off whatever is still running, and waits until its layers have unwound."""
        self._close_servers()
        self._timer.cancel()
        for client in self._clients():
            if client.transport is not None:
                client.transport.abort()
        await asyncio.sleep(0)
        await self.shutdown(timeout=2)

    def _clients(self) -> list[ClientConnection]:
        return cast(list[ClientConnection], self.connections)

    def _watch(self) -> None:
        interval = min(1, self.read_timeout / 4, self.write_timeout / 4)
        self._timer = self.clock.call_later(interval, self._watch)
        now = self.clock.now()
        for client in self._clients():
            client.watch(now)


def _overloaded(most: str) -> Refusal:
    return Refusal(f"This gateway process takes at most {most}. Try again.", code="overloaded", retry_after=1)


def _in_any_dialect(refusal: Refusal) -> bytes:
    """The dialect isn't known yet, and OpenAI's clients find what they need in Anthropic's shape too."""
    return msgspec.json.encode(MESSAGES.error_body(refusal, ""))
