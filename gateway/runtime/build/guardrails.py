"""Makes a config's guardrails, and keeps its approvals and its audit log going."""

import asyncio
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from gateway.config import Loaded, imports
from gateway.config.errors import ConfigPath
from gateway.config.layers.guardrail import GuardrailOptions
from gateway.config.schema import given
from gateway.runtime.webhooks import Announcer, Poster, WebhookCheck
from middleware.clock import Clock
from middleware.governance.approvals import Approvals
from middleware.governance.audit import Audit
from middleware.governance.oversight import Oversight
from middleware.governance.policy import Policy
from middleware.guardrails import Guardrail, Patterns, PersonalData, Secrets
from middleware.guardrails.judge import Ask, Judge
from middleware.guardrails.verdict import POINTS
from middleware.store.base import StoreError
from middleware.store.oversight import OversightStore

_SWEEP_SECONDS = 10
_COMMON = ("action", "stream", "window", "roles", "timeout", "on_failure", "name")


class GuardrailFactory:
    ask_judge: Ask
    """Set once the stacks are compiled, since a judge's call goes through them."""

    def __init__(self, loaded: Loaded, store: OversightStore, audit: Audit, clock: Clock) -> None:
        self._loaded, self._clock = loaded, clock
        config, self._poster, self._announcer = loaded.config, Poster(), None
        if (webhook := config.approvals.webhook) is not None:
            self._announcer = Announcer(self._poster, webhook.url.geturl(), webhook.headers, clock)
        self.audit = audit
        self.approvals = Approvals(
            store,
            self.audit,
            clock,
            expires=config.approvals.expires,
            retention=config.session_retention,
            announce=self._announcer.announce if self._announcer else lambda approval: None,
        )
        self._askers = [name for name, team in config.teams.items() if team.agents or team.tools]
        self.pending: dict[str, int] = {}

    async def __aenter__(self) -> Self:
        self._keeper = asyncio.create_task(self._keep_up())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keeper.cancel()
        await asyncio.wait((self._keeper,))
        await self.approvals.close()
        if self._announcer is not None:
            await self._announcer.close()
        await self._poster.close()

    def guardrail(self, options: GuardrailOptions, place: ConfigPath) -> Guardrail:
        around_tools = place[0] == "tool_stack" or (place[0] == "agents" and place[2:4] == ("stack", "tool"))
        points = ("tool_call", "tool_result") if around_tools else POINTS
        return Guardrail(
            self._check(options), at=options.at or points, **given(options, _COMMON), clock=self._clock
        )

    def oversight(self, org: Sequence[Guardrail], teams: Mapping[str, Sequence[Guardrail]]) -> Oversight:
        config = self._loaded.config
        return Oversight(
            self.audit, self.approvals, Policy(map(given, config.policy)), org, teams, config.approvals.wait
        )

    async def refresh(self) -> None:
        """Before a scrape. While the store is down, the counts show as they last stood."""
        with suppress(StoreError):
            self.pending = await self.approvals.count_pending() if self._askers else {}

    def collect(self) -> Iterator[Metric]:
        pending = GaugeMetricFamily(
            "gateway_approvals_pending", "Requests that wait for a person.", labels=("team",)
        )
        for team in self._askers:
            pending.add_metric((team,), self.pending.get(team, 0))
        yield pending

    def _check(self, options: GuardrailOptions) -> Any:
        match options.check:
            case "secrets" | "pii":
                return (Secrets if options.check == "secrets" else PersonalData)(
                    **given(options, ("kinds", "replacement"))
                )
            case "patterns":
                return Patterns(**given(options, ("patterns", "replacement")))
            case "webhook":
                assert options.url is not None
                return WebhookCheck(self._poster, options.url.geturl(), options.headers or {})
            case "judge":
                return Judge(
                    lambda *asked: self.ask_judge(*asked), options.model or "", options.instructions or ""
                )
        found = imports.resolve(options.check, self._loaded.folder)
        if isinstance(found, type):
            return found(**options.options or {})
        if not options.options:
            return found
        try:
            inspect.signature(found).bind("ctx", "subject", **options.options)
        except TypeError as error:
            raise ValueError(f"its `options` don't fit the function: {error}") from None
        return partial(found, **options.options)

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(StoreError):
                while await self.approvals.sweep():
                    pass
