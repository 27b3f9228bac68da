"""Keeps a large or fast reply from taking more than its team's share of memory and of the event loop.

An exchange asks before it handles more of a reply. What it may not handle at once goes into the backlog,
and it reads nothing more from the provider until that is empty.
"""

import time
from collections import deque
from collections.abc import Callable

from gateway.http.holding import Holding

SLICE = 16 * 1024
"""An exchange asks once for every so many bytes, and handles no more of a stream's backlog at a time."""
_TRICKLE = 4 * 1024
"""A reply that comes in smaller reads is as slow as a model, and is not paced."""
_NEVER_WAITS = 64 * 1024
"""A reply that holds no more than this goes on even if room is short."""
_UNTIMED = 2**20
"""The rest of a whole reply goes into new pages, whose cost is known only afterwards."""
_LARGE_FRACTION = 32
_USUAL_SECONDS_A_BYTE = 25e-9
_SECONDS_TO_COPY_A_BYTE = 1e-9
_LEAST_SECONDS = 20e-6


class Intake:
    """For one reply. Each `held` is the bytes of it that are in memory, apart from the backlog."""

    def __init__(self, holding: Holding, is_stream: bool, expected: int) -> None:
        """`expected` is the reply's declared length, or 0."""
        self.backlog: deque[tuple[memoryview, bool]] = deque()
        """Bytes of the body, and whether it ends with them."""
        self.error: Exception | None = None
        """How the connection failed, after what is in the backlog."""
        self._holding = holding
        self._is_stream = is_stream
        self._expected = expected
        self._backlog_size = 0
        self._counted = 0
        self._seconds_a_byte = _USUAL_SECONDS_A_BYTE if is_stream else _SECONDS_TO_COPY_A_BYTE

    def takes(self, data: bytes, ended: bool, held: int) -> bool:
        """Whether `data` may be handled now. If not, it has joined the backlog."""
        size = len(data)
        if not self.backlog:
            self._count(held if self._is_stream else held + size)
            if (ended or not self._lacks_room(held)) and self._has_time_for(size, held):
                return True
        self.backlog.append((memoryview(data), ended))
        self._backlog_size += size
        self._count(held)
        return False

    async def wait_for_room(self, held: int) -> bool:
        """Returns whether it had to wait."""
        self._count(held)
        if not self._lacks_room(held):
            return False
        await self._holding.wait_for_room()
        return True

    async def wait_for_time(self) -> None:
        size = len(self.backlog[0][0])
        if self._is_stream:
            size = min(size, SLICE)
        await self._holding.share.pacer.spend(self._seconds_for(size))

    def feed_slice(self, on_body: Callable[[bytes, bool], None]) -> None:
        """Hands on the start of the backlog."""
        data, ended = self.backlog.popleft()
        if self._is_stream and len(data) > SLICE:
            self.backlog.appendleft((data[SLICE:], ended))
            data = data[:SLICE]
            ended = False
        if not self.backlog:  # until now, the slices kept their whole read in memory
            self._backlog_size = 0
        began = time.thread_time()
        on_body(bytes(data), ended)
        seconds = time.thread_time() - began
        self._holding.share.pacer.charge(max(seconds - self._seconds_for(len(data)), 0))
        if self._is_stream and len(data) == SLICE:
            self._seconds_a_byte = seconds / SLICE

    def end(self, kept: int) -> None:
        """Gives back all but the `kept` bytes, which count until the client has been sent them."""
        self.backlog.clear()
        self.error = None
        self._backlog_size = 0
        self._count(kept)
        self._holding.end_arriving(kept)

    def _lacks_room(self, held: int) -> bool:
        return held > _NEVER_WAITS and not self._holding.reply_may_grow(self._to_come(held))

    def _to_come(self, held: int) -> int:
        """A large reply of unknown length may need all the room, so that several don't fill it in part."""
        if self._is_stream:
            return 0
        if self._expected:
            return max(self._expected - held, 0)
        max_buffered = self._holding.capacity.max_buffered
        return max_buffered if held * _LARGE_FRACTION > max_buffered else 0

    def _has_time_for(self, size: int, held: int) -> bool:
        if size <= _TRICKLE:
            return True
        must_be_timed = size > 2 * SLICE if self._is_stream else held > _UNTIMED
        if must_be_timed:
            return False
        return self._holding.share.pacer.try_spend(self._seconds_for(size))

    def _seconds_for(self, size: int) -> float:
        return max(size * self._seconds_a_byte, _LEAST_SECONDS)

    def _count(self, held: int) -> None:
        more = held + self._backlog_size - self._counted
        if more:
            self._counted += more
            self._holding.count_arriving(more)
