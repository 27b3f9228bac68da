"""Works out the rates in force from a configured price and the catalogue's entry, either of which may lack.

A rate that the config states is taken as it is. One that it leaves out keeps the proportion that it has in
the catalogue: to the input or output rate, to the standard tier, and to a short prompt.
"""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple, Protocol

from gateway.config.fields import given_values
from gateway.config.prices import PriceSection, RatesSection, ScheduledSection, TieredSection

NAMES = RatesSection.__struct_fields__
FEES = ("web_search", "file_search", "request")
"""The rates that are for a thousand uses, and not for a million tokens."""
FOLLOWS = {
    "cache_read": "input",
    "cache_write": "input",
    "cache_write_1h": "input",
    "audio_input": "input",
    "image_input": "input",
    "video_input": "input",
    "audio_cache_read": "input",
    "image_cache_read": "input",
    "audio_output": "output",
    "image_output": "output",
    "video_output": "output",
    "reasoning": "output",
    "citation": "output",
}
"""For each lesser rate, the one that it keeps its proportion to."""


class Rate(NamedTuple):
    """An amount of dollars, and where it came from."""

    amount: Decimal
    source: str


Rates = dict[str, Rate]


class Listed(Protocol):
    """A model's entry in the catalogue."""

    def tiers(self) -> list[str]: ...

    def thresholds(self, when: datetime, tier: str) -> set[int]: ...

    def rates(self, when: datetime, tier: str, prompt_tokens: int) -> Rates: ...


class RateCard:
    """All of one model's rates at one moment."""

    def __init__(self, section: PriceSection | None, listed: Listed | None, when: datetime) -> None:
        self._section = None if section is None else _in_force(section, when)
        self._listed = listed
        self._when = when

    def tiers(self) -> list[str]:
        """Returns the service tiers that have rates of their own. The standard one, first, has no name."""
        stated = self._section.tiers if self._section else ()
        listed = self._listed.tiers() if self._listed else ()
        return list(dict.fromkeys(["", *stated, *listed]))

    def thresholds(self, tier: str) -> list[int]:
        """Returns the sizes of prompt above which other rates apply. The config's replace the catalogue's."""
        thresholds: set[int] = set()
        if self._section is not None:
            thresholds.update(self._section.above)
            if tier in self._section.tiers:
                thresholds.update(self._section.tiers[tier].above)
        if not thresholds and self._listed is not None:
            thresholds = self._listed.thresholds(self._when, tier)
        return sorted(thresholds)

    def rates(self, tier: str, prompt_tokens: int) -> Rates:
        """Returns the rates that the config or the catalogue has something to say about."""
        section = self._section
        if section is None:
            return self._listed_rates(tier, prompt_tokens)
        listed = self._listed_rates("", 0)
        listed_in_tier = self._listed_rates(tier, 0)
        stated_tier = section.tiers.get(tier)

        standard = _restated(listed, section)
        if not section.input:  # a model that costs nothing has no fees either
            standard = _restated({}, section)
        rates = _restated(_scaled(standard, listed, listed_in_tier), stated_tier)
        if not any(prompt_tokens > threshold for threshold in self.thresholds(tier)):
            return rates
        if section.above:
            stated_long = _step_for(section.above, prompt_tokens)
            long = _restated(_scaled(standard, listed, self._listed_rates("", prompt_tokens)), stated_long)
            rates = long if rates == standard else _scaled(rates, standard, long)
        else:
            rates = _scaled(rates, listed_in_tier, self._listed_rates(tier, prompt_tokens))
        return _restated(rates, _step_for(stated_tier.above, prompt_tokens) if stated_tier else None)

    def _listed_rates(self, tier: str, prompt_tokens: int) -> Rates:
        return {} if self._listed is None else self._listed.rates(self._when, tier, prompt_tokens)


def _restated(rates: Rates, section: RatesSection | None) -> Rates:
    """Returns the rates with those that a section states, and the lesser ones moved in proportion."""
    if section is None:
        return rates
    stated = {name: Rate(amount, "the config") for name, amount in given_values(section, NAMES).items()}
    restated = dict(rates)
    for name, leader in FOLLOWS.items():
        if name in rates and leader in stated:
            del restated[name]
            if leader in rates and rates[leader].amount:
                amount = rates[name].amount * stated[leader].amount / rates[leader].amount
                restated[name] = Rate(amount, _in_proportion(rates[name].source))
    return restated | stated


def _scaled(rates: Rates, before: Rates, after: Rates) -> Rates:
    """Changes each rate by as much as it, or the one that it follows, does from `before` to `after`."""
    scaled = dict(rates)
    for name, rate in rates.items():
        guide = name if name in before and name in after else FOLLOWS.get(name, name)
        if guide not in before or guide not in after:
            continue
        if before[guide].amount and before[guide].amount != after[guide].amount:
            amount = rate.amount * after[guide].amount / before[guide].amount
            scaled[name] = Rate(amount, _in_proportion(after[guide].source))
    return scaled


def _in_proportion(source: str) -> str:
    return "the ratio in " + source.removeprefix("the ratio in ")


def _step_for(above: Mapping[int, RatesSection], prompt_tokens: int) -> RatesSection | None:
    passed = [threshold for threshold in above if prompt_tokens > threshold]
    return above[max(passed)] if passed else None


def _in_force(section: PriceSection, when: datetime) -> TieredSection:
    for scheduled in reversed(section.schedule):
        if _applies(scheduled, when):
            return scheduled
    return section


def _applies(scheduled: ScheduledSection, when: datetime) -> bool:
    if scheduled.since is not None and when.date() < scheduled.since:
        return False
    if scheduled.hours is None:
        return True
    start, end = scheduled.hours
    if start <= end:
        return start <= when.time() < end
    return when.time() >= start or when.time() < end
