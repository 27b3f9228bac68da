"""From a config's `store` to the ledger, the cache, and sessions with approvals and the audit log."""

from contextlib import AsyncExitStack
from pathlib import Path

from gateway.config import Loaded
from gateway.config.checks import has_layer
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


class Stores:
    _unopened: RedisCache | None = None

    def __init__(self, loaded: Loaded, keep: bool, clock: Clock) -> None:
        """Without `keep`, the default store is in memory alone."""
        try:
            self.ledger = _store(loaded, clock) if keep else EmbeddedStore(clock=clock)
            self._memory_cache = MemoryCache(loaded.config.cache_size)
            self._redis_cache: RedisCache | None = None
            self._sessions_file, self.sessions, self.oversight = _sessions(loaded, self.ledger, clock)
        except StoreError as error:
            loaded.errors.add(("store",), str(error))
            loaded.errors.raise_any()

    def cache_for(self, loaded: Loaded) -> MemoryCache | RedisCache:
        """Redis is asked only once a config has a cache."""
        config, where = loaded.config, loaded.config.store.cache or loaded.config.store.ledger
        stacks = [config.stack, config.tool_stack, *(team.stack for team in config.teams.values())]
        stacks += [
            stack for agent in config.agents.values() for stack in (agent.stack.model, agent.stack.tool)
        ]
        if isinstance(where, Path) or not any(has_layer(stack, "cache") for stack in stacks):
            return self._memory_cache
        if self._redis_cache is None:
            self._redis_cache = self._unopened = RedisCache(
                where.relative_to(loaded.folder), config.cache_size
            )
        return self._redis_cache

    async def open_cache(self) -> None:
        if (cache := self._unopened) is not None:
            self._unopened = None
            await self._late.enter_async_context(cache)

    async def open(self, opened: AsyncExitStack) -> None:
        await opened.enter_async_context(self.ledger)
        self._late = await opened.enter_async_context(AsyncExitStack())
        if self._sessions_file is not None:
            opened.push_async_callback(self._sessions_file.close)
        await opened.enter_async_context(self.sessions)
        opened.push_async_callback(self.oversight.close)


def _store(loaded: Loaded, clock: Clock) -> Store:
    config, where = loaded.config, loaded.config.store.ledger
    refuse = config.on_store_failure == "refuse"
    if isinstance(where, Path):
        return EmbeddedStore(loaded.folder / where, refuse_when_down=refuse, clock=clock)
    return RedisStore(
        where.relative_to(loaded.folder), lease=config.lease, refuse_when_down=refuse, clock=clock
    )


def _sessions(
    loaded: Loaded, ledger: Store, clock: Clock
) -> tuple[Database | None, Sessions, OversightStore]:
    """With their file, if it is not the ledger's."""
    config = loaded.config
    where, retention = config.store.sessions or config.store.ledger, config.session_retention
    if not isinstance(where, Path):
        address = where.relative_to(loaded.folder)
        return None, RedisSessions(address, retention, config.lease, clock), RedisOversight(address)
    if isinstance(ledger, EmbeddedStore) and where == config.store.ledger:
        return None, SqliteSessions(ledger.database, retention, clock), SqliteOversight(ledger.database)
    return (
        (file := Database(loaded.folder / where)),
        SqliteSessions(file, retention, clock),
        SqliteOversight(file),
    )
