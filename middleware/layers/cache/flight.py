"""Request coalescing: one call in flight, and all the callers who wait for it.

The caller that began the call is its leader, and those that join it are followers. All of them are waiters.
A `Flight` is the sink of the call. It records the stream, for the cache and for those who join late, and
writes it to each waiter's own sink.

- One waiter's error or departure never reaches another. The call is cancelled when the last has left.
- A follower gets no part of a stream that is for the leader alone.
- Recordings are bounded, each by `max_size` and all together by a `RecordingBudget`.
"""

import asyncio
from collections.abc import Callable, Coroutine
from copy import copy
from typing import Any

from middleware.context import Context
from middleware.reply import Reply
from middleware.sink import Sink

_EVENT_OVERHEAD = 64
"""About the bytes that a recorded event takes besides its own."""

_Waiter = asyncio.Future[None]
"""Stands for one caller, and is done when that caller should stop waiting."""


class RecordingBudget:
    """The bytes that all recordings in progress may still take."""

    def __init__(self, bytes_left: int) -> None:
        self.bytes_left = bytes_left


class Flight(Sink):
    """Runs `call(flight)` in a task of its own, and shares its stream among the callers that `join`."""

    def __init__(
        self,
        leader: Context,
        call: Callable[["Flight"], Coroutine[Any, Any, Any]],
        *,
        max_size: int,
        budget: RecordingBudget,
    ) -> None:
        self.leader = leader
        self.shared = False
        """Whether a stream has begun that followers may see too."""
        self.head: Reply | None = None
        self.events: list[Any] | None = []
        """The recording. It is None once it is too large to keep, and then nobody else can join."""
        self.ended = False
        self._abandoned = False
        self._leader_sink = leader.sink
        self._waiters: dict[_Waiter, Sink] = {}
        self._closing_at: int | None = None
        """The number of events that came before `closing`."""
        self._recorded_bytes = 0
        self._reserved_bytes = 0
        self._max_size = max_size
        self._budget = budget
        self.task = asyncio.create_task(call(self))
        self.task.add_done_callback(self._on_task_done)

    @property
    def joinable(self) -> bool:
        return self.events is not None and not self._abandoned and self.leader.reusable

    @property
    def blocked(self) -> bool:
        """While it is recorded, a stream is bounded anyway, and one slow reader needn't hold up the rest."""
        return self.events is None and any(sink.blocked for sink in self._waiters.values())

    def bytes_held(self) -> int:
        """The recording, and what the waiters' sinks keep. It all counts against the leader."""
        return self._reserved_bytes + sum(sink.bytes_held() for sink in self._waiters.values())

    async def join(self, sink: Sink) -> None:
        """Write the stream so far to `sink`, and the rest as it comes, until the task is done.

        It returns early for a follower if the stream turns out not to be shared. It never raises the task's
        error, but only this caller's own: its sink's error, or its cancellation.
        """
        self._catch_up(sink)
        if self.task.done():
            return
        if sink.blocked:
            self._reserve(self._recorded_bytes)
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = sink
        cancel_message = None
        try:
            await waiter
        except asyncio.CancelledError as cancelled:
            if cancelled.args:
                cancel_message = cancelled.args[0]
            raise
        finally:
            self._waiters.pop(waiter, None)
            if not self._waiters:
                self.abandon(cancel_message)

    def abandon(self, cancel_message: object) -> None:
        """Cancel the call, unless it is done or was cancelled before."""
        if not self._abandoned:
            self._abandoned = self.task.cancel(cancel_message)

    def start(self, head: Reply) -> None:
        self._begin()
        self.head = copy_of(head)
        for waiter, sink in tuple(self._waiters.items()):
            _call_for(waiter, sink.start, copy_of(head))

    def write(self, event: Any) -> None:
        self._begin()
        if self.events is not None:
            self.events.append(event)
            self._account_for(event)
        for waiter, sink in tuple(self._waiters.items()):
            _call_for(waiter, sink.write, event)

    def closing(self) -> None:
        self._closing_at = len(self.events or ())
        for waiter, sink in tuple(self._waiters.items()):
            _call_for(waiter, sink.closing)

    def end(self) -> None:
        self.ended = True
        for waiter, sink in tuple(self._waiters.items()):
            _call_for(waiter, sink.end)

    async def drain(self) -> None:
        """Wait until each blocked waiter has caught up or left."""
        for waiter, sink in tuple(self._waiters.items()):
            if not sink.blocked or waiter.done():
                continue
            # This is a task of its own, because the sink of a client that has left raises a cancellation.
            draining = asyncio.ensure_future(sink.drain())
            try:
                await asyncio.wait((draining, waiter), return_when=asyncio.FIRST_COMPLETED)
            finally:
                draining.cancel()
            _call_for(waiter, draining.result)

    def _catch_up(self, sink: Sink) -> None:
        """Write what has been recorded so far to the sink of a caller that joins."""
        assert self.events is not None
        if self.head is not None:
            sink.start(copy_of(self.head))
        for index, event in enumerate(self.events):
            if index == self._closing_at:
                sink.closing()
            sink.write(event)
        if self.ended:
            sink.end()

    def _begin(self) -> None:
        """At the first output, decide whether the stream is shared. If it is not, send the followers away."""
        if self._started:
            return
        self._started = True
        self.shared = self.leader.reusable
        if self.shared:
            return
        for waiter, sink in self._waiters.items():
            if sink is not self._leader_sink and not waiter.done():
                waiter.set_result(None)

    def _account_for(self, event: Any) -> None:
        """Reserve the memory of a recorded event, and of the copy that each blocked sink will buffer."""
        length = len(event) if isinstance(event, bytes | str) else len(repr(event))
        size = length + _EVENT_OVERHEAD
        self._recorded_bytes += size
        copies = 1
        for sink in self._waiters.values():
            if sink.blocked:
                copies += 1
        self._reserve(size * copies)

    def _reserve(self, size: int) -> None:
        """Take `size` bytes from the budget, and give up the recording if either bound is passed."""
        self._reserved_bytes += size
        self._budget.bytes_left -= size
        if self._recorded_bytes > self._max_size or self._budget.bytes_left < 0:
            self.events = None
            self._release()

    def _release(self) -> None:
        self._budget.bytes_left += self._reserved_bytes
        self._reserved_bytes = 0

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._release()
        if not task.cancelled():
            task.exception()  # or asyncio would log it, if all the waiters have left
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


def _call_for(waiter: _Waiter, method: Callable[..., object], *arguments: Any) -> None:
    """Call a method for one waiter, unless that has left. What the method raises goes to it alone."""
    if waiter.done():
        return
    try:
        method(*arguments)
    except asyncio.CancelledError:
        waiter.cancel()
    except Exception as error:
        waiter.set_exception(error)


def copy_of(reply: Reply) -> Reply:
    """A reply with headers of its own, since each caller's outer layers may edit them."""
    reply = copy(reply)
    reply.headers = reply.headers.copy()
    return reply
