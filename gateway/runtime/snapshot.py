"""All that is made from one config, wired together. A reload makes another, and calls finish on their own."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.auth.issued_keys import IssuedKey
from gateway.auth.keyring import Keyring
from gateway.auth.keys import Caller
from gateway.config import Loaded
from gateway.config.checks import digest, digests
from gateway.config.oversight_checks import check_policy_arguments, guardrails_of
from gateway.http.client_sink import Limits
from gateway.http.listener import Handler
from gateway.providers.model_router import ModelRouter
from gateway.providers.provider import ProviderEntry
from gateway.proxy.agent_models import TeamModels
from gateway.proxy.terminal import ModelTerminal
from gateway.routes.admin.budgets import BudgetRoutes
from gateway.routes.admin.handler import Admin, AdminKey, Process
from gateway.routes.admin.keys import KeyRoutes
from gateway.routes.admin.oversight import OversightRoutes
from gateway.routes.agents import AgentRoutes
from gateway.routes.inference import InferenceRoutes
from gateway.routes.side_routes import SideRoutes
from gateway.runtime.build.agents import build_agents
from gateway.runtime.build.guardrails import GuardrailFactory
from gateway.runtime.build.mcp import mcp_endpoint
from gateway.runtime.build.stacks import Stacks
from gateway.runtime.limit_carryover import LimitCarryover
from gateway.runtime.services import Services
from gateway.tools.toolbox import Toolbox
from middleware.agents import Agent
from middleware.agents.runner import Runner
from middleware.clock import SECOND
from middleware.layers.admission import Claims
from middleware.limits.rules import USD, Limit, LimitIndex


class ConfigSnapshot:
    """Making one checks all that can be checked, and opens and changes nothing. It raises `ConfigError`."""

    def __init__(
        self, loaded: Loaded, services: Services, process: Process, before: "ConfigSnapshot | None"
    ) -> None:
        self.loaded, self._services = loaded, services
        config, clock, stores = loaded.config, services.clock, services.stores
        store = stores.ledger
        self.kept: LimitCarryover = LimitCarryover(before.kept if before else None)
        providers = _providers(loaded, services.secrets)
        for entry in providers.values():
            entry.quotas = self.kept.adopt(entry.quotas)
        self.router = router = ModelRouter(config, providers, clock)
        self.guardrail_factory = guardrail_factory = GuardrailFactory(
            loaded, stores.oversight, services.audit, clock
        )
        terminal = ModelTerminal(store, clock).call
        self.stacks = stacks = Stacks(
            loaded, services, self.kept, terminal, router.can_fail_over, guardrail_factory
        )
        self._keyring = keyring = Keyring(config, stacks.chains)
        self._issued: dict[str, IssuedKey] = {}
        self._require_prices(loaded, list(keyring.callers.values()))

        self.agents: dict[str, Agent] = {}
        self._toolbox: Toolbox = Toolbox(
            loaded, self.agents, services.scrub, before._toolbox if before else None
        )
        check_policy_arguments(config, self._toolbox.fixed, loaded.errors)
        models = TeamModels(router, stacks.chains, keyring)
        guardrail_factory.ask_judge = models.judge
        self.runner = Runner(
            models,
            stores.sessions,
            guardrail_factory.oversight(stacks.org_guardrails, stacks.team_guardrails),
            clock,
            scrub=services.scrub,
            metrics=services.agent_metrics if stacks.metrics else None,
            tracer=stacks.tracer,
            tool_layers=stacks.tool_layers,
        )
        build_agents(loaded, stacks, self._toolbox, self.runner, self.agents)
        self.mcp = mcp_endpoint(loaded, self._toolbox, self.runner)
        for key in services.register.keys.values():
            if clash := key.clash_with(config):
                loaded.errors.add(("teams", key.entry.team), f"the issued key `{key.entry.name}` {clash}")
        loaded.errors.raise_any()

        indexes = (stacks.rate_limit.limits, stacks.rate_limit.tool_limits, stacks.budget.limits)
        self.traffic = InferenceRoutes(
            keyring.callers,
            router,
            store.owners,
            Limits(store.ledger, Claims((stacks.rate_limit, stacks.budget)).on),
            SideRoutes(router, store, indexes, stacks.timeout, stacks.model_guardrails),
            AgentRoutes(self.agents, self.runner, config.max_body),
            self.mcp.handle if self.mcp else None,
            stacks.metrics,
            services.access_log,
            config.max_body,
            clock,
            lambda: services.register.is_known,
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
            OversightRoutes(guardrail_factory.approvals, guardrail_factory.audit, self._toolbox.find),
            KeyRoutes(config, services.register, clock),
            BudgetRoutes(stacks.budget.limits, config.teams, store, services.register),
            process,
        )

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as opened:
            await self._services.stores.open_cache()
            for provider in self.router.providers.values():
                opened.callback(provider.pool.close_idle, only_expired=False)
            for part in (self.stacks.tracer, self.guardrail_factory, self._toolbox, self.mcp):
                if part is not None:
                    await opened.enter_async_context(part)
            yield

    def take_over(self) -> None:
        self.kept.commit(self._services.stores.ledger.ledger)
        self._services.metrics.name_models(self.router.exact_names)
        self.follow_the_register()

    def follow_the_register(self) -> None:
        config, old = self.loaded.config, self._issued
        self._issued = new = {
            name: key
            for name, key in self._services.register.keys.items()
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
            if any(target.price("") for target in self.router.own_targets(name)):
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
                cause = f"`{loaded.errors.shown(name)}` has no known price, and {budget.label} must count it"
                loaded.errors.add(("models", entry), f"{cause}; add `price: {{input: ..., output: ...}}`")


def _providers(loaded: Loaded, secrets: list[str]) -> dict[str, ProviderEntry]:
    providers = {}
    for name, section in loaded.config.providers.items():
        try:
            providers[name] = ProviderEntry(name, section, loaded.folder, secrets)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            loaded.errors.add(("providers", name, "ca_file"), f"can't be used: {cause}")
    return providers
