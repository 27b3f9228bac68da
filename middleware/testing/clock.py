"""A clock for tests, which moves only when it is told to. No test that uses it needs to wait."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from middleware.clock import SECOND, Clock, Timer


@dataclass(eq=False)
class _FakeTimer:
    due_at: int
    callback: Callable[[], object]
    pending: list["_FakeTimer"]
    """The clock's own list, which this timer leaves when it is cancelled."""

    def cancel(self) -> None:
        if self in self.pending:
            self.pending.remove(self)


class FakeClock(Clock):
    """A clock that stands still until you move it. Pass it as `clock=` to a store or a layer.

        clock = FakeClock()
        chain = Stack().use(Cache(ttl="5m", clock=clock)).run(ScriptedModel("first", "second"))
        assert await chain(ModelCall()) == Answer("first")
        clock.advance(301)
        assert await chain(ModelCall()) == Answer("second")

    Args:
        start: The time that it shows at first, to the nearest second.

    Attributes:
        slept: The seconds of each `sleep` so far, such as the waits of `Retry`.
    """

    def __init__(self, start: datetime = datetime(2030, 1, 15, 12, tzinfo=UTC)) -> None:
        self._now = round(start.timestamp()) * SECOND
        self.now = self._read
        self.wall = self._read
        self._timers: list[_FakeTimer] = []
        self.slept: list[float] = []

    def advance(self, seconds: float) -> None:
        """Jump ahead, and then run the timers that have come due, in order.

        A task that a timer wakes or cancels runs only when the test next awaits.
        """
        self._now += round(seconds * SECOND)
        while self._timers:
            earliest = min(self._timers, key=lambda timer: timer.due_at)
            if earliest.due_at > self._now:
                break
            self._timers.remove(earliest)
            earliest.callback()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        """Schedule `callback` for the `advance` that passes its time. The result's `cancel` drops it."""
        due_at = self._now + math.ceil(seconds * SECOND)
        timer = _FakeTimer(due_at, callback, self._timers)
        self._timers.append(timer)
        return timer

    async def sleep(self, seconds: float) -> None:
        """Note the wait in `slept`, move the clock at once, and let other tasks run."""
        self.slept.append(seconds)
        self.advance(seconds)
        await asyncio.sleep(0)

    def _read(self) -> int:
        return self._now
