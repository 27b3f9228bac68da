"""Runs blocking work off the event loop.

Not the standard pool, which makes the process wait at its exit for a tool that never returns, and
costs twice the CPU for a job.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_IDLE_SECONDS = 60


class Threads:
    def __init__(self, most: int) -> None:
        self._most = most
        self._jobs: queue.SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def run(self, work: Callable[[], Any]) -> asyncio.Future[Any]:
        """Work that is cancelled before it began never does."""
        future, context = asyncio.get_running_loop().create_future(), contextvars.copy_context()
        with self._lock:
            if self._threads <= self._unfinished and self._threads < self._most:
                threading.Thread(target=self._serve, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._jobs.put((future, lambda: context.run(work)))
        return future

    def _serve(self) -> None:
        while True:
            try:
                _do(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


def _do(future: asyncio.Future[Any], work: Callable[[], Any]) -> None:
    if future.cancelled():
        return
    result, error = None, None
    try:
        result = work()
    except BaseException as raised:
        fit = isinstance(raised, Exception) and not isinstance(raised, StopIteration)
        error = raised if fit else RuntimeError(f"it raised {type(raised).__name__}")
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_deliver, future, result, error)


def _deliver(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
