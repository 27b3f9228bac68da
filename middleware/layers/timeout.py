"""Ends calls that have been silent for too long.

A timer for each call, reset at each event, would be costly. So a call only notes when it last heard
something, and one timer, which runs only while there are calls, checks them all. It cancels the task of a
call that is late, and `exit` turns that cancellation into `DeadlineMissed`.
"""

import asyncio
from typing import Any

from middleware.clock import SECOND, SYSTEM_CLOCK, Clock, Timer
from middleware.context import Context, ModelCall
from middleware.errors import DeadlineMissed
from middleware.layer import Layer
from middleware.sink import Sink, Tap
from middleware.units import parse_positive_duration

TIMED_OUT = "timed out"
"""The message of the cancellation, by which a terminal can tell a deadline from a hang-up."""
_CHECKS_PER_DEADLINE = 20
_MAX_CHECK_INTERVAL = 1


class _Watch(Tap):
    """Notes when one call last heard from its provider, and which task to cancel if it is late."""

    _opened = False
    _direct: Sink | None = None

    def __init__(self, inner: Sink, clock: Clock) -> None:
        self.inner = inner  # as `Tap.__init__` would, without the call
        self.now = clock.now
        self.heard_at = self.now()
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        self.earlier_cancellations = self.task.cancelling()
        self.timeout_message = ""
        """Empty until the call has been cancelled for being late."""

    @property
    def has_begun(self) -> bool:
        """Whether the stream has begun in this attempt. `started` also counts what left before it."""
        return self._started or self._opened

    def opened(self) -> None:
        self._opened = True
        self.heard_at = self.now()
        self.inner.opened()

    def write(self, event: Any) -> None:
        self._started = True
        self.heard_at = self.now()
        self.inner.write(event)

    async def drain(self) -> None:
        await self.inner.drain()
        self.heard_at = self.now()

    def direct_sink(self) -> Sink | None:
        self._direct = self.inner.direct_sink()
        return self._direct

    def silent_seconds(self, now: int) -> float:
        if self._direct is not None:
            self.heard_at = max(self.heard_at, self._direct.last_direct_write)
        return (now - self.heard_at) / SECOND


class Timeout(Layer):
    """Ends a call that is silent for too long, with a retryable `UpstreamError` of status 504.

        chain = Stack().use(Retry()).use(Timeout(first_event="1m", idle="30s")).run(call_model)

    Inside `Retry` it bounds each attempt. It also works around turns and tool calls. A stream that keeps
    sending has no bound, and time that it spends waiting for a slow reader doesn't count. A deadline can be
    late by a twentieth, or at most a second. Durations are seconds, or texts such as `30s`.

    Args:
        connect: The longest wait for a connection to a provider. This layer only sets it as the model call's
            `connect_seconds`, for the terminal to obey.
        first_event: The longest wait for a stream to begin, or for the whole of an unstreamed reply.
        idle: The longest gap in a stream that has begun.
        clock: The source of time, for tests.

    Raises:
        ValueError: If a duration is zero, or can't be read.
    """

    name = "timeout"

    def __init__(
        self,
        *,
        connect: str | float | None = None,
        first_event: str | float = "10m",
        idle: str | float = "5m",
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._clock = clock
        self._connect = None if connect is None else parse_positive_duration(connect)
        self._first_event = parse_positive_duration(first_event)
        self._idle = parse_positive_duration(idle)
        shortest = min(self._first_event, self._idle)
        self._check_interval = min(_MAX_CHECK_INTERVAL, shortest / _CHECKS_PER_DEADLINE)
        self._watches: set[_Watch] = set()
        self._timer: Timer | None = None

    def enter(self, ctx: Context) -> _Watch:
        if self._connect is not None and isinstance(ctx, ModelCall):
            ctx.connect_seconds = self._connect
        watch = _Watch(ctx.sink, self._clock)
        ctx.sink = watch
        self._watches.add(watch)
        if self._timer is None:
            self._timer = self._clock.call_later(self._check_interval, self._cancel_late_calls)
        return watch

    def exit(self, ctx: Context, token: _Watch, error: BaseException | None) -> None:
        ctx.sink = token.inner
        self._watches.remove(token)
        if not self._watches and self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if token.timeout_message:
            # Take our cancellation back. If the caller was cancelled as well, that must go on up.
            cancelled_by_another = token.task.uncancel() > token.earlier_cancellations
            if isinstance(error, asyncio.CancelledError) and not cancelled_by_another:
                raise DeadlineMissed(token.timeout_message) from None

    def _cancel_late_calls(self) -> None:
        self._timer = self._clock.call_later(self._check_interval, self._cancel_late_calls)
        now = self._clock.now()
        for watch in self._watches:
            allowed_seconds = self._idle if watch.has_begun else self._first_event
            if watch.silent_seconds(now) < allowed_seconds or watch.timeout_message:
                continue
            if watch.blocked:  # silence while our own reader is behind is not the provider's
                continue
            watch.timeout_message = self._message_for(watch)
            watch.task.cancel(TIMED_OUT)

    def _message_for(self, watch: _Watch) -> str:
        if watch.has_begun:
            return f"The stream was silent for {self._idle:g} s (timeout.idle)."
        return f"No reply came within {self._first_event:g} s (timeout.first_event)."
