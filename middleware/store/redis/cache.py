"""The cache that replicas share. It may be in the ledger's Redis or in another.

Once it is open, it never raises and never holds a call up for long: a Redis that fails only makes misses.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self, TypeVar

from middleware.store.base import StoreError
from middleware.store.cache import DEFAULT_SIZE, ENTRY_OVERHEAD
from middleware.store.command_slots import CommandSlots
from middleware.store.redis.address import RedisAddress, parse_redis_url
from middleware.store.redis.client import RedisClient
from middleware.store.redis.errors import PermanentStoreError
from middleware.store.redis.scripts import script_of
from middleware.units import parse_size

_TIMEOUT_TICKS = 4
"""Few enough that a call still has its answer within a second if the ledger is silent too."""
_OPEN_SECONDS = 2
_PAUSE_SECONDS = 1
"""How long Redis is left alone after it has failed."""
_BYTES_A_SECOND = 8 * 2**20
"""What one process may write. A burst of large entries would stall a Redis that logs each to its disk."""
_BURST_SECONDS = 1
"""How far one team's writes may run ahead of that pace, and half as far as all may. Others are skipped."""
_PAGE_BYTES = 256 * 1024
_COMMANDS_AT_ONCE = 32
_COMMANDS_A_TEAM = 16

log = logging.getLogger("scallion.store")
Result = TypeVar("Result")


class RedisCache:
    """Keeps a `Cache` layer's entries in Redis, for all the processes that use the same URL.

        async with RedisCache("redis://localhost", size="1GiB") as entries:
            stack = Stack().use(Cache(entries))

    Past `size` bytes, the team that has most loses the entries that expire soonest. A bad URL or size raises
    `ValueError`, and a wrong password or certificate `StoreError`. While Redis can't be reached, every call
    is a miss.
    """

    def __init__(self, url: str | RedisAddress, size: str | int = DEFAULT_SIZE) -> None:
        address = parse_redis_url(url) if isinstance(url, str) else url
        self.size = parse_size(size)
        self._client = RedisClient(address, f"{{{address.prefix}:cache}}:")
        self._paused_until = 0.0
        self._answered_at = 0.0
        self._within_pace_at = 0.0
        """When what has been written so far comes within `_BYTES_A_SECOND`."""
        self._team_within_pace_at: dict[str, float] = {}
        self._commands = CommandSlots(_COMMANDS_AT_ONCE, _COMMANDS_A_TEAM)
        self._long_reads = CommandSlots(total=2, per_team=1)

    async def __aenter__(self) -> Self:
        """Tries Redis once. Raises `StoreError` only for a fault that waiting won't mend."""
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                await self._client.get("", 1)
        except PermanentStoreError:
            await self._client.close()
            raise
        except (StoreError, TimeoutError):
            address = self._client.address
            log.warning("%s can't be reached, so every call misses the cache until it can", address)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def get(self, key: str, team: str = "") -> bytes | None:
        entry = await self._unless_failing(self._commands, team, lambda: self._client.get(key, _PAGE_BYTES))
        if entry and len(entry) == _PAGE_BYTES:
            return await self._get_in_pages(key, team)
        return entry or None

    async def put(self, key: str, entry: bytes, seconds: float, team: str = "") -> None:
        if not self._keeps_pace(team, len(entry)):
            return
        milliseconds = math.ceil(seconds * 1000)
        arguments = (key, entry, milliseconds, len(entry) + ENTRY_OVERHEAD, self.size, team)
        await self._unless_failing(
            self._commands, team, partial(self._client.run, script_of("cache"), *arguments)
        )

    async def _get_in_pages(self, key: str, team: str) -> bytes | None:
        pages: list[bytes] = []
        expiries = set()
        while not pages or len(pages[-1]) == _PAGE_BYTES:
            start = len(pages) * _PAGE_BYTES
            read = partial(self._client.run, script_of("cache_read"), key, start, start + _PAGE_BYTES - 1)
            found = await self._unless_failing(self._long_reads, team, read)
            if found is None:
                return None
            page, expiry = found
            pages.append(page)
            expiries.add(expiry)
        # An entry that expires between two pages looks as if it ended there, and then can't be unpacked.
        return b"".join(pages) if len(expiries) == 1 else None

    def _keeps_pace(self, team: str, size: int) -> bool:
        """Whether a write may go ahead, and if so counts it. One team can't use up the others' share."""
        now = time.monotonic()
        ahead = max(self._within_pace_at - now, 0)
        team_ahead = max(self._team_within_pace_at.get(team, 0) - now, 0)
        if ahead + team_ahead > 2 * _BURST_SECONDS:
            return False
        seconds = size / _BYTES_A_SECOND
        self._within_pace_at = now + ahead + seconds
        self._team_within_pace_at[team] = now + team_ahead + seconds
        return True

    async def _unless_failing(
        self, slots: CommandSlots, team: str, work: Callable[[], Awaitable[Result]]
    ) -> Result | None:
        """The result of `work`, or None if it fails or if Redis has just failed."""
        began = time.monotonic()
        if began < self._paused_until:
            return None
        try:
            async with slots.held_by(team):
                result = await self._client.with_timeout(work, _TIMEOUT_TICKS)
        except StoreError as error:
            # If others were answered meanwhile, it is only this one that was slow.
            if self._answered_at < began:
                self._pause(error)
            return None
        self._answered_at = time.monotonic()
        return result

    def _pause(self, error: StoreError) -> None:
        now = time.monotonic()
        if now < self._paused_until:
            return
        is_new_outage = self._paused_until <= self._answered_at
        if is_new_outage:
            log.warning("the cache is passed over until it answers: %s", error)
        self._paused_until = now + _PAUSE_SECONDS
