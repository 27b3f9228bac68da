"""One request to a provider, and its reply: returned whole, or relayed into a sink as it comes.

Every request to a provider is sent by `Exchange.run`, so that is where credentials are applied. The reply
is handled in the connection's read callback. The task in `run` sleeps until the reply has ended or must be
held back, so an event costs no task switch.
"""

import asyncio
import re
import sys
import time
from collections.abc import Callable

from multidict import CIMultiDict

from gateway.dialects import Dialect
from gateway.dialects.common.meter import Malformed, UsageMeter
from gateway.dialects.profiles.replies import is_failure
from gateway.http.collector import Collector
from gateway.http.holding import CURRENT_HOLDING, Holding
from gateway.providers.accounts import ProviderAccount
from gateway.proxy.failures import error_in_a_200, failed_ending, http_error, stream_error
from gateway.proxy.intake import SLICE, Intake
from gateway.proxy.opening import HoldingRelay
from gateway.proxy.relay import ErrorEvent, Relay
from gateway.proxy.signing import signed_head
from gateway.transport.connection import Connection
from gateway.transport.errors import BadReply, Unreachable
from gateway.transport.headers import NOT_FROM_PROVIDERS, drop
from middleware import Reply, Sink, UpstreamError

MAX_REPLY = 256 * 2**20
_STALE_MARGIN_SECONDS = 0.25
"""Is added to a round trip, in judging whether an idle connection was closing before a request came."""
_CLOSING_SECONDS = 0.25
"""How long after its last event a stream may take to end."""
_is_unstreamed_type = re.compile("json|html").search


class Exchange:
    """Sends one request to an account, and receives the reply. It is used once, and charges nothing."""

    # For speed these are class defaults, since most are never set on most calls.
    sent = False
    """Whether the request may have reached the provider."""
    status = 0
    """The reply's HTTP status, once its head has come."""
    started = False
    """Whether a stream's first event has come."""
    connect_seconds = 10.0
    """How long a signer may take, and then how long a new connection may."""
    raises_errors_in_a_200 = False
    """Whether an unstreamed 200 that holds an error is raised. If not, it is passed on as it came."""
    holds_opening = False
    """Whether a stream's opening events wait for its content."""
    held_events = False
    """Whether any such event came. It is known once `run` has ended."""
    _relay: Relay | None = None
    _result: Reply | Exception | None = None
    _waiter: asyncio.Future[None] | None = None
    _closing_timer: asyncio.TimerHandle | None = None
    _sink_is_full = False
    _size = 0
    _collected: Collector | None = None
    _holding: Holding | None = None
    _intake: Intake | None = None
    _unasked_bytes = SLICE
    """How much more of the reply may be handled before the intake is asked."""

    def __init__(self, account: ProviderAccount, meter: UsageMeter, sink: Sink, stream: bool) -> None:
        """`stream` is whether the request asks for a stream. A provider may do otherwise."""
        self.account = account
        self.meter = meter
        self._sink = sink
        self._wants_stream = stream

    @property
    def client(self) -> Dialect | None:
        """The dialect of the client that reads the errors, if they are to be worded for it."""
        return None

    async def run(self, head: bytes, body: list[bytes | memoryview]) -> Reply:
        """Sends the request, and returns when the reply has ended. Raises `UpstreamError` if it failed.

        A stream goes to the sink, and what is returned is only its head. Once a stream has begun, `body`
        is emptied, to free its memory.
        """
        account = self.account
        if account.signer is not None:
            head = await signed_head(account, head, body, self.connect_seconds)
        self._body = body
        self._holding = CURRENT_HOLDING.get()
        loop = asyncio.get_running_loop()
        reused = account.pool.take_idle()
        while True:  # twice at most: the second time is on a new connection
            connection = reused or await self._connect()
            self._connection = connection
            self.sent = True
            sent_at = time.monotonic()
            try:
                connection.send(head, body, self)
                while self._result is None:
                    if self._sink_is_full:
                        await self._sink.drain()
                        self._sink_is_full = False
                        self._read_on()
                    elif self._intake is not None and self._intake.backlog:
                        await self._work_off_backlog(self._intake)
                    else:
                        self._waiter = loop.create_future()
                        await self._waiter
                if isinstance(self._result, Reply):
                    return self._result
                if reused is None or not self._was_stale(connection, sent_at):
                    raise self._result
                reused = None
                self.sent = False
            finally:
                connection.abandon(self)
                if self._closing_timer is not None:
                    self._closing_timer.cancel()
                if self.holds_opening and isinstance(self._relay, HoldingRelay):
                    self._relay.stop_timer()
                    self.held_events = self._relay.has_events
                if self._intake is not None:
                    self._intake.end(kept=self._held_bytes() if isinstance(self._result, Reply) else 0)
                    self._collected = None
                # Both refer back to us, and a cycle would have to wait for the garbage collector.
                self._result = None
                self._relay = None

    async def _connect(self) -> Connection:
        try:
            connection = await self.account.pool.connect(self.connect_seconds)
            if not connection.usable:
                raise Unreachable("it closed the connection at once")
        except Unreachable as cause:
            raise UpstreamError(f"The provider `{self.account.name}` can't be reached: {cause}.") from None
        return connection

    def _was_stale(self, connection: Connection, sent_at: float) -> bool:
        """Whether a reused connection closed so soon, and so silently, that the request was never read."""
        if connection.open or connection.reply_began or self.status:
            return False
        return time.monotonic() - sent_at <= connection.handshake_seconds + _STALE_MARGIN_SECONDS

    def _held_bytes(self) -> int:
        """How much of the reply is in memory, here or in the sinks."""
        if self._relay is None:
            return self._size
        return self._relay.bytes_held() + self._sink.bytes_held()

    def _declared_length(self) -> int:
        """The parser has checked that it is a number. It is 0 if there is none."""
        return min(int(self._content_length or 0), MAX_REPLY)

    def _holds_back(self, data: bytes, ended: bool) -> bool:
        """Asks the intake. If `data` must wait in its backlog, so does the provider."""
        if self._holding is None:  # no client of a listener has asked for this
            self._unasked_bytes = sys.maxsize
            return False
        if self._intake is None:
            self._intake = Intake(self._holding, self._relay is not None, self._declared_length())
        if self._intake.takes(data, ended, self._held_bytes()):
            self._unasked_bytes = SLICE
            return False
        self._connection.pause(self, True)
        if self._result is None:
            self._wake(None)
        return True

    async def _work_off_backlog(self, intake: Intake) -> None:
        """Handles one slice of it, as the connection would have."""
        if await intake.wait_for_room(self._held_bytes()):
            await self._sink.drain()  # after which a deadline on silence starts afresh
        await intake.wait_for_time()
        if self._result is not None:
            return
        self._unasked_bytes = sys.maxsize
        try:
            intake.feed_slice(self.on_body)
        except Exception as error:
            self._fail(error)
        self._unasked_bytes = -1
        if intake.error is not None and not intake.backlog:
            self._fail(intake.error)
        elif not self._sink_is_full:
            self._read_on()

    def _read_on(self) -> None:
        if self._intake is None or not self._intake.backlog:
            self._connection.pause(self, False)

    def on_start(self) -> None:
        """Is called when a stream's first event has been read, and is about to be written."""
        self.started = True
        self._body.clear()

    # The connection's callbacks.

    def on_head(self, status: int, headers: CIMultiDict[str]) -> None:
        self.status = status
        self._content_length = headers.get("content-length")
        drop(headers, NOT_FROM_PROVIDERS)
        self._reply = Reply(status=status, headers=headers)
        if status >= 300:
            return
        content_type = headers.get("content-type", "").lower()
        # Some servers don't label their streams.
        if "event-stream" in content_type or (self._wants_stream and not _is_unstreamed_type(content_type)):
            if self.holds_opening:
                self._relay = HoldingRelay(self.account, self._reply, self.meter, self._sink, self.on_start)
                self._relay.watch(self._fail)
            else:
                self._relay = Relay(self.account, self._reply, self.meter, self._sink, self.on_start)

    def on_body(self, data: bytes, ended: bool) -> None:
        self._unasked_bytes -= len(data)
        if self._unasked_bytes < 0 and self._holds_back(data, ended):
            return
        relay = self._relay
        if relay is None:
            self._collect(data, ended)
            return
        try:
            relay.feed(data)
            if ended:
                self._wake(relay.finish())
                return
        except ErrorEvent as failure:
            raise self._error_of(failure.event) from None
        if relay.closing:
            if self._closing_timer is None:
                late = BadReply("kept its stream open")
                loop = asyncio.get_running_loop()
                self._closing_timer = loop.call_later(_CLOSING_SECONDS, self.on_error, late)
        elif self._sink.blocked:
            self._sink_is_full = True
            self._connection.pause(self, True)
            self._wake(None)

    def shortcut(self) -> Callable[[bytes], bool] | None:
        return None if self._relay is None else self._relay.shortcut()

    def on_error(self, error: Exception) -> None:
        if self._intake is not None and self._intake.backlog:
            self._intake.error = self._intake.error or error
        else:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._result is not None:
            return
        self._connection.abandon(self)
        if self.holds_opening and isinstance(self._relay, HoldingRelay):
            self._relay.stop_timer()
        if isinstance(error, Malformed):
            error = BadReply("sent an event that is not a JSON object")
        if not isinstance(error, BadReply):
            self._wake(error)
        elif self._relay is not None and self._relay.closing:
            # The reply is whole; it is only the connection that ended badly.
            try:
                self._wake(self._relay.finish())
            except Exception as error_of_a_tap:
                self._wake(error_of_a_tap)
        else:
            self._wake(UpstreamError(f"The provider `{self.account.name}` {error}."))

    def _error_of(self, event: bytes) -> UpstreamError:
        """Returns the error in an event, after passing the event on if the client would understand it."""
        meter = self.meter
        said = meter.error or {}
        if not self.started:
            return error_in_a_200(self.account, self._reply.headers, said, self.client)
        error, is_reworded = stream_error(self.account, said, self.client)
        if meter.error_is_readable and not is_reworded:
            self._sink.write(self.account.scrub(event))
            error.delivered = meter.error_is_framed
        return error

    def _collect(self, data: bytes, ended: bool) -> None:
        """Gathers an unstreamed reply, and meters it when it has ended."""
        self._size += len(data)
        if self._size > MAX_REPLY:
            raise BadReply(f"sent a reply of more than {MAX_REPLY >> 20} MiB")
        if not ended or self._collected is not None:
            if self._collected is None:
                self._collected = Collector(self._declared_length())
            self._collected.add(data)
            if not ended:
                return
            data = self._collected.whole()
            self._collected = None
        reply = self._reply
        reply.body = data
        if reply.status >= 300 and reply.status != 304:
            raise http_error(self.account, reply.status, reply.headers, reply.body, self.client)
        try:
            self.meter.whole(reply.body)
        except Malformed:
            self.meter.error = {}  # no model wrote this, so there is nothing to charge
            message = f"The provider `{self.account.name}` sent a reply that is not JSON; check its base_url."
            raise UpstreamError(message, retryable=False) from None
        if self.meter.error is not None:
            # A client that expects a stream would take the error for an empty reply.
            if self._wants_stream or self.raises_errors_in_a_200:
                raise error_in_a_200(self.account, reply.headers, self.meter.error, self.client)
            reply.body = self.account.scrub(reply.body)
        elif self.raises_errors_in_a_200 and self.meter.reason and is_failure(self.meter.reason):
            self.meter.error = {}  # so that it is charged as a failure
            raise failed_ending(self.account, self.meter.reason)
        self._wake(reply)

    def _wake(self, result: Reply | Exception | None) -> None:
        """Wakes `run` with the result, or with None to have it wait for the sink to drain."""
        self._result = result
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
