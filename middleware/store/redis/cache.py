"""The cache that replicas share. It may be in the ledger's Redis or in another.

Once it is open, it never raises and never holds a call up for long: a Redis that fails only makes misses.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

from middleware.store.base import StoreError
from middleware.store.cache import DEFAULT_SIZE, ENTRY_OVERHEAD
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
"""How far writes may run ahead of that pace. Beyond it they are skipped."""

log = logging.getLogger("scallion.store")
Result = TypeVar("Result")


class RedisCache:
    """Keeps a `Cache` layer's entries in Redis, for all the processes that use the same URL.

        async with RedisCache("redis://localhost", size="1GiB") as entries:
            stack = Stack().use(Cache(entries))

    Past `size` bytes, the entries that expire soonest go. A bad URL or size raises `ValueError`, and a
    wrong password or certificate `StoreError`. While Redis can't be reached, every call is a miss.
    """

    def __init__(self, url: str | RedisAddress, size: str | int = DEFAULT_SIZE) -> None:
        address = parse_redis_url(url) if isinstance(url, str) else url
        self.size = parse_size(size)
        self._client = RedisClient(address, f"{{{address.prefix}:cache}}:")
        self._paused_until = 0.0
        self._answered_at = 0.0
        self._within_pace_at = 0.0
        """When what has been written so far comes within `_BYTES_A_SECOND`."""

    async def __aenter__(self) -> Self:
        """Tries Redis once. Raises `StoreError` only for a fault that waiting won't mend."""
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                await self._client.get("")
        except PermanentStoreError:
            await self._client.close()
            raise
        except (StoreError, TimeoutError):
            address = self._client.address
            log.warning("%s can't be reached, so every call misses the cache until it can", address)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def get(self, key: str) -> bytes | None:
        return await self._unless_failing(lambda: self._client.get(key))

    async def put(self, key: str, entry: bytes, seconds: float) -> None:
        now = time.monotonic()
        if self._within_pace_at - now > _BURST_SECONDS:
            return
        self._within_pace_at = max(self._within_pace_at, now) + len(entry) / _BYTES_A_SECOND
        milliseconds = math.ceil(seconds * 1000)
        arguments = (key, entry, milliseconds, len(entry) + ENTRY_OVERHEAD, self.size)
        await self._unless_failing(lambda: self._client.run(script_of("cache"), *arguments))

    async def _unless_failing(self, work: Callable[[], Awaitable[Result]]) -> Result | None:
        """The result of `work`, or None if it fails or if Redis has just failed."""
        began = time.monotonic()
        if began < self._paused_until:
            return None
        try:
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
