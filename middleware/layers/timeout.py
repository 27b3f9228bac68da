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


class _Watch(Tap):
    def __init__(self, inner: Sink, clock: Clock) -> None:
        self.inner = inner
        self.now = clock.now
        self.heard_at = self.now()
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        self.cancelling = self.task.cancelling()
        self.missed = ""

    def write(self, event: Any) -> None:
        self._started = True
        self.heard_at = self.now()
        self.inner.write(event)

    async def drain(self) -> None:
        await self.inner.drain()
        self.heard_at = self.now()


class Timeout(Layer):
    """Bounds the wait for the first event (or for a whole unstreamed reply), and the gaps after it.

    One timer looks over all the calls, so a deadline can be late by a twentieth, or at most a second.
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
        self._connect = 0 if connect is None else parse_positive_duration(connect)
        self._first_event = parse_positive_duration(first_event)
        self._idle = parse_positive_duration(idle)
        self._interval = min(1, self._first_event / 20, self._idle / 20)
        self._watches: set[_Watch] = set()
        self._timer: Timer | None = None

    def enter(self, ctx: Context) -> _Watch:
        if self._connect and isinstance(ctx, ModelCall):
            ctx.connect_seconds = self._connect
        watch = ctx.sink = _Watch(ctx.sink, self._clock)
        self._watches.add(watch)
        if self._timer is None:
            self._timer = self._clock.call_later(self._interval, self._look)
        return watch

    def exit(self, ctx: Context, token: _Watch, error: BaseException | None) -> None:
        ctx.sink = token.inner
        self._watches.remove(token)
        if not self._watches and self._timer is not None:
            self._timer.cancel()
            self._timer = None
        # If the caller was cancelled as well, that must go on up.
        if (
            token.missed
            and token.task.uncancel() <= token.cancelling
            and isinstance(error, asyncio.CancelledError)
        ):
            raise DeadlineMissed(token.missed) from None

    def _look(self) -> None:
        self._timer = self._clock.call_later(self._interval, self._look)
        now = self._clock.now()
        for watch in self._watches:
            silent = (now - watch.heard_at) / SECOND
            # Silence while our own reader is behind is not the provider's.
            if (
                watch.missed
                or silent < (self._idle if watch._started else self._first_event)
                or watch.blocked
            ):
                continue
            if watch._started:
                watch.missed = f"The stream was silent for {self._idle:g} s (timeout.idle)."
            else:
                watch.missed = f"No reply came within {self._first_event:g} s (timeout.first_event)."
            watch.task.cancel(TIMED_OUT)
