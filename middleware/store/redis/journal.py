"""The spend that Redis has lately acknowledged, kept in case it loses that in a failover or a restart."""

from collections import deque

import msgspec
from msgspec import Struct

from middleware.store.redis.changes import Spend
from middleware.store.redis.client import TICK_SECONDS

_MAX_AGE_TICKS = 60 / TICK_SECONDS
_MAX_BATCHES = 50_000


class _Entry(Struct, gc=False):
    batch_number: int
    tick: int
    packed_spend: bytes


class Journal:
    """The spend of about the last minute's batches, oldest first."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._last_dropped = 0
        """The number of the last batch whose spend has left the journal."""

    def add(self, batch_number: int, tick: int, packed_spend: bytes) -> None:
        entries = self._entries
        entries.append(_Entry(batch_number, tick, packed_spend))
        while len(entries) > _MAX_BATCHES or entries[0].tick < tick - _MAX_AGE_TICKS:
            self._last_dropped = entries.popleft().batch_number

    def clear(self) -> None:
        self._entries.clear()

    def reaches_back_to(self, batch_number: int) -> bool:
        """Whether the journal has all the spend of the batches after this one."""
        return batch_number >= self._last_dropped

    def rewind_to(self, batch_number: int) -> list[Spend]:
        """Removes the batches after this one, and returns their spend to be sent again."""
        self._last_dropped = min(self._last_dropped, batch_number)
        lost = []
        while self._entries and self._entries[-1].batch_number > batch_number:
            lost.append(msgspec.msgpack.decode(self._entries.pop().packed_spend, type=Spend))
        return lost
