"""A gateway: what lasts, the generation that serves, and those that still have calls to finish."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from socket import socket
from typing import Any, BinaryIO

from gateway.config import ConfigError, Loaded
from gateway.config.schema import Config
from gateway.http.connection import ListenerLimits
from gateway.http.listener import Listener
from gateway.http.sockets import Sockets, bound, url_of
from gateway.http.types import Handler
from gateway.runtime.monitor import Monitor
from gateway.runtime.services import Services
from gateway.runtime.snapshot import ConfigSnapshot
from gateway.telemetry.record import RecordReader
from middleware.clock import SECOND, SYSTEM_CLOCK, Clock
from middleware.limits.periods import date_of
from middleware.store import StoreError

_SYNC_SECONDS = 0.5
_POLL_SECONDS = 0.05

log = logging.getLogger("scallion")


class Gateway:
    """Making one checks all that can be checked, and opens nothing. It raises `ConfigError`."""

    url: str
    admin_url: str
    _config_error: str | None

    def __init__(
        self,
        loaded: Loaded,
        *,
        log_to: BinaryIO | None = None,
        keep_spend: bool = True,
        clock: Clock = SYSTEM_CLOCK,
        record_readers: Sequence[RecordReader] = (),
    ) -> None:
        self.services = services = Services(loaded, log_to, keep_spend, clock, record_readers)
        self.registry = services.registry
        self.draining = self._closing = False
        self.current = ConfigSnapshot(loaded, services, self, None)
        self._listeners: list[Listener] = []
        self._monitor = Monitor(services, lambda: self.current, self._listeners)
        self._open: dict[ConfigSnapshot, AsyncExitStack] = {}
        self._retiring: set[asyncio.Task[None]] = set()
        self._reloading = asyncio.Lock()
        self._take_over(self.current)
        services.issued_keys.subscribe(self._follow_the_register)

    @property
    def config(self) -> Config:
        return self.current.loaded.config

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """All but the listeners."""
        services = self.services
        async with AsyncExitStack() as opened:
            await services.stores.open(opened)
            opened.push_async_callback(services.audit.close)
            if services.access_log is not None:
                opened.enter_context(services.access_log)
            if services.stores.ledger.up:
                await self._sync()
            opened.push_async_callback(self._monitor.step_down)
            opened.push_async_callback(self._close_snapshots)
            await self._open_snapshot(self.current)
            for work in (self._keep_house(), self._keep_in_sync()):
                opened.push_async_callback(_stop, asyncio.create_task(work))
            yield

    @asynccontextmanager
    async def running(self, sockets: Sockets | None = None) -> AsyncIterator[None]:
        """A worker is given its sockets."""
        async with self.opened(), AsyncExitStack() as opened:
            traffic, admin = sockets or opened.enter_context(
                bound(self.config.listen, self.config.admin.listen)
            )
            self.url, self.admin_url = url_of(traffic[0]), url_of(admin[0])
            await self._listen(opened, lambda request: self.current.handle(request), traffic)
            await self._listen(opened, lambda request: self.current.admin.handle(request), admin)
            opened.push_async_callback(self.services.stores.sessions.interrupt)
            yield

    async def reload(self) -> bool:
        """Whether the file was taken. If not, the config before it goes on serving."""
        async with self._reloading:
            try:
                new = await asyncio.to_thread(self._next_snapshot)
                await self._open_snapshot(new)
            except Exception as error:
                self._config_error = (
                    str(error) if isinstance(error, ConfigError | StoreError) else "see the log"
                )
                self._monitor.note_reload(False)
                unforeseen = None if isinstance(error, ConfigError | StoreError) else error
                log.error(
                    "the config is refused, and the one before stays:\n%s",
                    self._config_error,
                    exc_info=unforeseen,
                )
                return False
            old, self.current = self.current, new
            self._take_over(new)
            self._monitor.note_reload(True)
            for warning in new.loaded.errors.warnings:
                log.warning("%s", warning)
            log.info("the config is reloaded")
            self._retiring.add(task := asyncio.create_task(self._retire(old)))
            task.add_done_callback(self._retiring.discard)
            return True

    async def drain(self, delay: float = 0) -> None:
        """Fails readiness, stops accepting after `delay`, and returns when the calls in flight have ended."""
        traffic = self._listeners[0]
        self.draining = True
        traffic.start_draining()
        if delay:
            self.services.clock.call_later(delay, (noticed := asyncio.Event()).set)
            await noticed.wait()
        await traffic.stop_accepting()
        await asyncio.sleep(_POLL_SECONDS)  # for the requests of the last connections to be read
        while traffic.busy():
            await asyncio.sleep(_POLL_SECONDS)

    async def before_scrape(self) -> None:
        await self._monitor.refresh()

    async def status(self) -> dict[str, Any]:
        ledger, guardrail_factory = self.services.stores.ledger, self.current.guardrail_factory
        if ledger.up:
            await guardrail_factory.refresh()
        return {
            "today": date_of(ledger.ledger.today()),
            "approvals_pending": sum(guardrail_factory.pending.values()),
            "version": version("scallion"),
            "config": {"loaded": self._loaded_at, "error": self._config_error},
            "store_up": ledger.up,
            "providers": self.current.router.health(),
        }

    def _next_snapshot(self) -> ConfigSnapshot:
        loaded, secrets = self.current.loaded.again(), self.services.secrets
        secrets += [each for each in loaded.secrets() if each not in secrets]
        return ConfigSnapshot(loaded, self.services, self, self.current)

    def _take_over(self, snapshot: ConfigSnapshot) -> None:
        snapshot.take_over()
        self._tune_listeners()
        self._loaded_at = datetime.fromtimestamp(self.services.clock.wall() // SECOND, UTC)
        self._config_error = None

    def _follow_the_register(self) -> None:
        for snapshot in {self.current, *self._open}:
            snapshot.follow_the_register()

    def _tune_listeners(self) -> None:
        for listener in self._listeners:
            listener.set_limits(self._listener_limits())

    def _listener_limits(self) -> ListenerLimits:
        config = self.config
        return ListenerLimits(
            read_timeout=config.read_timeout,
            write_timeout=config.write_timeout,
            max_calls=config.max_calls,
            max_buffered=config.max_buffered,
        )

    async def _open_snapshot(self, snapshot: ConfigSnapshot) -> None:
        await (opened := AsyncExitStack()).enter_async_context(snapshot.opened())
        self._open[snapshot] = opened

    async def _retire(self, old: ConfigSnapshot) -> None:
        while old.traffic.running and not self._closing:
            await asyncio.sleep(_POLL_SECONDS)
        await self._open.pop(old).aclose()
        in_use = {limit for each in self._open for limit in each.kept.limits.values()}
        ledger = self.services.stores.ledger.ledger
        ledger.retire(limit for limit in old.kept.limits.values() if limit not in in_use)

    async def _close_snapshots(self) -> None:
        self._closing = True
        await asyncio.gather(*self._retiring)
        while self._open:
            await self._open.popitem()[1].aclose()

    async def _listen(self, opened: AsyncExitStack, handler: Handler, sockets: Sequence[socket]) -> None:
        listener = Listener(handler, self.services.clock, self._listener_limits())
        await listener.listen(sockets)
        opened.push_async_callback(listener.close)
        self._listeners.append(listener)

    async def _keep_house(self) -> None:
        while True:
            await self._monitor.tick()
            for provider in self.current.router.providers.values():
                provider.pool.close_idle()

    async def _keep_in_sync(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await self._sync()

    async def _sync(self) -> None:
        with suppress(StoreError):
            await self.services.stores.oversight.check()
            await self.services.issued_keys.catch_up()
            await self._monitor.keep_the_lead()


async def _stop(task: asyncio.Task[None]) -> None:
    while task.cancel():  # a Redis client that is reconnecting may swallow it
        await asyncio.wait((task,), timeout=_POLL_SECONDS)
