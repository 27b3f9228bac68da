"""From a config's rules and `stack` entries to compiled chains."""

import inspect
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from gateway.config import Loaded, imports
from gateway.config.errors import ConfigPath
from gateway.config.layers import LayerEntry
from gateway.config.layers.guardrail import GuardrailOptions
from gateway.config.listings import has_layer
from gateway.config.rules import rule_owners, rules_in
from gateway.config.schema import given
from gateway.proxy.failover import Failover
from gateway.runtime.build.guardrails import GuardrailFactory
from gateway.runtime.limit_carryover import LimitCarryover
from gateway.runtime.services import Services
from middleware import Layer, Stack, StackError
from middleware.guardrails import Guardrail
from middleware.layer import Middleware, Next, name_of
from middleware.layers import Budget, Cache, RateLimit, Retry, Timeout, Tracing
from middleware.layers.admission import LimitLayer, admission
from middleware.layers.tool_limit import ToolLimit
from middleware.limits.rules import LimitIndex
from middleware.stack import stack_of
from middleware.testing import Lint

if TYPE_CHECKING:
    from gateway.telemetry.traces import Otel


class Stacks:
    """The org's layers are made once, and shared by every team's chain."""

    def __init__(
        self,
        loaded: Loaded,
        services: Services,
        kept: LimitCarryover,
        terminal: Next,
        can_fail_over: bool,
        guardrail_factory: GuardrailFactory,
    ) -> None:
        config, store = loaded.config, services.stores.ledger
        self._loaded = loaded
        self._clock = clock = services.clock
        self._terminal, self._can_fail_over = terminal, can_fail_over
        self._cache = services.stores.cache_for(loaded)
        self._guardrail_factory, self._scrub = guardrail_factory, services.scrub
        waiting = next((given(entry.options) for entry in config.stack if entry.name == "rate_limit"), {})
        shares = {name: min(max(team.share, 1e-6), 1e9) for name, team in config.teams.items()}
        owners = [(scope, team, key) for scope, _, team, key in rule_owners(config)]
        rates = (rule for scope, team, key in owners for rule in rules_in(scope.limits, team, key))
        self.rate_limit = RateLimit(store, rates, shares=shares, **waiting)
        self.budget = Budget(
            store, (rule for scope, team, key in owners for rule in rules_in(scope.budget, team, key))
        )
        kept.adopt_layer(self.rate_limit)
        self.budget.limits = LimitIndex(kept.adopt(self.budget.limits.all))
        self.metrics = services.metrics if has_layer(config.stack, "metrics") else None
        self.tracer: Otel | None = None

        self._outer: list[Middleware] = []
        self._inner: list[Middleware] = []
        if not has_layer(config.stack, "rate_limit") and not has_layer(config.stack, "budget"):
            self._outer.append(admission(store))  # usage is booked with or without limits
        side = self._outer
        for index, entry in enumerate(config.stack):
            if entry.name == "team":
                side = self._inner
            else:
                side += self._make(entry, ("stack", index))
        own = {name: self.layers(team.stack, ("teams", name, "stack")) for name, team in config.teams.items()}
        # A key that is issued later may have such a limit.
        self.tool_layers: list[Middleware] = (
            [ToolLimit(self.rate_limit)] if has_layer(config.stack, "rate_limit") else []
        )
        around_tools = self.layers(config.tool_stack, ("tool_stack",))
        self.tool_layers += [layer for layer in around_tools if not isinstance(layer, Guardrail)]
        self.org_guardrails = _guardrails([*self._outer, *self._inner, *around_tools])
        self.team_guardrails = {name: found for name, layers in own.items() if (found := _guardrails(layers))}
        self._own = own
        loaded.errors.raise_any()

        self.stacks: dict[str, tuple[list[str], Stack]] = {}
        """The layers' names and the stack: the org's under "", and that of each team that adds to it."""
        shared = self._compile("", [], ("stack",))
        loaded.errors.raise_any()
        self.chains = {
            name: self._compile(name, layers, ("teams", name, "stack")) if layers else shared
            for name, layers in own.items()
        }
        org_layers = self._outer + self._inner
        self.teams_that_keep_requests = {
            name
            for name, team in config.teams.items()
            if any(map(_may_read_late, (*config.stack, *team.stack)))
        }
        self.timeout = next((each for each in org_layers if isinstance(each, Timeout)), Timeout(clock=clock))

    def layers(self, entries: list[LayerEntry], place: ConfigPath) -> list[Middleware]:
        """Of any stack but the org's, which alone brings metrics and limits."""
        own = [
            (index, entry)
            for index, entry in enumerate(entries)
            if entry.name not in ("metrics", "rate_limit")
        ]
        return [layer for index, entry in own for layer in self._make(entry, (*place, index))]

    def guardrail(self, options: GuardrailOptions, place: ConfigPath) -> list[Guardrail]:
        return _guardrails(self._make(LayerEntry(name="guardrail", options=options), place))

    def model_guardrails(self, team: str) -> list[Guardrail]:
        return _guardrails([*self._outer, *self._own[team], *self._inner])

    def _compile(self, team: str, own: list[Middleware], place: ConfigPath) -> Next:
        layers = [*self._outer, *own, *self._inner]
        if self._can_fail_over:
            layers.insert(_place_for_failover(layers), Failover())
        stack = stack_of(layers)
        self.stacks[team] = ([name_of(layer) for layer in layers], stack)
        try:
            return stack.run(self._terminal)
        except (StackError, TypeError) as error:  # the latter for a `requires` that is not a list
            self._loaded.errors.add(place, str(error))
            return self._terminal

    def _make(self, entry: LayerEntry, place: ConfigPath) -> list[Middleware]:
        """The layer, or none after a fault."""
        try:
            layer = self._users_layer(entry) if ":" in entry.name else self._built_in(entry, place)
            if isinstance(layer, Guardrail):
                layer.reviewer.audit = self._guardrail_factory.audit
            return [layer]
        except (Exception, SystemExit) as error:  # a user's module can raise anything
            ours = entry.name in ("guardrail", "otel") and type(error) is ValueError
            cause = self._loaded.errors.without_values(
                str(error) if ours else f"{type(error).__name__}: {error}"
            )
            self._loaded.errors.add(
                place, f"`{self._loaded.errors.shown(entry.name)}` can't be made: {cause}"
            )
            return []

    def _built_in(self, entry: LayerEntry, place: ConfigPath) -> Middleware:
        options = given(entry.options)
        if entry.name == "guardrail":
            return self._guardrail_factory.guardrail(entry.options, place)
        if entry.name == "cache":
            return Cache(self._cache, **options, clock=self._clock)
        if entry.name == "otel":
            try:
                from gateway.telemetry.traces import Otel
            except ImportError:
                raise ValueError(
                    "it needs an extra: in a clone of Scallion, `pip install '.[otel]'`"
                ) from None
            self.tracer = Otel(entry.options, self._scrub)
            return self.tracer
        if entry.name == "tracing":
            return Tracing(clock=self._clock)
        if entry.name == "retry":
            return Retry(**options, clock=self._clock)
        if entry.name == "timeout":
            return Timeout(**options, clock=self._clock)
        made: dict[str, Any] = {"metrics": self.metrics, "rate_limit": self.rate_limit, "budget": self.budget}
        layer: Middleware = made.get(entry.name) or Lint()
        return layer

    def _users_layer(self, entry: LayerEntry) -> Middleware:
        found = imports.resolve(entry.name, self._loaded.folder)
        layer: Middleware
        if inspect.iscoroutinefunction(found):
            layer = update_wrapper(partial(found, **entry.options), found) if entry.options else found
        elif inspect.isclass(found) or inspect.isfunction(found) or entry.options:
            layer = found(**entry.options)
        else:
            layer = found
        if not isinstance(layer, Layer):
            inspect.signature(layer, follow_wrapped=False).bind("ctx", "next")
        return layer


def _may_read_late(entry: LayerEntry) -> bool:
    """Whether a layer might look at a request after its reply has begun."""
    if entry.name == "guardrail":
        return ":" in entry.options.check
    return ":" in entry.name or entry.name == "lint" or (entry.name == "otel" and entry.options.content)


def _place_for_failover(layers: list[Middleware]) -> int:
    """Inside admission and `retry`, which are for all the routes, and outside of each one's deadline."""
    outer = max((at for at, layer in enumerate(layers) if isinstance(layer, LimitLayer | Retry)), default=0)
    deadlines = (at for at, layer in enumerate(layers) if at >= outer and isinstance(layer, Timeout))
    return next(deadlines, len(layers))


def _guardrails(layers: list[Middleware]) -> list[Guardrail]:
    return [layer for layer in layers if isinstance(layer, Guardrail)]
