"""The one way to do work whose size a caller controls, so that no team's input holds up the others.

Its `cost` says where a job runs. A small one runs on the spot. A middling one runs on the event loop, where
a team gets a few milliseconds before the others are served. A large one runs in a child process, since a
thread would hold the interpreter lock through each long call of msgspec, json or re. Size is a poor guide to
some inputs, so a team whose middling job proves slow has the next ones run in a child too.

A team has one job in a child at a time, and teams take turns. A job ends when its caller is cancelled.
The state here is the module's, because what it shares out is the whole process's.
"""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

from middleware.child_process import ChildEnded, ChildProcess
from middleware.errors import Refusal
from middleware.fair_slots import FairSlots
from middleware.threads import TeamThreads, Threads, left_running

SMALL = 16 * 2**10
"""The highest cost of a job that runs on the spot. One unit is a byte of JSON that is only validated."""
LARGE = 2**20
"""The highest cost of a job that may run on the event loop."""
DECODED = 4
"""The cost of a byte that is decoded into objects and walked."""
MAX_CHILDREN = 3
MAX_WAITING = 1_000
"""How many of one team's jobs may wait for a child, and as many for a thread."""
_MAX_THREADS = 4
_USUAL = 256 * 2**10
"""A job up to this cost is expected to be quick."""
_FREE_SECONDS = 0.0003
"""A shorter job isn't counted, since it takes less of the loop than the rest of its call does."""
_SLICE_SECONDS = 0.002
"""What a team's jobs get of one pass of the loop. After taking more, it sits out passes to make up for it."""
_SLOW_SECONDS = 0.02
_GRACE_SECONDS = 0.25
"""How long a job may outlast its caller. To end it sooner would save less than a new child costs."""
_KEPT_OFF_THE_LOOP_SECONDS = 60

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

log = logging.getLogger("scallion")


class NotDone(Refusal):
    """A job was not run, or not to its end. It says nothing about the job's input."""


async def offload(
    team: str, cost: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Return `function(*arguments)`, or raise what it raises or `NotDone`.

    It may run in another process. So the function, its arguments and its outcome must be fit for pickle, and
    it must change nothing that its caller will look at. Its result should be few objects, however large.
    """
    if cost <= SMALL:
        return function(*arguments)
    scheduler = _scheduler()
    if cost <= LARGE:
        while scheduler.spent.get(team, 0) > _SLICE_SECONDS:
            await scheduler.wait_for_a_turn(team)
        if team not in scheduler.slow_teams:
            return scheduler.run_on_the_loop(team, cost, function, arguments)  # type: ignore[no-any-return]
    return await scheduler.run_in_a_child(team, function, arguments)  # type: ignore[no-any-return]


async def in_a_thread(team: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Like `offload`, for work that frees the interpreter lock, as zlib and hashlib do.

    A job that has begun runs to its end.
    """
    threads = _scheduler().threads
    _require_room(threads.slots, team)
    return await threads.run(team, partial(function, *arguments))  # type: ignore[no-any-return]


class _Scheduler:
    """Shares out one event loop's time, children and threads."""

    def __init__(self) -> None:
        self.spent: dict[str, float] = {}
        """The seconds that each team's jobs have had of the loop, less a slice for each pass that is counted.

        Passes are counted only while a team is over its slice, since to count one wakes the loop.
        """
        self._is_counting_passes = False
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._last_job_seconds: dict[str, float] = {}
        self.slow_teams: set[str] = set()
        self._timed_by_cpu: set[str] = set()
        self.threads = TeamThreads(_MAX_THREADS, per_team=1)
        self._child_slots = FairSlots(MAX_CHILDREN, per_team=1)
        self._pipe_threads = Threads(MAX_CHILDREN)

    def wait_for_a_turn(self, team: str) -> asyncio.Future[None]:
        """For a team that is over its slice. The turn may be gone again by the time that the waiter runs."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(team, deque()).append(waiter)
        return waiter

    def run_on_the_loop(
        self, team: str, cost: int, function: Callable[..., Any], arguments: Sequence[Any]
    ) -> Any:
        # The wall clock is quicker to read, but would blame a job for a pause of the whole process.
        by_cpu = cost > _USUAL or team in self._timed_by_cpu
        clock = time.thread_time if by_cpu else time.perf_counter
        started = clock()
        try:
            return function(*arguments)
        finally:
            seconds = clock() - started
            if seconds > _FREE_SECONDS:
                self._charge(team, seconds, by_cpu)

    def _charge(self, team: str, seconds: float, by_cpu: bool) -> None:
        loop = asyncio.get_running_loop()
        spent = self.spent.get(team, 0) + seconds
        self.spent[team] = spent
        self._last_job_seconds[team] = seconds
        if spent > _SLICE_SECONDS and not self._is_counting_passes:
            self._is_counting_passes = True
            loop.call_soon(self._begin_pass)
        if seconds > _SLOW_SECONDS and by_cpu:
            self.slow_teams.add(team)
            loop.call_later(_KEPT_OFF_THE_LOOP_SECONDS, self.slow_teams.discard, team)
        elif seconds > _SLOW_SECONDS:
            self._timed_by_cpu.add(team)

    def _begin_pass(self) -> None:
        self.spent = {
            team: spent - _SLICE_SECONDS for team, spent in self.spent.items() if spent > _SLICE_SECONDS
        }
        for team in list(self._waiting):
            self._wake_as_many_as_fit(team)
        self._is_counting_passes = bool(self.spent or self._waiting)
        if self._is_counting_passes:
            asyncio.get_running_loop().call_soon(self._begin_pass)

    def _wake_as_many_as_fit(self, team: str) -> None:
        """It takes each job to be as long as the team's last."""
        waiters = self._waiting[team]
        expected = self.spent.get(team, 0)
        while waiters and expected <= _SLICE_SECONDS:
            waiter = waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                expected += self._last_job_seconds[team]
        if not waiters:
            del self._waiting[team]

    async def run_in_a_child(self, team: str, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        _require_room(self._child_slots, team)
        await self._child_slots.acquire(team)
        child = _idle_child()
        try:
            outcome = self._pipe_threads.run(partial(child.call, function, arguments))
        except BaseException:  # the system has refused a thread
            self._release(team, child)
            raise
        outcome.add_done_callback(lambda _: self._release(team, child))
        try:
            return await left_running(outcome)
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, _kill_if_busy, child, outcome)
            raise
        except ChildEnded as cause:
            log.error("a child process failed at a job of the team `%s`: %s", team, cause)
            message = "The process that was working on this call ended. It may have run out of memory."
            raise NotDone(message, code="overloaded") from None
        finally:
            del outcome  # an error's traceback would make a cycle of it, and keep the body

    def _release(self, team: str, child: ChildProcess) -> None:
        if child.usable:
            _idle_children.append(child)
        self._child_slots.release(team)


_schedulers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Scheduler] = WeakKeyDictionary()
_idle_children: list[ChildProcess] = []
os.register_at_fork(after_in_child=_idle_children.clear)


def _scheduler() -> _Scheduler:
    loop = asyncio.get_running_loop()
    scheduler = _schedulers.get(loop)
    if scheduler is None:
        scheduler = _Scheduler()
        _schedulers[loop] = scheduler
    return scheduler


def _idle_child() -> ChildProcess:
    with suppress(IndexError):
        while True:
            child = _idle_children.pop()
            if child.usable:
                return child
    return ChildProcess()


def _kill_if_busy(child: ChildProcess, outcome: asyncio.Future[Any]) -> None:
    if not outcome.done():
        child.kill()


def _require_room(slots: FairSlots, team: str) -> None:
    if slots.waiting(team) >= MAX_WAITING:
        message = f"Your team already has {MAX_WAITING:,} large calls waiting to be worked on."
        raise NotDone(message, code="rate_limit_exceeded", retry_after=1)
