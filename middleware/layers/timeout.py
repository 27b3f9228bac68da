import asyncio
from typing import Any

from middleware.clock import SECOND, SYSTEM_CLOCK, Clock
from middleware.context import Context
from middleware.errors import DeadlineMissed
from middleware.layer import Layer
from middleware.sink import Sink, Tap
from middleware.units import parse_positive_duration

TIMED_OUT = "timed out"
"""The message of the cancellation, by which a terminal can tell a deadline from a hang-up."""


class Timeout(Layer):
    """Bounds the wait for the first event (or for a whole unstreamed reply), and the gaps after it."""

    name = "timeout"

    def __init__(
        self, *, first_event: str | float = "10m", idle: str | float = "5m", clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._clock = clock
        self.first_event = parse_positive_duration(first_event)
        self.idle = parse_positive_duration(idle)

    def enter(self, ctx: Context) -> "_Watch":
        watch = ctx.sink = _Watch(ctx.sink, self)
        return watch

    def exit(self, ctx: Context, token: "_Watch", error: BaseException | None) -> None:
        ctx.sink = token.inner
        token.timer.cancel()
        # If the caller was cancelled as well, that must go on up.
        if token.missed and token.task.uncancel() <= token.cancelling:  # noqa: SIM102
            if isinstance(error, asyncio.CancelledError):
                raise DeadlineMissed(token.missed) from None


class _Watch(Tap):
    """Events only note the time; one timer, set again when it finds itself early, does the checking."""

    __slots__ = ("cancelling", "heard_at", "layer", "missed", "task", "timer")

    def __init__(self, inner: Sink, layer: Timeout) -> None:
        self._started = False
        self.inner = inner
        self.layer = layer
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        self.cancelling = self.task.cancelling()
        self.missed = ""
        self.heard_at: int | None = None
        self.timer = layer._clock.call_later(layer.first_event, self._check)

    def write(self, event: Any) -> None:
        clock = self.layer._clock
        if self.heard_at is None:
            self._started = True
            self.timer.cancel()
            self.timer = clock.call_later(self.layer.idle, self._check)
        self.heard_at = clock.now()
        self.inner.write(event)

    async def drain(self) -> None:
        await self.inner.drain()
        self.heard_at = self.layer._clock.now()

    def _check(self) -> None:
        layer = self.layer
        if self.heard_at is None:
            self.missed = f"No reply came within {layer.first_event:g} s (timeout.first_event)."
        else:
            # Silence while our own reader is behind is not the provider's.
            silent = 0 if self.inner.blocked else (layer._clock.now() - self.heard_at) / SECOND
            if silent < layer.idle:
                self.timer = layer._clock.call_later(layer.idle - silent, self._check)
                return
            self.missed = f"The stream was silent for {layer.idle:g} s (timeout.idle)."
        self.task.cancel(TIMED_OUT)
