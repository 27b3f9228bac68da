"""Builds the layers that a config lists: the built-in ones by the registry, and the user's own by import."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial, update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.config import Loaded, imports
from gateway.config.errors import ConfigErrors
from gateway.config.fields import given_values
from gateway.config.layers.spec import BuildContext, LayerScope
from gateway.config.listings import Listing, org_stack
from gateway.config.rules import budget_rules, rate_limit_rules
from gateway.config.schema import Config
from gateway.runtime.limit_carryover import LimitCarryover
from gateway.runtime.services import Services
from gateway.runtime.webhooks import WebhookCheck, WebhookClient
from middleware import Layer
from middleware.guardrails import Guardrail
from middleware.guardrails.judge import Ask
from middleware.layer import Middleware
from middleware.layers import Budget, RateLimit
from middleware.store.base import Store

if TYPE_CHECKING:
    from gateway.telemetry.traces import Otel

_MIN_SHARE = 1e-6
_MAX_SHARE = 1e9


@dataclass(frozen=True, kw_only=True)
class LayerFactory:
    """Builds the layers of any stack of one config."""

    context: BuildContext
    """For the org's stack. That for any other differs only in its scope."""
    errors: ConfigErrors
    with_audit: Callable[[Guardrail], Guardrail]
    """Gives the copy of a guardrail that records to the gateway's audit log."""

    def build(self, listings: Iterable[Listing]) -> list[Middleware]:
        """The layers, in order. One that can't be made is an error in the config, and is left out."""
        layers = []
        for listing in listings:
            with _reporting_errors(listing, self.errors):
                layer = self._build_one(listing)
                if isinstance(layer, Guardrail):
                    # The user's own code may have made it, without knowing the gateway's audit log.
                    layer = self.with_audit(layer)
                if layer is not None:
                    layers.append(layer)
        return layers

    def _build_one(self, listing: Listing) -> Middleware | None:
        spec = listing.spec
        if spec is None:
            return _build_custom_layer(listing.name, listing.options, self.context.folder)
        if listing.scope not in spec.scopes:
            return None  # the checks let this pass, with a warning, only if it is `implied_around_tools`
        return spec.build(listing.options, replace(self.context, scope=listing.scope))


def build_layer_factory(
    loaded: Loaded,
    *,
    services: Services,
    carryover: LimitCarryover,
    tracer: Middleware | None,
    webhooks: WebhookClient,
    ask_judge: Ask,
) -> LayerFactory:
    ledger = services.stores.ledger
    context = BuildContext(
        scope=LayerScope.ORG,
        clock=services.clock,
        folder=loaded.folder,
        cache_store=services.stores.caches.for_config(loaded),
        ask_judge=ask_judge,
        webhook_check=partial(WebhookCheck, webhooks),
        metrics=services.metrics,
        rate_limit=_build_rate_limit(loaded.config, ledger, carryover),
        budget=_build_budget(loaded.config, ledger, carryover),
        tracer=tracer,
    )

    @cache  # one copy of each, so that a guardrail that is listed twice is still known to be the same
    def with_audit(guardrail: Guardrail) -> Guardrail:
        return guardrail.with_audit(services.audit)

    return LayerFactory(context=context, errors=loaded.errors, with_audit=with_audit)


def build_tracer(loaded: Loaded, services: Services) -> "Otel | None":
    """The `otel` layer, if the org's stack lists it. OpenTelemetry is imported only then."""
    listing = _find_in_org_stack(loaded.config, "otel")
    if listing is None:
        return None
    with _reporting_errors(listing, loaded.errors):
        try:
            from gateway.telemetry.traces import Otel
        except ImportError:
            raise ValueError("it needs an extra: in a clone of Scallion, `pip install '.[otel]'`") from None
        return Otel(listing.options, services.scrub)
    return None


def _build_rate_limit(config: Config, ledger: Store, carryover: LimitCarryover) -> RateLimit:
    """It is built even if the stack doesn't list it. It then has no rules."""
    listing = _find_in_org_stack(config, "rate_limit")
    options = {} if listing is None else given_values(listing.options)
    shares = {name: min(max(team.share, _MIN_SHARE), _MAX_SHARE) for name, team in config.teams.items()}
    layer = RateLimit(ledger, rate_limit_rules(config), shares=shares, **options)
    carryover.adopt_layer(layer)
    return layer


def _build_budget(config: Config, ledger: Store, carryover: LimitCarryover) -> Budget:
    """It is built even if the stack doesn't list it. It then has no rules."""
    layer = Budget(ledger, budget_rules(config))
    carryover.adopt_layer(layer)
    return layer


def _find_in_org_stack(config: Config, name: str) -> Listing | None:
    for listing in org_stack(config):
        if listing.name == name:
            return listing
    return None


def _build_custom_layer(reference: str, options: Mapping[str, Any], folder: Path) -> Middleware:
    """`reference` names a function middleware, a class or a function that makes a layer, or a layer."""
    found = imports.resolve(reference, folder)
    layer: Middleware = found
    if inspect.iscoroutinefunction(found):
        if options:
            layer = update_wrapper(partial(found, **options), found)
    elif inspect.isclass(found) or inspect.isfunction(found) or options:
        layer = found(**options)
    if not isinstance(layer, Layer):
        # Raises now if it can't be called as function middleware, and not at the first call.
        inspect.signature(layer, follow_wrapped=False).bind("ctx", "next")
    return layer


@contextmanager
def _reporting_errors(listing: Listing, errors: ConfigErrors) -> Iterator[None]:
    """Records whatever building a layer raises as an error at its listing."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a user's module can raise anything
        if listing.spec is not None and type(error) is ValueError:
            cause = str(error)
        else:
            cause = f"{type(error).__name__}: {error}"
        name = errors.shown(listing.name)
        errors.add(listing.path, f"`{name}` can't be made: {errors.without_values(cause)}")
