"""Spreads one team's bursts of small jobs over passes of the event loop, so that others run in between.

A call takes about ten passes, and a new connection one more for each that is ahead of it. So a burst must
not lengthen every pass: the team owes the time that its jobs take, and sits out passes until that is made up.
Passes in which nobody else has work go by at once, so a team that is alone has nearly all of the loop.
"""

import asyncio
import time
from collections import deque

_MOST_OWED = 0.0005
"""A team that owes this many seconds begins no job."""
_SHARE_OF_A_PASS = 0.5
_LEAST_OF_A_PASS = 50e-6
"""Each pass makes up for that share of its own length, and for this many seconds more."""


class Pacer:
    """Jobs go in the order that they asked. Each says beforehand how many seconds it expects to take."""

    __slots__ = ("_owed", "_pass_began", "_waiting")

    def __init__(self) -> None:
        self._owed = 0.0
        self._pass_began: float | None = None
        """In the loop's CPU time. While it is set, `_begin_pass` is scheduled."""
        self._waiting: deque[tuple[asyncio.Future[None], float]] = deque()

    @property
    def is_behind(self) -> bool:
        """Whether a job would have to wait."""
        return self._owed >= _MOST_OWED

    def try_spend(self, seconds: float) -> bool:
        """Whether the job may run at once. If so, it is counted."""
        if self.is_behind:
            return False
        self.charge(seconds)
        return True

    async def spend(self, seconds: float) -> None:
        """Waits until the job may run."""
        if not self.try_spend(seconds):
            waiter = asyncio.get_running_loop().create_future()
            self._waiting.append((waiter, seconds))
            await waiter

    def charge(self, seconds: float) -> None:
        """Counts time that was not asked for beforehand."""
        self._owed += seconds
        if self._pass_began is None:
            self._pass_began = time.thread_time()
            asyncio.get_running_loop().call_soon(self._begin_pass)

    def _begin_pass(self) -> None:
        assert self._pass_began is not None
        now = time.thread_time()
        made_up = (now - self._pass_began) * _SHARE_OF_A_PASS + _LEAST_OF_A_PASS
        self._owed = max(self._owed - made_up, 0)
        self._pass_began = now
        while self._waiting and not self.is_behind:
            waiter, seconds = self._waiting.popleft()
            if not waiter.done():
                self._owed += seconds
                waiter.set_result(None)
        if self._owed:
            asyncio.get_running_loop().call_soon(self._begin_pass)
        else:
            self._pass_began = None
