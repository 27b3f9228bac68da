import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from middleware.clock import SECOND, Clock, Timer


@dataclass(eq=False)
class _FakeTimer:
    due: int
    callback: Callable[[], object]
    pending: list["_FakeTimer"]

    def cancel(self) -> None:
        if self in self.pending:
            self.pending.remove(self)


class FakeClock(Clock):
    """Stands still until `advance` is called. A `sleep` moves it at once, and is noted in `slept`."""

    def __init__(self, start: datetime = datetime(2030, 1, 15, 12, tzinfo=UTC)) -> None:
        self._now = round(start.timestamp()) * SECOND
        self.now = self.wall = lambda: self._now
        self._timers: list[_FakeTimer] = []
        self.slept: list[float] = []

    def advance(self, seconds: float) -> None:
        """Jump ahead, and then run the timers that have come due, in order."""
        self._now += round(seconds * SECOND)
        while self._timers and (timer := min(self._timers, key=lambda each: each.due)).due <= self._now:
            timer.cancel()
            timer.callback()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        self._timers.append(_FakeTimer(self._now + math.ceil(seconds * SECOND), callback, self._timers))
        return self._timers[-1]

    async def sleep(self, seconds: float) -> None:
        self.slept.append(seconds)
        self.advance(seconds)
        await asyncio.sleep(0)
