"""Spreads one team's bursts of small jobs over passes of the event loop, so that others run in between."""

import asyncio
from collections import deque

_SECONDS_IN_A_PASS = 0.0005
"""A call takes several passes, and may wait this long in each for every team that has a burst."""
SECONDS_TO_COPY_A_BYTE = 1e-9
"""From a socket into new memory."""


class Pacer:
    """Jobs go in the order that they asked. Each says beforehand how many seconds it expects to take."""

    __slots__ = ("_spent", "_waiting")

    def __init__(self) -> None:
        self._spent = 0.0
        """In this pass. While it is not zero, `_begin_pass` is scheduled."""
        self._waiting: deque[tuple[asyncio.Future[None], float]] = deque()

    def try_spend(self, seconds: float) -> bool:
        """Whether the job may run at once. If so, it is counted."""
        if self._spent >= _SECONDS_IN_A_PASS:
            return False
        if not self._spent:
            asyncio.get_running_loop().call_soon(self._begin_pass)
        self._spent += seconds
        return True

    async def spend(self, seconds: float) -> None:
        """Waits until the job may run."""
        if not self.try_spend(seconds):
            waiter = asyncio.get_running_loop().create_future()
            self._waiting.append((waiter, seconds))
            await waiter

    def _begin_pass(self) -> None:
        self._spent = 0.0
        while self._waiting:
            waiter, seconds = self._waiting[0]
            if not waiter.done():
                if not self.try_spend(seconds):
                    return
                waiter.set_result(None)
            self._waiting.popleft()
