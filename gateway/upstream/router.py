"""From the model that a caller names, in its dialect, to the provider and price that serve it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from gateway.config import schema
from gateway.upstream import prices
from gateway.upstream.provider import Provider
from middleware import Price, Refusal
from middleware.clock import Clock
from middleware.context import DEFAULT_OUTPUT_CEILING
from middleware.errors import invalid
from middleware.patterns import matches


@dataclass(frozen=True, slots=True)
class Route:
    provider: Provider
    model: str
    """The provider's name for it."""
    pricing: prices.Pricing | None
    output_ceiling: int

    def price(self, tier: str) -> Price | None:
        return None if self.pricing is None else self.pricing.price(tier)


class Router:
    def __init__(self, models: dict[str, schema.Model], providers: dict[str, Provider], clock: Clock) -> None:
        self.providers = providers
        self.exact_names = [name for name in models if "*" not in name]
        self._models = models
        self._clock = clock
        # The pattern that spells out most of the name wins.
        patterns = (name for name in models if "*" in name)
        self._patterns = sorted(patterns, key=lambda name: -len(name.replace("*", "")))
        self.route = lru_cache(maxsize=4_096 + 4 * len(models))(self._route)
        self.window = lru_cache(maxsize=4_096)(self._window)
        self.dialect_for_agents = lru_cache(maxsize=4_096)(self._dialect_for_agents)
        if any(not (target.price or model.price) for model in models.values() for target in model.targets):
            prices.catalogue()  # now, and not while calls wait

    def entry_for(self, name: str) -> str | None:
        """The key of `models` that a name falls under."""
        if name in self._models and "*" not in name:
            return name
        return next((pattern for pattern in self._patterns if matches(pattern, name)), None)

    def routes(self, name: str) -> Iterator[tuple[str, Route]]:
        """For each dialect in which the model is served."""
        if (entry := self.entry_for(name)) is not None:
            for target in self._models[entry].targets:
                for dialect in self.providers[target.provider].dialects:
                    yield dialect, self.route(name, dialect)

    def _dialect_for_agents(self, name: str, preferred: str) -> str:
        """The first that the model's first provider lists, unless another is preferred and served."""
        served = [dialect for dialect, _ in self.routes(name) if dialect != "embeddings"]
        if not served:
            raise Refusal(
                f"The gateway has no model `{name[:256]}` that can converse.", code="model_not_found"
            )
        return preferred if preferred in served else served[0]

    def _window(self, name: str) -> int | None:
        if (entry := self.entry_for(name)) is None or self._models[entry].context_window:
            return None if entry is None else self._models[entry].context_window
        windows = (route.pricing.window for _, route in self.routes(name) if route.pricing)
        return min(filter(None, windows), default=None)

    def _route(self, name: str, dialect: str) -> Route:
        if (entry := self.entry_for(name)) is None:
            raise Refusal("The gateway has no such model; GET /v1/models lists them.", code="model_not_found")
        model = self._models[entry]
        for target in model.targets:
            provider = self.providers[target.provider]
            if dialect in provider.dialects:
                upstream_name = target.model or name
                pricing: prices.Pricing | None
                if (section := target.price or model.price) is None:
                    pricing = prices.look_up(upstream_name, provider.url, provider.name, self._clock)
                elif section.output is None and dialect != "embeddings":
                    pricing = None
                else:
                    pricing = prices.Fixed(section)
                return Route(
                    provider, upstream_name, pricing, model.max_output_tokens or DEFAULT_OUTPUT_CEILING
                )
        spoken = ", ".join(
            each for target in model.targets for each in self.providers[target.provider].dialects
        )
        raise invalid(f"The model `{name}` is not served in {dialect}, only in: {spoken}.")
