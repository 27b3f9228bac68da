"""The one place where things are wired together."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import BinaryIO

from prometheus_client import CollectorRegistry, ProcessCollector

from gateway.config import Loaded
from gateway.config.checks import digest, digests
from gateway.config.values import Address
from gateway.http.access_log import AccessLog
from gateway.http.admin import Admin
from gateway.http.auth import Caller
from gateway.http.listener import Handler, Listener
from gateway.http.side_routes import SideRoutes
from gateway.http.traffic import Traffic
from gateway.monitor import Monitor
from gateway.stacks import Stacks
from gateway.upstream.provider import Provider
from gateway.upstream.router import Router
from gateway.upstream.terminal import ModelTerminal
from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.rules import USD
from middleware.store import EmbeddedStore


class ListenError(Exception):
    pass


class Gateway:
    """Making one checks all that can be checked, and opens nothing. It raises `ConfigError`."""

    url: str
    admin_url: str

    def __init__(
        self,
        loaded: Loaded,
        *,
        log_to: BinaryIO | None = None,
        keep_spend: bool = True,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.config = config = loaded.config
        self._clock = clock
        self.store = store = EmbeddedStore(
            loaded.folder / config.store if keep_spend else None,
            refuse_when_down=config.on_store_failure == "refuse",
            clock=clock,
        )
        registry = CollectorRegistry()
        providers = _providers(loaded)
        self.stacks = stacks = Stacks(loaded, store, registry, ModelTerminal(store.owners, clock).call, clock)
        self._router = router = Router(config.models, providers, clock)
        callers: dict[bytes, Caller] = {}
        for team_name, team in config.teams.items():
            for key_name, key in team.keys.items():
                allowed = [patterns for patterns in (team.models, key.models) if patterns is not None]
                callers |= dict.fromkeys(
                    digests(key), Caller(team_name, key_name, allowed, stacks.chains[team_name])
                )
        self._require_prices(loaded, list(callers.values()))
        loaded.faults.raise_any()

        self._access_log = AccessLog(log_to) if log_to and config.access_log else None
        self._monitor = Monitor(store, stacks.budget.limits.all, self._access_log)
        registry.register(self._monitor)
        ProcessCollector(registry=registry)
        side = SideRoutes(router, store, (stacks.rate_limit.limits, stacks.budget.limits), stacks.timeout)
        self._traffic = Traffic(
            callers, router, store, side, stacks.metrics, self._access_log, config.max_body, clock
        )
        admin_keys = {each for key in config.admin.keys.values() for each in digests(key)}
        if config.admin.key:
            admin_keys.add(digest(config.admin.key))
        self._admin = Admin(admin_keys, config.teams, store, registry)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as opened:
            await opened.enter_async_context(self.store)
            if self._access_log is not None:
                opened.enter_context(self._access_log)
            for provider in self._router.providers.values():
                opened.callback(provider.pool.close_idle, only_expired=False)
            opened.callback(asyncio.create_task(self._keep_house()).cancel)
            self._listener, self.url = await self._listen(opened, self._traffic.handle, self.config.listen)
            _, self.admin_url = await self._listen(opened, self._admin.handle, self.config.admin.listen)
            yield

    async def drain(self) -> None:
        """Fails readiness, takes no new connection, and returns when the calls in flight have ended."""
        self._admin.draining = True
        self._listener.stop_accepting()
        while self._listener.busy():
            await asyncio.sleep(0.05)

    async def _listen(
        self, opened: AsyncExitStack, handler: Handler, address: Address
    ) -> tuple[Listener, str]:
        listener = Listener(handler, self._clock, self.config.read_timeout, self.config.write_timeout)
        try:
            url = await listener.listen(address)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise ListenError(f"can't listen on {address.host}:{address.port}: {cause}") from None
        opened.push_async_callback(listener.close)
        return listener, url

    async def _keep_house(self) -> None:
        while True:
            await self._monitor.tick()
            for provider in self._router.providers.values():
                provider.pool.close_idle()

    def _require_prices(self, loaded: Loaded, callers: list[Caller]) -> None:
        """Every model that the config names must have a price if a budget in dollars covers it."""
        spelled = {
            name for caller in callers for names in caller.allowed for name in names if "*" not in name
        }
        for name in spelled.union(self._router.exact_names):
            if any(route.price("") for _, route in self._router.routes(name)):
                continue
            budgets = (
                limit
                for caller in callers
                if caller.may_use(name)
                for limit in self.stacks.budget.limits.on_key(caller.team, caller.key)
                if limit.measure == USD and not limit.rule.shadow and limit.covers(name)
            )
            if (budget := next(budgets, None)) and (entry := self._router.entry_for(name)):
                cause = f"`{loaded.faults.shown(name)}` has no known price, and {budget.label} must count it"
                loaded.faults.add(("models", entry), f"{cause}; add `price: {{input: ..., output: ...}}`")


def _providers(loaded: Loaded) -> dict[str, Provider]:
    providers, secrets = {}, loaded.secrets()
    for name, section in loaded.config.providers.items():
        try:
            providers[name] = Provider(name, section, loaded.folder, secrets)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            loaded.faults.add(("providers", name, "ca_file"), f"can't be used: {cause}")
    return providers
