"""Runs blocking work off the event loop, in daemon threads.

The standard pool would make the process wait at its exit for a tool that never returns, and costs twice
the CPU for a job.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any

from middleware.fair_slots import FairSlots

_IDLE_SECONDS = 60

_Job = tuple[asyncio.Future[Any], contextvars.Context, Callable[[], Any], Callable[[], None] | None]
"""The future for the outcome, the context, the work and `on_end`. It is a plain tuple for speed."""


class Threads:
    """A pool that starts threads as jobs need them, up to `max_threads`, and ends those that stay idle."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards the two counts
        self._thread_count = 0
        self._unfinished_jobs = 0

    def run(self, work: Callable[[], Any], on_end: Callable[[], None] | None = None) -> asyncio.Future[Any]:
        """Queue `work`, which sees the caller's context variables, and return a future of its outcome.

        If the future is cancelled before the work begins, it never does. Work that has begun runs on.
        With `on_end`, the work runs in any case, and the loop calls that once it has ended.
        """
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            all_busy = self._thread_count <= self._unfinished_jobs
            if all_busy and self._thread_count < self._max_threads:
                threading.Thread(target=self._serve, daemon=True).start()
                self._thread_count += 1
            self._unfinished_jobs += 1
        self._jobs.put((future, contextvars.copy_context(), work, on_end))
        return future

    def _serve(self) -> None:
        while True:
            try:
                # The job gets no name here, or an idle thread would keep its last result alive.
                _run_job(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    # A job may have been counted, and not yet queued, with this thread in mind.
                    if self._unfinished_jobs < self._thread_count:
                        self._thread_count -= 1
                        return
            else:
                with self._lock:
                    self._unfinished_jobs -= 1


class TeamThreads:
    """A pool of `total` threads that teams take turns at, and of which one team may have `per_team`."""

    def __init__(self, total: int, per_team: int | None) -> None:
        self.slots = FairSlots(total, per_team)
        self._threads = Threads(total)

    async def run(self, team: str, work: Callable[[], Any]) -> Any:
        """Return the outcome of `work`. If the caller is cancelled, its team has the thread until it ends."""
        await self.slots.acquire(team)
        try:
            outcome = self._threads.run(work, on_end=lambda: self.slots.release(team))
        except BaseException:  # the system has refused a thread
            self.slots.release(team)
            raise
        try:
            return await outcome
        finally:
            del outcome  # an error's traceback would make a cycle of it, and keep the job's arguments


async def left_running(outcome: asyncio.Future[Any]) -> Any:
    """Wait for a job's outcome. If the caller is cancelled, the job runs on and its error is dropped."""
    outcome.add_done_callback(lambda done: done.exception())
    try:
        return await asyncio.shield(outcome)
    finally:
        del outcome  # an error's traceback would make a cycle of it, and keep the job's arguments


def _run_job(
    future: asyncio.Future[Any],
    context: contextvars.Context,
    work: Callable[[], Any],
    on_end: Callable[[], None] | None,
) -> None:
    """Do the work in this thread, and hand its outcome to the future's loop."""
    if on_end is None and future.cancelled():
        return
    result = None
    error = None
    try:
        result = context.run(work)
    except BaseException as raised:
        error = _safe_for_a_future(raised)
    try:
        future.get_loop().call_soon_threadsafe(_deliver, future, result, error, on_end)
    except RuntimeError:  # the loop has closed
        return


def _safe_for_a_future(error: BaseException) -> Exception:
    """A future refuses `StopIteration`, and the likes of `SystemExit` would stop its loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"it raised {type(error).__name__}")


def _deliver(
    future: asyncio.Future[Any], result: Any, error: Exception | None, on_end: Callable[[], None] | None
) -> None:
    if on_end is not None:
        on_end()
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
