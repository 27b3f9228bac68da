"""Where the cache layer keeps its entries, which are bytes under a digest. Any entry may be lost."""

from collections import Counter, OrderedDict
from typing import Protocol

from middleware.units import parse_size

DEFAULT_SIZE = "256MiB"
ENTRY_OVERHEAD = 256
"""About how many bytes an entry takes besides its own."""


class Entries(Protocol):
    """A cache's storage. Neither method raises: a cache that fails only misses."""

    size: int
    """The most bytes that it keeps."""

    async def get(self, key: str, team: str = "") -> bytes | None:
        """The entry, if it is there. It may be past its time: the caller checks that."""

    async def put(self, key: str, entry: bytes, seconds: float, team: str = "") -> None:
        """Keeps an entry, which is of no use after `seconds`. Room is made by the team that has most."""


class MemoryCache:
    """Keeps a `Cache` layer's entries in this process: `Cache(MemoryCache("64MiB"))`.

    `size` is a number of bytes or a text such as that one, and anything else raises `ValueError`. Past it,
    the team that has most loses the entries that were used longest ago.
    """

    def __init__(self, size: str | int = DEFAULT_SIZE) -> None:
        self.size = parse_size(size)
        self._entries: dict[str, OrderedDict[str, bytes]] = {}
        """By the team that stored them, the one that was used longest ago first."""
        self._team_of: dict[str, str] = {}
        self._used_by: Counter[str] = Counter()
        self._used = 0

    async def get(self, key: str, team: str = "") -> bytes | None:
        owner = self._team_of.get(key)
        if owner is None:
            return None
        entries = self._entries[owner]
        entries.move_to_end(key)
        return entries[key]

    async def put(self, key: str, entry: bytes, seconds: float, team: str = "") -> None:
        if key in self._team_of:
            self._drop(key)
        entry_size = len(entry) + ENTRY_OVERHEAD
        if entry_size <= self.size:
            self._entries.setdefault(team, OrderedDict())[key] = entry
            self._team_of[key] = team
            self._used_by[team] += entry_size
            self._used += entry_size
        while self._used > self.size:
            has_most = max(self._used_by, key=self._used_by.__getitem__)
            least_recently_used = next(iter(self._entries[has_most]))
            self._drop(least_recently_used)

    def _drop(self, key: str) -> None:
        team = self._team_of.pop(key)
        entry_size = len(self._entries[team].pop(key)) + ENTRY_OVERHEAD
        self._used_by[team] -= entry_size
        self._used -= entry_size
        if not self._entries[team]:
            del self._entries[team]
            del self._used_by[team]
