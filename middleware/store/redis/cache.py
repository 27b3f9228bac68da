"""The cache that replicas share. It may be in the ledger's Redis or in another."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

from middleware.store.base import StoreError
from middleware.store.cache import DEFAULT_SIZE, ENTRY_OVERHEAD
from middleware.store.redis.address import RedisAddress, parse_redis_url
from middleware.store.redis.client import RedisClient, Unfit, script_of
from middleware.units import parse_size

_PATIENCE = 4
"""In ticks: few enough that a call still has its answer within a second if the ledger is silent too."""
_PAUSE_SECONDS = 1
_BYTES_A_SECOND = 8 * 2**20
"""That one process writes. A burst of large entries would stall a Redis that logs each to its disk."""

log = logging.getLogger("scallion.store")
Result = TypeVar("Result")


class RedisCache:
    """Use it as `async with RedisCache(url) as entries`. Past `size` bytes, what expires soonest goes."""

    def __init__(self, url: str | RedisAddress, size: str | int = DEFAULT_SIZE) -> None:
        address = parse_redis_url(url) if isinstance(url, str) else url
        self.size = parse_size(size)
        self._link = RedisClient(address, f"{{{address.prefix}:cache}}:")
        self._paused_until = 0.0
        self._heard_at = 0.0
        self._paid_up_at = 0.0
        """When what has been written so far comes within the pace."""

    async def __aenter__(self) -> Self:
        try:
            async with asyncio.timeout(2):
                await self._link.get("")
        except Unfit:
            await self._link.close()
            raise
        except (StoreError, TimeoutError):
            log.warning(
                "%s can't be reached, so every call misses the cache until it can", self._link.address
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._link.close()

    async def get(self, key: str) -> bytes | None:
        return await self._unless_failing(lambda: self._link.get(key))

    async def put(self, key: str, entry: bytes, seconds: float) -> None:
        if self._paid_up_at - (now := time.monotonic()) > 1:
            return
        self._paid_up_at = max(self._paid_up_at, now) + len(entry) / _BYTES_A_SECOND
        arguments = (key, entry, math.ceil(seconds * 1000), len(entry) + ENTRY_OVERHEAD, self.size)
        await self._unless_failing(lambda: self._link.run(script_of("cache"), *arguments))

    async def _unless_failing(self, work: Callable[[], Awaitable[Result]]) -> Result | None:
        if (began := time.monotonic()) < self._paused_until:
            return None
        try:
            result = await self._link.in_time(work, _PATIENCE)
        except StoreError as error:
            # If others were answered meanwhile, it is only this one that was slow.
            if self._heard_at < began and (now := time.monotonic()) >= self._paused_until:
                if self._paused_until <= self._heard_at:
                    log.warning("the cache is passed over until it answers: %s", error)
                self._paused_until = now + _PAUSE_SECONDS
            return None
        self._heard_at = time.monotonic()
        return result
