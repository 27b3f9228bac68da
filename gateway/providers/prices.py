"""A model's price: from the config, or else from the catalogue that genai-prices bundles.

Nothing is fetched, and the catalogue is loaded only if some model has no price in the config.
"""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import asdict

from gateway.config.schema import PriceSection
from middleware import Price, Usage
from middleware.clock import SECOND, Clock

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_MINUTE = 60 * SECOND
_CATALOGUE_NAMES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "audio_input": "input_audio_mtok",
    "audio_output": "output_audio_mtok",
    "web_search": "web_searches_kcount",
}
"""For each rate of a `Price`, its name in the catalogue."""


class Pricing(Protocol):
    """Where a target's price comes from."""

    context_window: int | None
    """The model's context window in tokens, if this source knows it."""

    def price(self, tier: str) -> Price | None:
        """`tier` is the service tier or speed that a request asks for or a reply reports."""


class ConfiguredPricing:
    """A price from the config, which is the same in every service tier."""

    context_window: int | None = None

    def __init__(self, section: PriceSection) -> None:
        rates: dict[str, Any] = asdict(section)
        rates["output"] = section.output or 0
        self._price = Price(**rates)

    def price(self, tier: str) -> Price:
        return self._price


class CataloguePricing:
    """A price from the catalogue. Some change with the date or the hour, so each lasts only a minute."""

    def __init__(self, model: "ModelInfo", clock: Clock) -> None:
        self.context_window = model.context_window
        self._model = model
        self._clock = clock
        self._tiers = _service_tiers(model)
        self._minute = 0
        self._prices: dict[str, Price | None] = {}
        """This minute's prices, by service tier."""

    def price(self, tier: str) -> Price | None:
        minute = self._clock.wall() // _MINUTE
        if minute != self._minute:
            self._minute = minute
            self._prices = {}
        if tier not in self._tiers:
            tier = ""
        if tier not in self._prices:
            when = datetime.fromtimestamp(minute * 60, UTC)
            listed = self._model.get_prices(when, {"service_tier": tier, "speed": tier})
            self._prices[tier] = _to_price(listed)
        return self._prices[tier]


class HighestPrice(Price):
    """Whichever of several prices comes to the most, for a call whose target is not yet known."""

    def __init__(self, prices: Sequence[Price]) -> None:
        self._prices = prices

    def cost(self, usage: Usage) -> int:
        return max([price.cost(usage) for price in self._prices])

    def quote(self, input_tokens: int, output_tokens: int, worst: bool = False) -> tuple[int, int]:
        return max([price.quote(input_tokens, output_tokens, worst) for price in self._prices], key=sum)


def load_catalogue() -> list[Any]:
    """Returns the catalogue's providers. The first call takes a third of a second and 30 MB."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


def look_up(model: str, provider_url: str, provider_name: str, clock: Clock) -> CataloguePricing | None:
    """Finds a model in the catalogue. The search in genai-prices is not used: it remembers every name."""
    catalogue = load_catalogue()
    model = model.lower()
    for provider in _likely_providers(catalogue, model, provider_url, provider_name):
        found = provider.find_model(model, all_providers=catalogue)
        if found is not None:
            return CataloguePricing(found, clock)
    return None


def _likely_providers(catalogue: list[Any], model: str, url: str, name: str) -> list[Any]:
    """Goes by the provider's address. If that is unknown: by its name in the config, then by the model's."""
    by_address = [provider for provider in catalogue if re.match(provider.api_pattern, url)]
    if by_address:
        return by_address
    by_name = [provider for provider in catalogue if provider.id == name.lower()]
    by_model = [
        provider for provider in catalogue if provider.model_match and provider.model_match.is_match(model)
    ]
    last_resort = [provider for provider in catalogue if provider.id == "openai"]
    return [*by_name, *by_model, *last_resort]


def _service_tiers(model: "ModelInfo") -> set[object]:
    """Returns the tiers that have a price of their own, and that a single call can be served in."""
    tiers: set[object] = set()
    for variant in model.price_variants or ():
        tiers.update(variant.when.values())
    tiers.discard("batch")
    return tiers


def _to_price(listed: "ModelPrice") -> Price | None:
    """Converts the catalogue's price, in which a rate may step up with the size of the prompt."""
    rates = {ours: vars(listed).get(theirs) for ours, theirs in _CATALOGUE_NAMES.items()}
    if rates["input"] is None:
        return None  # priced by something other than tokens, or not at all
    rates["output"] = rates["output"] or 0
    thresholds: set[int] = set()
    for rate in rates.values():
        thresholds.update(step.start for step in getattr(rate, "tiers", ()))
    above = {threshold: Price(**_rates_at(rates, threshold + 1)) for threshold in thresholds}
    return Price(**_rates_at(rates, 0), above=above)


def _rates_at(rates: dict[str, Any], prompt_tokens: int) -> dict[str, Any]:
    return {name: _rate_at(rate, prompt_tokens) for name, rate in rates.items()}


def _rate_at(rate: Any, prompt_tokens: int) -> Any:
    """`rate` is None, a number, or a base with steps."""
    amount = getattr(rate, "base", rate)
    for step in getattr(rate, "tiers", ()):
        if prompt_tokens > step.start:
            amount = step.price
    return amount
