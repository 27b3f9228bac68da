"""Amounts, rates, durations and sizes as people write them.

A `ValueError` says what was expected and never repeats the text, which may have come from a secret.
"""

import re
from decimal import Decimal

from middleware.usage import NANO

_MAX_AMOUNT = 10**15
_MAX_SECONDS = 366 * 86_400
_MAX_TEXT = 100

_NUMBER = r"(\d{1,3}(?:[,_ ']\d{3})+(?:\.\d+)?|\d+(?:_\d+)*(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+)"
_AMOUNT = re.compile(_NUMBER + r" ?([a-z]*)")
_THOUSANDS_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_COUNTED_NOUN = re.compile(r" ?(requests?|reqs?|calls?|tokens?)$")
_CURRENCY = re.compile(r"^(\$|usd) ?| ?(\$|usd|dollars?)$")
_PER = re.compile(r" ?/ ?| per | an? | (?=(?:hour|dai|week|month)ly$)")


def _spellings(**names: str) -> dict[str, str]:
    return {spelling: name for name, others in names.items() for spelling in (name, *others.split())}


_MULTIPLIERS = {
    "": 1,
    "k": 10**3,
    "thousand": 10**3,
    "m": 10**6,
    "million": 10**6,
    "b": 10**9,
    "billion": 10**9,
}
_TIME_UNITS = _spellings(
    ms="msec millisecond milliseconds",
    s="sec secs second seconds",
    min="m mins minute minutes",
    hour="h hr hrs hours hourly",
    day="d days daily",
    week="w wk weeks weekly",
    month="mo mon months monthly",
)
SECONDS_IN = {"s": 1, "min": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_MILLISECONDS_IN = {"ms": 1} | {unit: seconds * 1000 for unit, seconds in SECONDS_IN.items()}
_BYTES_IN = {"": 1, "b": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_count(text: str | int) -> int:
    amount = _amount(_COUNTED_NOUN.sub("", _tidy(text)), "a whole number such as 500, 20k or 1.5M")
    if amount != int(amount):
        raise ValueError("expected a whole number")
    return int(amount)


def parse_positive_count(text: str | int) -> int:
    if not (count := parse_count(text)):
        raise ValueError("must be at least 1")
    return count


def parse_price(text: str | float) -> Decimal:
    found = re.fullmatch(_NUMBER, _CURRENCY.sub("", _tidy(text)))
    if found is None or (price := _decimal(found[1])) > 100_000:
        raise ValueError("expected dollars from 0 to 100000, such as 1.25")
    return price


def parse_rate(text: str) -> tuple[int, str]:
    """`1,000 per minute` gives `(1000, "min")`."""
    amount, period = _split(text, ("s", "min", "hour", "day"), "600/min")
    return parse_positive_count(amount), period


def parse_token_budget(text: str) -> tuple[int, str]:
    amount, period = _split(text, ("day", "week", "month"), "50M/month")
    return parse_count(amount), period


def parse_usd_budget(text: str) -> tuple[int, str]:
    """`$50/month` gives nano-dollars and `"month"`."""
    amount, period = _split(text, ("day", "week", "month"), "800/month")
    return round(_amount(_CURRENCY.sub("", amount), "dollars such as 800, $0.50 or 5k") * NANO), period


def parse_duration(text: str | float) -> float:
    """Seconds, from a bare number of them or from parts such as `1h 30m`."""
    rest, seconds = _tidy(text), Decimal(0)
    if re.fullmatch(_NUMBER, rest):
        rest += "s"
    while True:
        found = _AMOUNT.match(rest)
        if found is None or (unit := _TIME_UNITS.get(found[2], "")) not in _MILLISECONDS_IN:
            raise ValueError("expected a duration such as 500ms, 30s, 10m or 1h")
        seconds += _decimal(found[1]) * _MILLISECONDS_IN[unit] / 1000
        if not (rest := rest[found.end() :].lstrip()):
            break
    if seconds > _MAX_SECONDS:
        raise ValueError("must be at most a year")
    return float(seconds)


def parse_positive_duration(text: str | float) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("must be longer than zero")
    return seconds


def parse_size(text: str | int) -> int:
    found = _AMOUNT.fullmatch(_tidy(text))
    if found is None or found[2] not in _BYTES_IN:
        raise ValueError("expected a size such as 512KiB or 32MiB")
    size = int(_decimal(found[1]) * _BYTES_IN[found[2]])
    if not 0 < size <= 2**31:
        raise ValueError("must be from 1 byte to 2GiB")
    return size


def _tidy(text: object) -> str:
    """Lower case with single plain spaces; too long a text becomes one that nothing matches."""
    tidy = " ".join(str(text).lower().split())
    return tidy if len(tidy) <= _MAX_TEXT else "?"


def _decimal(digits: str) -> Decimal:
    if re.match(r"0\d*,", digits):
        raise ValueError("write a decimal fraction with a point, not a comma")
    return Decimal(re.sub(r"[,_ ']", "", digits))


def _amount(text: str, expected: str) -> Decimal:
    if _THOUSANDS_OR_DECIMAL.fullmatch(text):
        raise ValueError("a point before three digits is ambiguous: write a thousand as 1000 or 1k")
    found = _AMOUNT.fullmatch(text)
    if found is None or found[2] not in _MULTIPLIERS:
        raise ValueError(f"expected {expected}")
    amount = _decimal(found[1]) * _MULTIPLIERS[found[2]]
    if amount > _MAX_AMOUNT:
        raise ValueError("the amount is too large")
    return amount


def _split(text: str, periods: tuple[str, ...], example: str) -> tuple[str, str]:
    parts = _PER.split(_tidy(text))
    if len(parts) != 2 or (period := _TIME_UNITS.get(parts[1], "")) not in periods:
        choices = f"{', '.join(periods[:-1])} or {periods[-1]}"
        raise ValueError(f"expected an amount per {choices}, such as {example}")
    return parts[0], period
