"""What a call used, and what that costs.

Money is an integer count of nano-dollars, so that sums are exact. A cost is rounded up, so that nothing
with a price is free.
"""

from collections.abc import Mapping
from decimal import Decimal
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

BYTES_PER_TOKEN = 4
"""The rule of thumb for text that no provider has counted."""
MEDIA_TOKENS = 1_600
"""The estimate for an image, a sound or a file."""
NANO = 1_000_000_000
"""Nano-dollars in a dollar."""
_MILLION = 1_000_000

Dollars = Decimal | float | str


class Usage(Struct, frozen=True, gc=False):
    """The tokens that a model call used. It is immutable, and can be added to or subtracted from another.

    A terminal of your own reports it with `ctx.charge(Usage(input_tokens=10, output_tokens=20))`. The first
    four counts don't overlap. The next three are parts of those that have a price of their own.

    Attributes:
        input_tokens: Fresh input alone, which was neither read from the provider's cache nor written to it.
        output_tokens: What the model wrote, its reasoning included.
        cache_read_tokens: Input that was read from the provider's prompt cache.
        cache_write_tokens: Input that was written to the provider's prompt cache.
        long_cache_write_tokens: The part of `cache_write_tokens` that is kept for an hour.
        audio_input_tokens: The part of `input_tokens` that is audio.
        audio_output_tokens: The part of `output_tokens` that is audio.
        web_searches: The searches that the provider ran for the model.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0
    web_searches: int = 0

    @property
    def prompt_tokens(self) -> int:
        """All of the input, cached or not."""
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, astuple(self), astuple(other)))


NO_USAGE = Usage()
"""The usage of a call that has not been charged. Hot code tests for it with `is`."""


class Price:
    """What a model costs, in dollars per million tokens. Each rate is a number, a `Decimal` or a string.

        ctx = ModelCall(model="fast", price=Price(input=2, output=10, cache_read="0.20"))
        ctx.charge(Usage(input_tokens=10, output_tokens=20))
        assert ctx.usd == 0.00022

    Args:
        input: The rate for fresh input.
        output: The rate for output.
        cache_read: The rate for input read from the prompt cache. By default it is `input`.
        cache_write: The rate for input written to the prompt cache. By default it is `input`.
        cache_write_1h: The rate for cache writes that are kept for an hour. By default it is `cache_write`.
        audio_input: The rate for audio input. By default it is `input`.
        audio_output: The rate for audio output. By default it is `output`.
        web_search: Dollars per thousand searches. By default they are free.
        above: Maps a number of tokens to the price of the whole of any call whose prompt is longer.

    Raises:
        ValueError: If a rate is negative or not finite.
    """

    def __init__(
        self,
        *,
        input: Dollars,
        output: Dollars,
        cache_read: Dollars | None = None,
        cache_write: Dollars | None = None,
        cache_write_1h: Dollars | None = None,
        audio_input: Dollars | None = None,
        audio_output: Dollars | None = None,
        web_search: Dollars | None = None,
        above: Mapping[int, "Price"] | None = None,
    ) -> None:
        # Every rate is kept in nano-dollars per million.
        self._input = _rate(input, default=0)
        self._output = _rate(output, default=0)
        self._cache_read = _rate(cache_read, default=self._input)
        self._cache_write = _rate(cache_write, default=self._input)
        self._long_cache_write = _rate(cache_write_1h, default=self._cache_write)
        self._audio_input = _rate(audio_input, default=self._input)
        self._audio_output = _rate(audio_output, default=self._output)
        self._web_search = _rate(web_search, default=0) * 1000  # it is given per thousand
        self._highest_input = max(self._input, self._cache_read, self._cache_write, self._long_cache_write)
        self._tiers = sorted(above.items(), reverse=True) if above else []

    def cost(self, usage: Usage) -> int:
        """Return the cost of `usage` in nano-dollars, rounded up."""
        # This runs for every call, so the terms that are usually zero are skipped.
        rates = self._tier(usage.prompt_tokens) if self._tiers else self
        total = usage.input_tokens * rates._input + usage.output_tokens * rates._output
        if usage.cache_read_tokens or usage.cache_write_tokens:
            total += usage.cache_read_tokens * rates._cache_read
            total += usage.cache_write_tokens * rates._cache_write
            # A part of another count has paid that count's rate already, and adds only the difference.
            total += usage.long_cache_write_tokens * (rates._long_cache_write - rates._cache_write)
        if usage.audio_input_tokens or usage.audio_output_tokens or usage.web_searches:
            total += usage.audio_input_tokens * (rates._audio_input - rates._input)
            total += usage.audio_output_tokens * (rates._audio_output - rates._output)
            total += usage.web_searches * rates._web_search
        return -(total // -_MILLION)  # division that rounds up

    def quote(self, input_tokens: int, output_tokens: int, worst: bool = False) -> tuple[int, int]:
        """Return the cost of the input and of the output of a call not yet made, in nano-dollars.

        With `worst`, the input is priced at the highest rate that the prompt cache could bring.
        """
        rates = self._tier(input_tokens) if self._tiers else self
        input_rate = rates._highest_input if worst else rates._input
        input_cost = -(input_tokens * input_rate // -_MILLION)  # division that rounds up
        output_cost = -(output_tokens * rates._output // -_MILLION)
        return input_cost, output_cost

    def _tier(self, prompt_tokens: int) -> "Price":
        """The price for a prompt of this size. The tiers are sorted with the highest threshold first."""
        for threshold, price in self._tiers:
            if prompt_tokens > threshold:
                return price
        return self


def _rate(dollars: Dollars | None, default: int) -> int:
    """Dollars as nano-dollars. A float is read as it prints, so that 0.1 is exact."""
    if dollars is None:
        return default
    exact = Decimal(str(dollars))
    if not exact.is_finite() or exact < 0:
        raise ValueError("a price must be zero or more")
    return round(exact * NANO)


def format_usd(nano: int) -> str:
    """Nano-dollars for people to read, with every digit that matters: `$1,200.00` or `$0.00022`."""
    dollars = Decimal(nano) / NANO
    whole, _, fraction = f"{dollars:,.9f}".partition(".")
    fraction = fraction.rstrip("0").ljust(2, "0")
    return f"${whole}.{fraction}"
