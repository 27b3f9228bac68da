"""The one source of time, so that tests can replace it. Instants are integer nanoseconds."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

SECOND = 1_000_000_000
DAY = 86_400 * SECOND


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    now: Callable[[], int] = staticmethod(time.monotonic_ns)
    """Never goes back: for rates and deadlines."""
    wall: Callable[[], int] = staticmethod(time.time_ns)
    """Since the Unix epoch: for calendar periods."""

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, callback)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


SYSTEM_CLOCK = Clock()


@asynccontextmanager
async def deadline_after(clock: Clock, seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """`asyncio.timeout`, by this clock."""
    async with asyncio.timeout(None) as deadline:
        timer = clock.call_later(seconds, lambda: deadline.reschedule(0))
        try:
            yield deadline
        finally:
            timer.cancel()
