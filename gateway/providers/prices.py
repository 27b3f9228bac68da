"""A target's price: the config's, or else the catalogue's for its model, its alias, or its nearest relative.

A price that is a relative's is an estimate, and is marked as one wherever it is charged.
"""

import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from gateway.config import schema
from gateway.config.prices import PriceSection, all_rates
from gateway.providers.catalogue import Catalogue, Listing, Seller
from gateway.providers.families import family_of
from gateway.providers.rates import FOLLOWS, RateCard, Rates
from middleware import Price, Usage
from middleware.clock import SECOND, Clock
from middleware.usage import NANO

_MINUTE = 60 * SECOND
_MAX_CACHED_TIERS = 16
_MAX_WARNINGS = 200
_RATES_OF_A_PRICE = (
    *("input", "output", "cache_read", "cache_write", "cache_write_1h"),
    *("audio_input", "audio_output", "web_search"),
)
"""The rates that a `Usage` has a count for. `extra_cost` charges the others."""

log = logging.getLogger("scallion")


class Pricing:
    """One model's prices at one provider. One that changes with the date or the hour lasts only a minute."""

    def __init__(
        self, *, section: PriceSection | None, listing: Listing | None, basis: str, clock: Clock
    ) -> None:
        """`basis` is whose entry `listing` is: the `model`'s own, its `alias`'s, or the `nearest` one's."""
        self.section = section
        self.listing = listing
        self.basis = basis
        self.context_window: int | None = None
        self.priced_as = ""
        """The model whose price stands in for one that is unknown."""
        if section is None and listing is not None:
            self.context_window = listing.model.context_window
            self.priced_as = listing.model.id if basis == "nearest" else ""
        self.needs_detail = bool(self.priced_as) or _prices_reasoning(section, listing)
        """Whether a call's cost is more than its `Usage` at one `price`, even if its reply has no bill."""
        self._clock = clock
        self._changes = bool(section and section.schedule) or bool(listing and listing.changes)
        self._minute = 0
        self._prices: dict[str, Price | None] = {}

    def price(self, tier: str) -> Price | None:
        """`tier` is the service tier or speed that a request asks for or a reply reports."""
        if self._changes:
            minute = self._clock.wall() // _MINUTE
            if minute != self._minute:
                self._minute = minute
                self._prices = {}
        if tier in self._prices:
            return self._prices[tier]
        if len(self._prices) >= _MAX_CACHED_TIERS:  # a caller can make tiers up
            self._prices = {}
        self._prices[tier] = _to_price(self.card(), tier)
        return self._prices[tier]

    def card(self) -> RateCard:
        """Returns the rates that are in force now."""
        now = datetime.fromtimestamp(self._clock.wall() // SECOND, UTC)
        return RateCard(self.section, self.listing, now)

    def extra_cost(self, counts: Mapping[str, int], tier: str, prompt_tokens: int) -> int:
        """Returns the nano-dollars for counts that a `Usage` doesn't have, each under its rate's name."""
        rates = self.card().rates(tier, prompt_tokens)
        dollars = Decimal(0)
        for name in counts.keys() & rates.keys():
            if name in FOLLOWS:  # these tokens have paid the usual rate already
                usual = FOLLOWS[name]
                if name.endswith("_cache_read") and "cache_read" in rates:
                    usual = "cache_read"
                paid = rates[usual].amount if usual in rates else 0
                dollars += counts[name] * (rates[name].amount - paid) / 1_000_000
            else:
                dollars += counts[name] * rates[name].amount / 1_000
        return round(dollars * NANO)


class PriceFinder:
    """Finds the `Pricing` of a config's models."""

    def __init__(self, config: schema.Config, catalogue: Catalogue, clock: Clock) -> None:
        self.catalogue = catalogue
        self.sellers = {
            name: Seller(provider.base_url.geturl(), name, provider.preset)
            for name, provider in config.providers.items()
        }
        self._takes_nearest = config.unpriced == "nearest"
        self._clock = clock
        self._warnings: set[str] = set()

    def find(
        self, section: PriceSection | None, model: str, alias: str, provider: str, must_guess: bool = False
    ) -> Pricing | None:
        """`alias` is the gateway's name for the model. With `must_guess`, `unpriced: refuse` is ignored."""
        # A configured price takes only ratios from a relative, which are nearer the truth than none.
        takes_nearest = self._takes_nearest or must_guess or section is not None
        listing, basis = self._listing(model, alias, self.sellers[provider], takes_nearest)
        if section is None and listing is None:
            return None
        return Pricing(section=section, listing=listing, basis=basis, clock=self._clock)

    def warn_once(self, message: str) -> None:
        """Logs a warning about a price, unless this config has had it already, or has had very many."""
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(message)
            log.warning("%s", message)

    def _listing(
        self, model: str, alias: str, seller: Seller, takes_nearest: bool
    ) -> tuple[Listing | None, str]:
        catalogue = self.catalogue
        listing = catalogue.find(model, seller)
        if listing is not None:
            return listing, "model"
        if alias == model and not takes_nearest:
            return None, ""
        nearest = self._nearest(model, seller)
        if alias != model:
            listing = catalogue.find(alias, seller) or catalogue.find(alias, Seller())
            if listing is not None and _alias_stands_for(model, alias, nearest, takes_nearest):
                return listing, "alias"
            nearest = nearest or self._nearest(alias, seller)
        return (nearest, "nearest") if takes_nearest and nearest is not None else (None, "")

    def _nearest(self, model: str, seller: Seller) -> Listing | None:
        return self.catalogue.nearest(model, seller) or self.catalogue.nearest(model, Seller())


class HighestPrice(Price):
    """Whichever of several prices comes to the most, for a call whose target is not yet known."""

    def __init__(self, prices: Sequence[Price]) -> None:
        self._prices = prices

    def cost(self, usage: Usage) -> int:
        return max([price.cost(usage) for price in self._prices])

    def quote(self, input_tokens: int, output_tokens: int, worst: bool = False) -> tuple[int, int]:
        return max([price.quote(input_tokens, output_tokens, worst) for price in self._prices], key=sum)


class _PriceWithAFee(Price):
    """A price that also has a fee for each request, given in dollars for a thousand."""

    def __init__(self, fee: Decimal, **rates: Any) -> None:
        super().__init__(**rates)
        self._fee = round(fee * NANO / 1_000)

    def cost(self, usage: Usage) -> int:
        return super().cost(usage) + (self._fee if usage.prompt_tokens else 0)

    def quote(self, input_tokens: int, output_tokens: int, worst: bool = False) -> tuple[int, int]:
        input_cost, output_cost = super().quote(input_tokens, output_tokens, worst)
        return input_cost + self._fee, output_cost


def _prices_reasoning(section: PriceSection | None, listing: Listing | None) -> bool:
    """Whether reasoning has a rate of its own, at any time, in any tier or for any prompt."""
    if listing is not None and listing.has_rate("reasoning"):
        return True
    return section is not None and any(rates.reasoning is not None for rates in all_rates(section))


def _alias_stands_for(model: str, alias: str, nearest: Listing | None, takes_nearest: bool) -> bool:
    """A deployment costs what its alias does. A name that is plainly another model's does not."""
    own = family_of(model)
    if nearest is None or own.words != family_of(nearest.model.id).words:
        return True
    named = family_of(alias)
    if own.words != named.words:
        return False
    # A deployment's name often lacks the dot, as in `gpt-41`.
    is_same_version = "".join(map(str, own.version)) in ("", "".join(map(str, named.version)))
    return is_same_version or not takes_nearest


def _to_price(card: RateCard, tier: str) -> Price | None:
    rates = card.rates(tier, 0)
    if "input" not in rates:
        return None
    above = {size: Price(**_amounts(card.rates(tier, size + 1))) for size in card.thresholds(tier)}
    if "request" in rates:
        return _PriceWithAFee(rates["request"].amount, **_amounts(rates), above=above)
    return Price(**_amounts(rates), above=above)


def _amounts(rates: Rates) -> dict[str, Any]:
    return {"output": 0} | {name: rate.amount for name, rate in rates.items() if name in _RATES_OF_A_PRICE}
