"""The one source of time, so that tests can replace it. Instants are integer nanoseconds."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

SECOND = 1_000_000_000
DAY = 86_400 * SECOND


class Timer(Protocol):
    """A callback that `Clock.call_later` has scheduled."""

    def cancel(self) -> None:
        """Keep the callback from running. After it has run, this does nothing."""


class Clock:
    """The system's time and the event loop's timers. `FakeClock` replaces it in tests."""

    # These two are the built-in functions themselves, so that reading the time costs no Python call.
    now: Callable[[], int] = staticmethod(time.monotonic_ns)
    """Returns a time that never goes back, for rates and deadlines."""
    wall: Callable[[], int] = staticmethod(time.time_ns)
    """Returns the time since the Unix epoch, for calendar periods."""

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, callback)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


SYSTEM_CLOCK = Clock()


@asynccontextmanager
async def deadline_after(clock: Clock, seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """Like `asyncio.timeout`, but timed by `clock`: cancel the block when it is due, with `TimeoutError`."""
    async with asyncio.timeout(None) as deadline:
        timer = clock.call_later(seconds, lambda: deadline.reschedule(0))  # a past time expires it at once
        try:
            yield deadline
        finally:
            timer.cancel()
