"""A model's price: from the config, else from the catalogue that genai-prices bundles. Nothing is fetched."""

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


class Pricing(Protocol):
    window: int | None

    def price(self, tier: str) -> Price | None:
        """`tier` is the service tier or speed that a request asks for or a reply reports."""


class Fixed:
    window: int | None = None

    def __init__(self, section: PriceSection) -> None:
        rates: dict[str, Any] = asdict(section) | {"output": section.output or 0}
        self._price = Price(**rates)

    def price(self, tier: str) -> Price:
        return self._price


class Dearest(Price):
    def __init__(self, prices: Sequence[Price]) -> None:
        self._prices = prices

    def cost(self, usage: Usage) -> int:
        return max([price.cost(usage) for price in self._prices])

    def quote(self, input_tokens: int, output_tokens: int, worst: bool = False) -> tuple[int, int]:
        return max([price.quote(input_tokens, output_tokens, worst) for price in self._prices], key=sum)


class Catalogued:
    """Some prices change with the date or the hour, so each is worked out again once a minute."""

    def __init__(self, model: "ModelInfo", clock: Clock) -> None:
        self._model = model
        self.window = model.context_window
        self._clock = clock
        self._tiers = {value for variant in model.price_variants or () for value in variant.when.values()}
        self._tiers.discard("batch")
        self._minute = 0
        self._prices: dict[str, Price | None] = {}

    def price(self, tier: str) -> Price | None:
        if (minute := self._clock.wall() // _MINUTE) != self._minute:
            self._minute, self._prices = minute, {}
        tier = tier if tier in self._tiers else ""
        if tier not in self._prices:
            when = datetime.fromtimestamp(minute * 60, UTC)
            self._prices[tier] = _convert(self._model.get_prices(when, {"service_tier": tier, "speed": tier}))
        return self._prices[tier]


def catalogue() -> list[Any]:
    # Imported only when a model lacks a price: it takes a third of a second and 30 MB.
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


def look_up(model: str, provider_url: str, provider_name: str, clock: Clock) -> Catalogued | None:
    """By the provider's address; if that is unknown, by its name in the config, then by the model's name."""
    # Not genai-prices' own search, which remembers every name that it is asked for.
    providers, model = catalogue(), model.lower()
    candidates = [each for each in providers if re.match(each.api_pattern, provider_url)] or [
        *(each for each in providers if each.id == provider_name.lower()),
        *(each for each in providers if each.model_match and each.model_match.is_match(model)),
        *(each for each in providers if each.id == "openai"),
    ]
    for provider in candidates:
        if (found := provider.find_model(model, all_providers=providers)) is not None:
            return Catalogued(found, clock)
    return None


def _convert(prices: "ModelPrice") -> Price | None:
    rates = {ours: vars(prices).get(theirs) for ours, theirs in _CATALOGUE_NAMES.items()}
    if rates["input"] is None:
        return None  # priced by something other than tokens, or not at all
    rates["output"] = rates["output"] or 0
    starts = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    above = {start: Price(**_rates_at(rates, start + 1)) for start in starts}
    return Price(**_rates_at(rates, 0), above=above)


def _rates_at(rates: dict[str, Any], prompt_tokens: int) -> dict[str, Any]:
    def at(rate: Any) -> Any:
        reached = [tier.price for tier in getattr(rate, "tiers", ()) if prompt_tokens > tier.start]
        return reached[-1] if reached else getattr(rate, "base", rate)

    return {name: at(rate) for name, rate in rates.items()}
