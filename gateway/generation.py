"""All that is made from one config, wired together. A reload makes another, and calls finish on their own."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.admin.budget_routes import BudgetRoutes
from gateway.admin.handler import Admin, AdminKey, Process
from gateway.admin.key_routes import KeyRoutes
from gateway.admin.oversight_routes import OversightRoutes
from gateway.admin.register import IssuedKey
from gateway.agents.build import build_agents
from gateway.agents.models import TeamModels
from gateway.config import Loaded
from gateway.config.checks import digest, digests
from gateway.config.oversight_checks import check_policy_arguments, guardrails_of
from gateway.http.agent_routes import AgentRoutes
from gateway.http.auth import Caller
from gateway.http.client_sink import Limits
from gateway.http.keyring import Keyring
from gateway.http.listener import Handler
from gateway.http.side_routes import SideRoutes
from gateway.http.traffic import Traffic
from gateway.kept_limits import KeptLimits
from gateway.lasting import Lasting
from gateway.oversight.overseer import Overseer
from gateway.stacks import Stacks
from gateway.tools.endpoint import mcp_endpoint
from gateway.tools.toolbox import Toolbox
from gateway.upstream.provider import ProviderEntry
from gateway.upstream.router import Router
from gateway.upstream.terminal import ModelTerminal
from middleware.agents import Agent
from middleware.agents.runner import Runner
from middleware.clock import SECOND
from middleware.layers.admission import Claims
from middleware.rules import USD, Limit, LimitIndex


class Generation:
    """Making one checks all that can be checked, and opens and changes nothing. It raises `ConfigError`."""

    def __init__(
        self, loaded: Loaded, lasting: Lasting, process: Process, before: "Generation | None"
    ) -> None:
        self.loaded, self._lasting = loaded, lasting
        config, clock, stores = loaded.config, lasting.clock, lasting.stores
        store = stores.ledger
        self.kept: KeptLimits = KeptLimits(before.kept if before else None)
        providers = _providers(loaded, lasting.secrets)
        for entry in providers.values():
            entry.quotas = self.kept.adopt(entry.quotas)
        self.router = router = Router(config, providers, clock)
        self.overseer = overseer = Overseer(loaded, stores.oversight, lasting.audit, clock)
        terminal = ModelTerminal(store, clock).call
        self.stacks = stacks = Stacks(loaded, lasting, self.kept, terminal, router.can_fail_over, overseer)
        self._keyring = keyring = Keyring(config, stacks.chains)
        self._issued: dict[str, IssuedKey] = {}
        self._require_prices(loaded, list(keyring.callers.values()))

        self.agents: dict[str, Agent] = {}
        self._toolbox: Toolbox = Toolbox(
            loaded, self.agents, lasting.scrub, before._toolbox if before else None
        )
        check_policy_arguments(config, self._toolbox.fixed, loaded.faults)
        models = TeamModels(router, stacks.chains, keyring)
        overseer.ask_judge = models.judge
        self.runner = Runner(
            models,
            stores.sessions,
            overseer.oversight(stacks.org_guardrails, stacks.team_guardrails),
            clock,
            scrub=lasting.scrub,
            metrics=lasting.agent_metrics if stacks.metrics else None,
            tracer=stacks.tracer,
            tool_layers=stacks.tool_layers,
        )
        build_agents(loaded, stacks, self._toolbox, self.runner, self.agents)
        self.mcp = mcp_endpoint(loaded, self._toolbox, self.runner)
        for key in lasting.register.keys.values():
            if clash := key.clash_with(config):
                loaded.faults.add(("teams", key.entry.team), f"the issued key `{key.entry.name}` {clash}")
        loaded.faults.raise_any()

        indexes = (stacks.rate_limit.limits, stacks.rate_limit.tool_limits, stacks.budget.limits)
        self.traffic = Traffic(
            keyring.callers,
            router,
            store.owners,
            Limits(store.ledger, Claims((stacks.rate_limit, stacks.budget)).on),
            SideRoutes(router, store, indexes, stacks.timeout, stacks.model_guardrails),
            AgentRoutes(self.agents, self.runner, config.max_body),
            self.mcp.handle if self.mcp else None,
            stacks.metrics,
            lasting.access_log,
            config.max_body,
            clock,
            lambda: lasting.register.is_known,
            stacks.teams_that_keep_requests,
        )
        self.handle: Handler = (
            stacks.tracer.around(self.traffic.handle) if stacks.tracer else self.traffic.handle
        )
        keys = {
            each: AdminKey(name, key.role) for name, key in config.admin.keys.items() for each in digests(key)
        }
        if config.admin.key:
            keys[digest(config.admin.key)] = AdminKey("admin.key", "admin")
        self.admin = Admin(
            keys,
            config.teams,
            store,
            OversightRoutes(overseer.approvals, overseer.audit, self._toolbox.find),
            KeyRoutes(config, lasting.register, clock),
            BudgetRoutes(stacks.budget.limits, config.teams, store, lasting.register),
            process,
        )

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as opened:
            await self._lasting.stores.open_cache()
            for provider in self.router.providers.values():
                opened.callback(provider.pool.close_idle, only_expired=False)
            for part in (self.stacks.tracer, self.overseer, self._toolbox, self.mcp):
                if part is not None:
                    await opened.enter_async_context(part)
            yield

    def take_over(self) -> None:
        self.kept.commit(self._lasting.stores.ledger.ledger)
        self._lasting.metrics.name_models(self.router.exact_names)
        self.follow_the_register()

    def follow_the_register(self) -> None:
        config, old = self.loaded.config, self._issued
        self._issued = new = {
            name: key
            for name, key in self._lasting.register.keys.items()
            if key.entry.team in config.teams and not key.clash_with(config)
        }
        for key in (key for name, key in old.items() if new.get(name) != key):
            self._keyring.remove(bytes.fromhex(key.entry.sha256), revoked=key.entry.id not in new)
            for limit in key.limits:
                self._index_of(limit).change(removed=[limit])
        for entry, models, limits in (key for name, key in new.items() if old.get(name) != key):
            expires = round(entry.expires.timestamp() * SECOND) if entry.expires else 0
            self._keyring.add(entry.team, entry.name, [bytes.fromhex(entry.sha256)], models, expires)
            for limit in limits:
                self._index_of(limit).change(added=[limit])

    def _index_of(self, limit: Limit) -> LimitIndex:
        rates = self.stacks.rate_limit
        if limit.kind == "budget":
            return self.stacks.budget.limits
        return rates.tool_limits if limit.unit == "tool_calls" else rates.limits

    def _require_prices(self, loaded: Loaded, callers: list[Caller]) -> None:
        """Every model that the config names must have a price if a budget in dollars covers it."""
        spelled = {
            name for caller in callers for names in caller.allowed for name in names if "*" not in name
        }
        agents = loaded.config.agents
        judges = {each.model for _, each in guardrails_of(loaded.config) if each.model}
        fallbacks = (name for model in loaded.config.models.values() for name in model.fallbacks)
        for name in spelled.union(
            self.router.exact_names, judges, fallbacks, (agent.model for agent in agents.values())
        ):
            if any(route.price("") for route in self.router.own_routes(name)):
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
            if (budget := next(budgets, None)) and (entry := self.router.entry_for(name)):
                cause = f"`{loaded.faults.shown(name)}` has no known price, and {budget.label} must count it"
                loaded.faults.add(("models", entry), f"{cause}; add `price: {{input: ..., output: ...}}`")


def _providers(loaded: Loaded, secrets: list[str]) -> dict[str, ProviderEntry]:
    providers = {}
    for name, section in loaded.config.providers.items():
        try:
            providers[name] = ProviderEntry(name, section, loaded.folder, secrets)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            loaded.faults.add(("providers", name, "ca_file"), f"can't be used: {cause}")
    return providers
