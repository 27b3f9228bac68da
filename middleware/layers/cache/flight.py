"""One call in progress, and all the callers who wait for it. It records a stream, and writes it to each."""

import asyncio
from copy import copy
from typing import Any

from middleware.context import Context
from middleware.reply import Reply
from middleware.sink import Sink

_EVENT_OVERHEAD = 64


class Allowance:
    """The bytes that all recordings in progress may still take."""

    def __init__(self, left: int) -> None:
        self.left = left


class Flight(Sink):
    task: asyncio.Task[Any]

    def __init__(self, leader: Context, max_size: int, allowance: Allowance) -> None:
        self.leader = leader
        self.shared = False
        """Whether a stream has begun that all its riders may see."""
        self._leaders_sink = leader.sink
        self.head: Reply | None = None
        self.events: list[Any] | None = []
        """None once they are too many to keep. Then nobody else can join."""
        self.ended = False
        self.abandoned = False
        self.packed: bytes | None = None
        self.tokens = self.cost = 0
        self._seats: dict[asyncio.Future[None], Sink] = {}
        self._closing_at: int | None = None
        self._size = self._taken = 0
        self._max_size = max_size
        self._allowance = allowance

    @property
    def joinable(self) -> bool:
        return self.events is not None and not self.abandoned and self.leader.reusable

    @property
    def blocked(self) -> bool:
        """While it is recorded, a stream is bounded anyway, and one slow reader needn't hold up the rest."""
        return self.events is None and any(sink.blocked for sink in self._seats.values())

    def launch(self, task: asyncio.Task[Any]) -> None:
        self.task = task
        task.add_done_callback(self._land)

    async def ride(self, sink: Sink) -> None:
        """Until the task is done. It raises only the rider's own: its sink's error, or its leaving."""
        assert self.events is not None
        if self.head is not None:
            sink.start(copy_of(self.head))
        for index, event in enumerate(self.events):
            if index == self._closing_at:
                sink.closing()
            sink.write(event)
        if self.ended:
            sink.end()
        if self.task.done():
            return
        if sink.blocked:
            self._take(self._size)
        seat = asyncio.get_running_loop().create_future()
        self._seats[seat] = sink
        why = None
        try:
            await seat
        except asyncio.CancelledError as cancelled:
            why = cancelled.args[0] if cancelled.args else None
            raise
        finally:
            self._seats.pop(seat, None)
            if not self._seats:
                self.abandon(why)

    def abandon(self, why: object) -> None:
        if not self.abandoned and self.task.cancel(why):
            self.abandoned = True

    def start(self, head: Reply) -> None:
        self._begin()
        self.head = copy_of(head)
        for seat, sink in tuple(self._seats.items()):
            self._tell(seat, sink.start, copy_of(head))

    def write(self, event: Any) -> None:
        self._begin()
        if self.events is not None:
            self._record(self.events, event)
        for seat, sink in tuple(self._seats.items()):
            self._tell(seat, sink.write, event)

    def closing(self) -> None:
        self._closing_at = len(self.events or ())
        for seat, sink in tuple(self._seats.items()):
            self._tell(seat, sink.closing)

    def end(self) -> None:
        self.ended = True
        for seat, sink in tuple(self._seats.items()):
            self._tell(seat, sink.end)

    async def drain(self) -> None:
        for seat, sink in tuple(self._seats.items()):
            if sink.blocked and not seat.done():
                # In a task of its own, because the sink of a client that has left raises a cancellation.
                draining = asyncio.ensure_future(sink.drain())
                try:
                    await asyncio.wait((draining, seat), return_when=asyncio.FIRST_COMPLETED)
                finally:
                    draining.cancel()
                if not seat.done():
                    self._tell(seat, draining.result)

    def _begin(self) -> None:
        if not self._started:
            self._started, self.shared = True, self.leader.reusable
            for seat, sink in self._seats.items():
                if not (self.shared or sink is self._leaders_sink or seat.done()):
                    seat.set_result(None)

    def _tell(self, seat: asyncio.Future[None], method: Any, *arguments: Any) -> None:
        if seat.done():
            return
        try:
            method(*arguments)
        except asyncio.CancelledError:
            seat.cancel()
        except Exception as error:
            seat.set_exception(error)

    def _record(self, events: list[Any], event: Any) -> None:
        size = _EVENT_OVERHEAD + (len(event) if isinstance(event, bytes | str) else len(repr(event)))
        self._size += size
        events.append(event)
        self._take(size * (1 + sum(sink.blocked for sink in self._seats.values())))

    def _take(self, size: int) -> None:
        """For the recording, or for a slow rider's copy of it."""
        self._taken += size
        self._allowance.left -= size
        if self._size > self._max_size or self._allowance.left < 0:
            self.events = None
            self._give_back()

    def _land(self, task: asyncio.Task[Any]) -> None:
        self._give_back()
        if not task.cancelled():
            task.exception()  # or asyncio would log it, if all its riders have left
        for seat in self._seats:
            if not seat.done():
                seat.set_result(None)

    def _give_back(self) -> None:
        self._allowance.left += self._taken
        self._taken = 0


def copy_of(reply: Reply) -> Reply:
    """Each caller's outer layers may edit its own."""
    reply = copy(reply)
    reply.headers = reply.headers.copy()
    return reply
