"""All that is made from one config, wired together. A reload makes another, and calls finish on their own."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.auth.admitted_keys import AdmittedKeys
from gateway.auth.keyring import Keyring
from gateway.auth.permissions import Access, Permissions
from gateway.config import Loaded
from gateway.config.oversight_checks import check_policy_arguments, guardrails_of
from gateway.http.types import Handler
from gateway.providers.model_router import ModelRouter
from gateway.providers.provider import ProviderEntry
from gateway.proxy.agent_models import TeamModels
from gateway.proxy.terminal import ModelTerminal
from gateway.routes.admin.incoming import AdminServices, Process
from gateway.runtime.build.agents import build_agents
from gateway.runtime.build.guardrails import GuardrailFactory
from gateway.runtime.build.mcp import mcp_endpoint
from gateway.runtime.build.routes import build_admin_routes, build_inference_routes
from gateway.runtime.build.stacks import Stacks
from gateway.runtime.limit_carryover import LimitCarryover
from gateway.runtime.services import Services
from gateway.telemetry.recorder import Recorder
from gateway.tools.toolbox import Toolbox
from middleware.agents import Agent
from middleware.agents.runner import Runner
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
        keyring = Keyring(config.teams)
        permissions = Permissions(config, keyring)
        self._admitted_keys = AdmittedKeys(
            config=config, issued=services.issued_keys, keyring=keyring, index_of=self._index_of
        )
        self._require_prices(loaded, [permissions.access_of(identity) for identity in keyring.identities()])
        recorders = [Recorder(services.record_readers, clock)] if services.record_readers else []

        self.agents: dict[str, Agent] = {}
        self._toolbox: Toolbox = Toolbox(
            loaded, self.agents, services.scrub, before._toolbox if before else None
        )
        check_policy_arguments(config, self._toolbox.fixed, loaded.errors)
        models = TeamModels(router, stacks.chains, permissions.model_filter, recorders)
        guardrail_factory.ask_judge = models.judge
        self.runner = Runner(
            models,
            stores.sessions,
            guardrail_factory.oversight(stacks.org_guardrails, stacks.team_guardrails),
            clock,
            scrub=services.scrub,
            metrics=services.agent_metrics if stacks.metrics else None,
            tracer=stacks.tracer,
            tool_observers=recorders,
            tool_layers=stacks.tool_layers,
        )
        build_agents(loaded, stacks, self._toolbox, self.runner, self.agents)
        self.mcp = mcp_endpoint(loaded, self._toolbox, self.runner)
        for key in services.issued_keys.keys.values():
            if clash := key.clash_with(config):
                loaded.errors.add(("teams", key.entry.team), f"the issued key `{key.entry.name}` {clash}")
        loaded.errors.raise_any()

        self.traffic = build_inference_routes(
            config=config,
            services=services,
            keyring=keyring,
            permissions=permissions,
            router=router,
            stacks=stacks,
            agents=self.agents,
            runner=self.runner,
            mcp=self.mcp,
        )
        self.handle: Handler = (
            stacks.tracer.around(self.traffic.handle) if stacks.tracer else self.traffic.handle
        )
        self.admin = build_admin_routes(
            AdminServices(
                config=config,
                store=store,
                issued_keys=services.issued_keys,
                budgets=stacks.budget.limits,
                approvals=guardrail_factory.approvals,
                audit=services.audit,
                find_tool=self._toolbox.find,
                process=process,
                clock=clock,
            )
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
        self._admitted_keys.sync()

    def _index_of(self, limit: Limit) -> LimitIndex:
        rates = self.stacks.rate_limit
        if limit.kind == "budget":
            return self.stacks.budget.limits
        return rates.tool_limits if limit.unit == "tool_calls" else rates.limits

    def _require_prices(self, loaded: Loaded, callers: list[Access]) -> None:
        """Every model that the config names must have a price if a budget in dollars covers it."""
        spelled = {name for caller in callers for name in caller.models_spelled_out()}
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
                for limit in self.stacks.budget.limits.on_key(caller.identity.team, caller.identity.key)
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
