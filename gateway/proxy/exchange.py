"""One request to a provider, and its reply: returned whole, or relayed into a sink as it comes."""

import asyncio
import re
import time

from multidict import CIMultiDict

from gateway.dialects.meter import Malformed, UsageMeter
from gateway.providers.provider import Provider
from gateway.proxy.failures import error_reply, opening_error
from gateway.proxy.relay import Relay
from gateway.transport.connection import BadReply, Connection
from gateway.transport.headers import NOT_FROM_PROVIDERS, drop
from gateway.transport.pool import Unreachable
from middleware import Reply, Sink, UpstreamError

MAX_REPLY = 256 * 2**20
_STALE_MARGIN_SECONDS = 0.25
"""A kept connection that dies unheard within a round trip and this was closing before the request came."""
_CLOSING_SECONDS = 0.25
"""How long after its last event a stream may take to end."""
_IS_WHOLE = re.compile("json|html").search


class Exchange:
    # Class defaults, since most are never set on most calls.
    sent = False
    status = 0
    started = False
    connect_seconds = 10.0
    raises_errors_in_a_200 = False
    _relay: Relay | None = None
    _result: Reply | Exception | None = None
    _waiter: asyncio.Future[None] | None = None
    _closing_timer: asyncio.TimerHandle | None = None
    _blocked = False
    _size = 0

    def __init__(self, provider: Provider, meter: UsageMeter, sink: Sink, stream: bool) -> None:
        self.provider = provider
        self.meter = meter
        self._sink = sink
        self._wants_stream = stream
        self._parts: list[bytes] = []

    async def run(self, head: bytes, body: list[bytes | memoryview]) -> Reply:
        """It empties `body` once a stream has begun."""
        self._body = body
        loop, pool = asyncio.get_running_loop(), self.provider.pool
        kept = pool.take_idle()
        while True:
            connection = self._connection = kept or await self._connect()
            sent_at, self.sent = time.monotonic(), True
            try:
                connection.send(head, body, self)
                while self._result is None:
                    if self._blocked:
                        await self._sink.drain()
                        self._blocked = False
                        connection.pause(self, False)
                    else:
                        self._waiter = loop.create_future()
                        await self._waiter
                if isinstance(self._result, Reply):
                    return self._result
                if not kept or connection.open or connection.heard or self.status:
                    raise self._result
                if time.monotonic() - sent_at > connection.handshake_seconds + _STALE_MARGIN_SECONDS:
                    raise self._result
                kept, self.sent = None, False
            finally:
                connection.abandon(self)
                if self._closing_timer is not None:
                    self._closing_timer.cancel()
                self._result = self._relay = None  # both refer back to us

    def on_start(self) -> None:
        """The first event has been read, and is about to be written."""
        self.started = True
        self._body.clear()

    def on_head(self, status: int, headers: CIMultiDict[str]) -> None:
        self.status = status
        drop(headers, NOT_FROM_PROVIDERS)
        self._reply = Reply(status=status, headers=headers)
        kind = headers.get("content-type", "").lower()
        if status < 300 and ("event-stream" in kind or (self._wants_stream and not _IS_WHOLE(kind))):
            self._relay = Relay(self.provider, self._reply, self.meter, self._sink, self.on_start)

    def on_body(self, data: bytes, ended: bool) -> None:
        relay = self._relay
        if relay is None:
            self._collect(data, ended)
            return
        relay.feed(data)
        if ended:
            self._resolve(relay.finish())
        elif relay.closing:
            if self._closing_timer is None:
                late = BadReply("kept its stream open")
                loop = asyncio.get_running_loop()
                self._closing_timer = loop.call_later(_CLOSING_SECONDS, self.on_error, late)
        elif self._sink.blocked:
            self._blocked = True
            self._connection.pause(self, True)
            self._resolve(None)

    def on_error(self, error: Exception) -> None:
        if self._result is not None:
            return
        self._connection.abandon(self)
        if isinstance(error, Malformed):
            error = BadReply("sent an event that is not a JSON object")
        if not isinstance(error, BadReply):
            self._resolve(error)
        elif self._relay is not None and self._relay.closing:
            # The reply is whole; it is only the connection that ended badly.
            try:
                self._resolve(self._relay.finish())
            except Exception as from_a_tap:
                self._resolve(from_a_tap)
        else:
            self._resolve(UpstreamError(f"The provider `{self.provider.name}` {error}."))

    async def _connect(self) -> Connection:
        try:
            connection = await self.provider.pool.connect(self.connect_seconds)
            if not connection.usable:
                raise Unreachable("it closed the connection at once")
        except Unreachable as cause:
            raise UpstreamError(f"The provider `{self.provider.name}` can't be reached: {cause}.") from None
        return connection

    def _collect(self, data: bytes, ended: bool) -> None:
        self._parts.append(data)
        self._size += len(data)
        if self._size > MAX_REPLY:
            raise BadReply(f"sent a reply of more than {MAX_REPLY >> 20} MiB")
        if ended:
            reply = self._reply
            reply.body = b"".join(self._parts)
            self._parts.clear()
            if reply.status >= 300 and reply.status != 304:
                raise error_reply(self.provider, reply.status, reply.headers, reply.body)
            try:
                self.meter.whole(reply.body)
            except Malformed:
                self.meter.error = {}  # no model wrote this, so there is nothing to charge
                message = (
                    f"The provider `{self.provider.name}` sent a reply that is not JSON; check its base_url."
                )
                raise UpstreamError(message, retryable=False) from None
            if self.meter.error is not None:
                if self._wants_stream or self.raises_errors_in_a_200:  # or it would pass for an empty reply
                    raise opening_error(self.provider, reply.headers, self.meter.error)
                reply.body = self.provider.scrub(reply.body)
            self._resolve(reply)

    def _resolve(self, result: Reply | Exception | None) -> None:
        self._result = result
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
