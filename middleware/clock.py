"""The one source of time, so that tests can replace it. Instants are integer nanoseconds."""

import asyncio
import time
from collections.abc import Callable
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
