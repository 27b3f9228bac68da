"""The one place where things are wired together."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from socket import socket
from typing import BinaryIO

from prometheus_client import CollectorRegistry, ProcessCollector

from gateway.agents.build import build_agents
from gateway.agents.models import TeamModels
from gateway.config import Loaded
from gateway.config.checks import digest, digests
from gateway.config.load import scrub
from gateway.config.oversight_checks import check_policy_arguments, guardrails_of
from gateway.http.access_log import AccessLog
from gateway.http.admin import Admin, AdminKey
from gateway.http.agent_routes import AgentRoutes
from gateway.http.auth import Caller
from gateway.http.client_sink import Limits
from gateway.http.listener import Handler, Listener
from gateway.http.oversight_routes import OversightRoutes
from gateway.http.side_routes import SideRoutes
from gateway.http.sockets import Sockets, bound, url_of
from gateway.http.traffic import Traffic
from gateway.monitor import Monitor
from gateway.oversight.overseer import Overseer
from gateway.stacks import Stacks
from gateway.stores import Stores
from gateway.tools.endpoint import mcp_endpoint
from gateway.tools.toolbox import Toolbox
from gateway.upstream.provider import ProviderEntry
from gateway.upstream.router import Router
from gateway.upstream.terminal import ModelTerminal
from middleware.agents import Agent
from middleware.agents.runner import Runner
from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.layers.admission import Claims
from middleware.patterns import matches_any
from middleware.rules import USD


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
        self._stores = stores = Stores(loaded, keep_spend, clock)
        store = stores.ledger
        registry = CollectorRegistry()
        self._router = router = Router(config, _providers(loaded), clock)
        terminal = ModelTerminal(store, clock).call
        without_secrets = partial(scrub, loaded.secrets())
        self._overseer = overseer = Overseer(loaded, stores.oversight, without_secrets, clock)
        self.stacks = stacks = Stacks(
            loaded, store, stores.cache, registry, terminal, router.can_fail_over, overseer, clock
        )
        callers: dict[bytes, Caller] = {}
        for team_name, team in config.teams.items():
            agents = [name for name in config.agents if matches_any(team.agents, name)]
            for key_name, key in team.keys.items():
                allowed = [patterns for patterns in (team.models, key.models) if patterns is not None]
                caller = Caller(team_name, key_name, allowed, stacks.chains[team_name], agents)
                callers |= dict.fromkeys(digests(key), caller)
        self._require_prices(loaded, list(callers.values()))

        self.agents: dict[str, Agent] = {}
        self._toolbox = Toolbox(loaded, self.agents, without_secrets)
        check_policy_arguments(config, self._toolbox.fixed, loaded.faults)
        models = TeamModels(router, stacks.chains, callers.values())
        overseer.ask_judge = models.judge
        self.runner = Runner(
            models,
            stores.sessions,
            overseer.oversight(stacks.org_guardrails, stacks.team_guardrails),
            clock,
            scrub=without_secrets,
            registry=registry if stacks.metrics else None,
            tool_layers=stacks.tool_layers,
        )
        build_agents(loaded, stacks, self._toolbox, self.runner, self.agents)
        self.mcp = mcp_endpoint(loaded, self._toolbox, self.runner)
        loaded.faults.raise_any()

        self._access_log = AccessLog(log_to, config.workers > 1) if log_to and config.access_log else None
        self._monitor = Monitor(store, router, stacks.rate_limit, stacks.budget.limits.all, self._access_log)
        for collector in (self._monitor, overseer, overseer.audit):
            registry.register(collector)
        ProcessCollector(registry=registry)
        indexes = (stacks.rate_limit.limits, stacks.rate_limit.tool_limits, stacks.budget.limits)
        side = SideRoutes(router, store, indexes, stacks.timeout, stacks.model_guardrails)
        limits = Limits(store.ledger, Claims((stacks.rate_limit, stacks.budget)).on)
        self._traffic = Traffic(
            callers,
            router,
            store.owners,
            limits,
            side,
            AgentRoutes(self.agents, self.runner, config.max_body),
            self.mcp.handle if self.mcp else None,
            stacks.metrics,
            self._access_log,
            config.max_body,
            clock,
        )
        keys = {
            each: AdminKey(name, key.role) for name, key in config.admin.keys.items() for each in digests(key)
        }
        if config.admin.key:
            keys[digest(config.admin.key)] = AdminKey("admin.key", "admin")
        routes = OversightRoutes(overseer.approvals, overseer.audit, self._toolbox.find)
        self._admin = Admin(keys, config.teams, store, routes, registry, self._before_scrape)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """All but the listeners."""
        async with AsyncExitStack() as opened:
            await self._stores.open(opened)
            if self._access_log is not None:
                opened.enter_context(self._access_log)
            for provider in self._router.providers.values():
                opened.callback(provider.pool.close_idle, only_expired=False)
            opened.callback(asyncio.create_task(self._keep_house()).cancel)
            await opened.enter_async_context(self._overseer)
            await opened.enter_async_context(self._toolbox)
            yield

    @asynccontextmanager
    async def running(self, sockets: Sockets | None = None) -> AsyncIterator[None]:
        """A worker is given its sockets."""
        async with self.opened(), AsyncExitStack() as opened:
            traffic, admin = sockets or opened.enter_context(
                bound(self.config.listen, self.config.admin.listen)
            )
            self.url, self.admin_url = url_of(traffic[0]), url_of(admin[0])
            if self.mcp is not None:
                await opened.enter_async_context(self.mcp)
            self._listener = await self._listen(opened, self._traffic.handle, traffic)
            await self._listen(opened, self._admin.handle, admin)
            opened.push_async_callback(self.runner.sessions.interrupt)
            yield

    async def drain(self) -> None:
        """Fails readiness, takes no new connection, and returns when the calls in flight have ended."""
        self._admin.draining = True
        self._listener.stop_accepting()
        while self._listener.busy():
            await asyncio.sleep(0.05)

    async def _listen(self, opened: AsyncExitStack, handler: Handler, sockets: Sequence[socket]) -> Listener:
        listener = Listener(handler, self._clock, self.config.read_timeout, self.config.write_timeout)
        await listener.listen(sockets)
        opened.push_async_callback(listener.close)
        return listener

    async def _before_scrape(self) -> None:
        await asyncio.gather(self._monitor.refresh(), self._overseer.refresh())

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
        agents = loaded.config.agents
        judges = {each.model for _, each in guardrails_of(loaded.config) if each.model}
        fallbacks = (name for model in loaded.config.models.values() for name in model.fallbacks)
        for name in spelled.union(
            self._router.exact_names, judges, fallbacks, (agent.model for agent in agents.values())
        ):
            if any(route.price("") for route in self._router.own_routes(name)):
                continue
            budgets = (
                limit
                for caller in callers
                if name in judges
                or caller.may_use(name)
                or any(agents[each].model == name for each in caller.agents)
                for limit in self.stacks.budget.limits.on_key(caller.team, caller.key)
                if limit.measure == USD and not limit.rule.shadow and limit.covers(name)
            )
            if (budget := next(budgets, None)) and (entry := self._router.entry_for(name)):
                cause = f"`{loaded.faults.shown(name)}` has no known price, and {budget.label} must count it"
                loaded.faults.add(("models", entry), f"{cause}; add `price: {{input: ..., output: ...}}`")


def _providers(loaded: Loaded) -> dict[str, ProviderEntry]:
    providers, secrets = {}, loaded.secrets()
    for name, section in loaded.config.providers.items():
        try:
            providers[name] = ProviderEntry(name, section, loaded.folder, secrets)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            loaded.faults.add(("providers", name, "ca_file"), f"can't be used: {cause}")
    return providers
