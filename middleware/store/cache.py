"""Where the cache layer keeps its entries, which are bytes under a digest."""

from collections import OrderedDict
from typing import Protocol

from middleware.units import parse_size

DEFAULT_SIZE = "256MiB"
ENTRY_OVERHEAD = 256
"""About what an entry takes besides its own bytes."""


class Entries(Protocol):
    """Neither method raises: a cache that fails only misses."""

    size: int

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, entry: bytes, seconds: float) -> None:
        """The entry is of no use after `seconds`."""


class MemoryCache:
    """For one process. Past `size` bytes, what was used longest ago goes."""

    def __init__(self, size: str | int = DEFAULT_SIZE) -> None:
        self.size = parse_size(size)
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._used = 0

    async def get(self, key: str) -> bytes | None:
        if (entry := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
        return entry

    async def put(self, key: str, entry: bytes, seconds: float) -> None:
        if key in self._entries:
            self._drop(key)
        if len(entry) + ENTRY_OVERHEAD <= self.size:
            self._entries[key] = entry
            self._used += len(entry) + ENTRY_OVERHEAD
        while self._used > self.size:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: str) -> None:
        self._used -= len(self._entries.pop(key)) + ENTRY_OVERHEAD
