"""The sections of a `price`. `gateway.providers.rates` says what a rate that is left out comes to."""

import re
from collections.abc import Iterator
from datetime import date, time
from typing import Annotated

from msgspec import field

from gateway.config.fields import Count, Dollars, Name, Section

_HOURS = re.compile(r"(\d\d?:\d\d) ?[-\u2013] ?(\d\d?:\d\d)")


def _parse_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ValueError("expected a date, such as 2027-01-31") from None


def _parse_hours(text: str) -> tuple[time, time]:
    expected = "expected a span of hours in UTC, such as 16:30-00:30"
    found = _HOURS.fullmatch(text)
    if found is None:
        raise ValueError(expected)
    try:
        start, end = (time.fromisoformat(each.zfill(5).replace("24:00", "00:00")) for each in found.groups())
    except ValueError:
        raise ValueError(expected) from None
    if start == end:
        raise ValueError("ends when it begins; for the whole day, leave it out")
    return start, end


class RatesSection(Section, kw_only=True):
    """Dollars for a million tokens. The last three are for a thousand searches or requests."""

    input: Dollars
    output: Dollars | None = None
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    audio_input: Dollars | None = None
    audio_output: Dollars | None = None
    image_input: Dollars | None = None
    image_output: Dollars | None = None
    video_input: Dollars | None = None
    video_output: Dollars | None = None
    audio_cache_read: Dollars | None = None
    image_cache_read: Dollars | None = None
    reasoning: Dollars | None = None
    citation: Dollars | None = None
    web_search: Dollars | None = None
    file_search: Dollars | None = None
    request: Dollars | None = None


class TierSection(RatesSection, kw_only=True):
    """The rates of one service tier. `above` has those for a prompt of more than so many tokens."""

    above: dict[Count, RatesSection] = field(default_factory=dict)


class TieredSection(TierSection, kw_only=True):
    """The standard rates, and those of other service tiers or speeds."""

    tiers: dict[Name, TierSection] = field(default_factory=dict)


class ScheduledSection(TieredSection, kw_only=True):
    """A price that takes over from a date, or for some hours of each day."""

    since: Annotated[date, _parse_date] | None = None
    hours: Annotated[tuple[time, time], _parse_hours] | None = None


class PriceSection(TieredSection, kw_only=True):
    """A model's price. Of the entries of `schedule` that apply, the last is in force."""

    schedule: list[ScheduledSection] = field(default_factory=list)


def all_rates(price: PriceSection) -> Iterator[RatesSection]:
    """Yields each set of rates in a price: for every date, tier and length of prompt."""
    for dated in (price, *price.schedule):
        for tier in (dated, *dated.tiers.values()):
            yield tier
            yield from tier.above.values()
