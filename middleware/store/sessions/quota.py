"""Keeps each team's sessions and facts within the team's bound.

The store has each team's total. This process adds the inputs that it has let in and not yet stored, so that
turns which begin at the same moment can't all take the same room.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable

from msgspec import Struct

from middleware.store.sessions.errors import storage_full

_AMPLE_BYTES = 256 * 2**20
_RECENT_SECONDS = 1
"""A team that had ample room so recently is let in without a round trip."""


class _Reading(Struct):
    stored: int
    at: float


class Quota:
    """`read_stored` returns a team's bytes. `sweep` removes some expired data, and says if it found any."""

    def __init__(
        self, read_stored: Callable[[str], Awaitable[int]], sweep: Callable[[str], Awaitable[bool]]
    ) -> None:
        self._read_stored = read_stored
        self._sweep = sweep
        self._reserved: Counter[str] = Counter()
        self._readings: dict[str, _Reading] = {}

    async def reserve(self, team: str, size: int, max_stored: int) -> None:
        """Holds room for `size` bytes until they are released. Raises `storage_full()` if there is none."""
        self._reserved[team] += size
        try:
            await self._require_room(team, self._reserved[team], max_stored)
        except BaseException:
            self.release(team, size)
            raise

    def release(self, team: str, size: int) -> None:
        self._reserved[team] -= size

    def note_written(self, team: str, size: int) -> None:
        reading = self._readings.get(team)
        if reading is not None:
            reading.stored += size

    async def _require_room(self, team: str, wanted: int, max_stored: int) -> None:
        reading = self._readings.get(team)
        is_recent = reading is not None and time.monotonic() - reading.at < _RECENT_SECONDS
        if reading is not None and is_recent and reading.stored + wanted + _AMPLE_BYTES <= max_stored:
            return
        while True:
            stored = await self._read_stored(team)
            self._readings[team] = _Reading(stored, time.monotonic())
            if stored + wanted <= max_stored:
                return
            if not await self._sweep(team):
                raise storage_full(team, stored, wanted, max_stored)
