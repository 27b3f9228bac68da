"""Builds the stores that a config's `store` names: the ledger, the sessions and the cache.

They last as long as the process, since a change to `store` takes a restart. Building them opens nothing.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gateway.config import Loaded
from gateway.config.listings import all_listings
from middleware.clock import Clock
from middleware.store import EmbeddedStore, MemoryCache, RedisCache, RedisStore, StoreError
from middleware.store.base import Store
from middleware.store.oversight import OversightStore
from middleware.store.redis.oversight import RedisOversight
from middleware.store.redis.sessions import RedisSessions
from middleware.store.sessions import Sessions
from middleware.store.sqlite.database import Database
from middleware.store.sqlite.oversight import SqliteOversight
from middleware.store.sqlite.sessions import SqliteSessions


class CacheStores:
    """The stores of the `cache` layer. Redis is not contacted until some config lists that layer."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._memory = MemoryCache(size)
        self._redis: RedisCache | None = None
        self._unopened: RedisCache | None = None
        self._opened = AsyncExitStack()

    def for_config(self, loaded: Loaded) -> MemoryCache | RedisCache:
        """The store for this config's caches. Call `open` before the config serves."""
        config = loaded.config
        location = config.store.cache or config.store.ledger
        if isinstance(location, Path):
            return self._memory
        if not any(listing.name == "cache" for listing in all_listings(config)):
            return self._memory
        if self._redis is None:
            self._redis = RedisCache(location.relative_to(loaded.folder), self._size)
            self._unopened = self._redis
        return self._redis

    async def open(self) -> None:
        """Connects to Redis, the first time that it is needed."""
        cache = self._unopened
        if cache is not None:
            self._unopened = None
            await self._opened.enter_async_context(cache)

    async def close(self) -> None:
        await self._opened.aclose()


@dataclass(frozen=True, kw_only=True)
class Stores:
    """All the state that outlasts a call."""

    ledger: Store
    """Counters and spend."""
    sessions: Sessions
    oversight: OversightStore
    """Approvals, the audit log, issued keys and grants. They are kept with the sessions."""
    sessions_file: Database | None
    """The sessions' SQLite file, unless they are in Redis or in the ledger's own file."""
    caches: CacheStores

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as opened:
            await opened.enter_async_context(self.ledger)
            opened.push_async_callback(self.caches.close)
            if self.sessions_file is not None:
                opened.push_async_callback(self.sessions_file.close)
            await opened.enter_async_context(self.sessions)
            opened.push_async_callback(self.oversight.close)
            yield


def build_stores(loaded: Loaded, *, keep_spend: bool, clock: Clock) -> Stores:
    """Without `keep_spend`, the ledger is in memory, and so is whatever shares it. Raises `ConfigError`."""
    try:
        ledger = _build_ledger(loaded, clock) if keep_spend else EmbeddedStore(clock=clock)
        session_stores = _build_session_stores(loaded, ledger, clock)
    except StoreError as error:
        loaded.errors.add(("store",), str(error))
        loaded.errors.raise_any()
    return Stores(
        ledger=ledger,
        sessions=session_stores.sessions,
        oversight=session_stores.oversight,
        sessions_file=session_stores.own_file,
        caches=CacheStores(loaded.config.cache_size),
    )


def _build_ledger(loaded: Loaded, clock: Clock) -> Store:
    config = loaded.config
    location = config.store.ledger
    refuse_when_down = config.on_store_failure == "refuse"
    if isinstance(location, Path):
        return EmbeddedStore(loaded.folder / location, refuse_when_down=refuse_when_down, clock=clock)
    address = location.relative_to(loaded.folder)
    return RedisStore(address, lease=config.lease, refuse_when_down=refuse_when_down, clock=clock)


class _SessionStores(NamedTuple):
    sessions: Sessions
    oversight: OversightStore
    own_file: Database | None = None


def _build_session_stores(loaded: Loaded, ledger: Store, clock: Clock) -> _SessionStores:
    config = loaded.config
    location = config.store.sessions or config.store.ledger
    retention = config.session_retention
    if not isinstance(location, Path):
        address = location.relative_to(loaded.folder)
        return _SessionStores(RedisSessions(address, retention, config.lease, clock), RedisOversight(address))
    if isinstance(ledger, EmbeddedStore) and location == config.store.ledger:
        shared_file = ledger.database
        return _SessionStores(SqliteSessions(shared_file, retention, clock), SqliteOversight(shared_file))
    own_file = Database(loaded.folder / location)
    return _SessionStores(SqliteSessions(own_file, retention, clock), SqliteOversight(own_file), own_file)
