"""Where the cache layer keeps its entries, which are bytes under a digest. Any entry may be lost."""

from collections import OrderedDict
from typing import Protocol

from middleware.units import parse_size

DEFAULT_SIZE = "256MiB"
ENTRY_OVERHEAD = 256
"""About how many bytes an entry takes besides its own."""


class Entries(Protocol):
    """A cache's storage. Neither method raises: a cache that fails only misses."""

    size: int
    """The most bytes that it keeps."""

    async def get(self, key: str) -> bytes | None:
        """The entry, if it is there. It may be past its time: the caller checks that."""

    async def put(self, key: str, entry: bytes, seconds: float) -> None:
        """Keeps an entry, which is of no use after `seconds`."""


class MemoryCache:
    """Keeps a `Cache` layer's entries in this process: `Cache(MemoryCache("64MiB"))`.

    `size` is a number of bytes or a text such as that one, and anything else raises `ValueError`. Past it,
    the entries that were used longest ago go.
    """

    def __init__(self, size: str | int = DEFAULT_SIZE) -> None:
        self.size = parse_size(size)
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._used = 0

    async def get(self, key: str) -> bytes | None:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
        return entry

    async def put(self, key: str, entry: bytes, seconds: float) -> None:
        if key in self._entries:
            self._drop(key)
        entry_size = len(entry) + ENTRY_OVERHEAD
        if entry_size <= self.size:
            self._entries[key] = entry
            self._used += entry_size
        while self._used > self.size:
            least_recently_used = next(iter(self._entries))
            self._drop(least_recently_used)

    def _drop(self, key: str) -> None:
        self._used -= len(self._entries.pop(key)) + ENTRY_OVERHEAD
