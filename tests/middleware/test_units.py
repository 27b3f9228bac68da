"""Amounts, rates, durations and sizes are read as people write them, or refused."""

import pytest

from middleware import units


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (
            units.parse_rate,
            ["1000/min", "1,000/min", "1_000 / Minute", "1K per min", "1 000/m"],
            (1000, "min"),
        ),
        (
            units.parse_rate,
            ["1.5M/HOUR", "1.5m tokens/hr", "1,500,000 an hour", "1.5e6/h"],
            (1_500_000, "hour"),
        ),
        (
            units.parse_usd_budget,
            ["50/month", "$50/Month", "50.00 USD / mo", "$50 monthly"],
            (50 * 10**9, "month"),
        ),
        (units.parse_usd_budget, ["0.001/day", "$.001/day"], (10**6, "day")),
        (units.parse_usd_budget, ["$1,234.50/week"], (1_234_500_000_000, "week")),
        (units.parse_token_budget, ["2B/day", "2 billion a day"], (2 * 10**9, "day")),
        (units.parse_duration, ["90", "90s", "1.5 Minutes", "1m30s", "1M 30S", "90000ms", 90.0], 90),
        (units.parse_size, ["32MiB", "32 mib", "32Mi", "33554432"], 32 * 2**20),
        (units.parse_size, ["32MB", "32,000 kB"], 32 * 10**6),
    ],
)
def test_ordinary_spellings_agree(parse, texts, value):
    assert [parse(text) for text in texts] == [value] * len(texts)


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (
            units.parse_rate,
            ["100", "0/min", "-5/min", "1.5/min", "1.000/min", "1,5k/min", "9/month", "1/2/min", "1e99/s"],
        ),
        (
            units.parse_usd_budget,
            ["50", "50/m", "€50/month", "0,500/day", "1.000/day", "nan/day", "12,34/day"],
        ),
        (units.parse_duration, ["", "soon", "-1s", "1 month", "10 5", "2000d", "9" * 5000]),
        (units.parse_size, ["0", "big", "3TB"]),
        (units.parse_price, ["free", "-1", "1,25", "inf"]),
    ],
)
def test_what_is_unclear_is_refused(parse, texts):
    for text in texts:
        with pytest.raises(ValueError, match=r"expected|must|ambiguous|too large|comma"):
            parse(text)
