"""`scallion price`: the rates that a model is charged at, and where each came from.

It reads the config alone, and opens no port or store.
"""

import argparse
from decimal import Decimal
from typing import TYPE_CHECKING

from gateway.cli.command import CONFIG, Argument, Command, CommandError
from gateway.cli.output import print_table, printable
from gateway.config import ConfigError, load
from gateway.config.errors import suggest

if TYPE_CHECKING:
    from gateway.providers.prices import Pricing
    from gateway.providers.rates import Rates

_BASES = {
    "alias": "The catalogue doesn't know this model, so its alias stands for it.",
    "nearest": "The catalogue doesn't know this model, so the newest of its family stands for it.",
}
_DEFAULTS = {"cache_read": "input", "cache_write": "input", "cache_write_1h": "cache_write"}


def _price(arguments: argparse.Namespace) -> None:
    from gateway.providers.model_router import entry_for
    from gateway.runtime.build.prices import build_price_finder, target_prices
    from middleware.clock import SYSTEM_CLOCK

    loaded = load(arguments.config)
    finder = build_price_finder(loaded, SYSTEM_CLOCK)
    loaded.errors.raise_any()
    name: str = arguments.model.strip()
    if "*" in name:
        raise ConfigError(f"`{printable(name)}` is a pattern; name one of the models that it matches")
    entry = entry_for(name, loaded.config.models)
    if entry is None:
        hint = suggest(name, loaded.config.models)
        if entry_for(name.lower(), loaded.config.models):
            hint = f"; did you mean `{printable(name.lower())}`?"
        raise ConfigError(f"{arguments.config}: `{printable(name)}` matches no entry of `models`{hint}")
    section = loaded.config.models[entry]
    prices = target_prices(name, section, finder)
    print("Dollars for a million tokens, or for a thousand searches or requests.")
    for target, pricing in zip(section.targets, prices, strict=True):
        print(f"\n{printable(target.model or name)} at {target.provider}")
        if pricing is None:
            print("It has no price: it is booked at $0, and a budget in dollars refuses it.")
        else:
            _print_rates(pricing)
    if section.fallbacks:
        print(f"\nIts fallbacks have prices of their own: {', '.join(section.fallbacks)}.")
    if not any(prices):
        raise CommandError(
            f"`{printable(name)}` has no price; give it a `price`, or name a newer `catalogue`"
        )


def _print_rates(pricing: "Pricing") -> None:
    if pricing.basis in _BASES:
        print(_BASES[pricing.basis])
    if pricing.priced_as:
        print(f"Its calls are charged as {pricing.priced_as}, and marked as estimated.")
    card = pricing.card()
    rows = []
    for tier in card.tiers():
        for threshold in (None, *card.thresholds(tier)):
            prompt = "any" if threshold is None else f"above {threshold:,}"
            rates = card.rates(tier, 0 if threshold is None else threshold + 1)
            rows += [(tier or "standard", prompt, *row) for row in _rows(rates)]
    print_table(("tier", "prompt", "rate", "usd", "from"), rows)


def _rows(rates: "Rates") -> list[tuple[str, str, str]]:
    from gateway.providers.rates import NAMES, Rate

    rates = dict(rates)
    for name, default in _DEFAULTS.items():
        if name not in rates and default in rates:
            rates[name] = Rate(rates[default].amount, f"the same as {default}")
    return [(name, _dollars(rates[name].amount), rates[name].source) for name in NAMES if name in rates]


def _dollars(amount: Decimal) -> str:
    return f"{amount:.9f}".rstrip("0").rstrip(".")


COMMANDS = (
    Command(
        name="price",
        help="show a model's rates, and where each came from",
        arguments=(Argument("model", metavar="MODEL", help="the name that callers use"), CONFIG),
        run=_price,
    ),
)
