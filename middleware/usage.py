"""What a call used, and what that costs. Money is an integer count of nano-dollars."""

from collections.abc import Mapping
from decimal import Decimal
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

NANO = 1_000_000_000
_MILLION = 1_000_000

Dollars = Decimal | float | str


class Usage(Struct, frozen=True, gc=False):
    """The first four counts don't overlap: `input_tokens` is fresh input alone."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    # Parts of the counts above that have a price of their own.
    long_cache_write_tokens: int = 0
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0
    web_searches: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, astuple(self), astuple(other)))


NO_USAGE = Usage()


class Price:
    """USD per million tokens, and per thousand web searches.

    A rate that is left out is that of the plainer kind. `above` maps a prompt size to the price of
    calls whose prompt is longer.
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
        self._input = _rate(input, 0)
        self._output = _rate(output, 0)
        self._cache_read = _rate(cache_read, self._input)
        self._cache_write = _rate(cache_write, self._input)
        self._long_cache_write = _rate(cache_write_1h, self._cache_write)
        self._audio_input = _rate(audio_input, self._input)
        self._audio_output = _rate(audio_output, self._output)
        self._web_search = _rate(web_search, 0) * 1000
        self._dearest_input = max(self._input, self._cache_read, self._cache_write, self._long_cache_write)
        self._tiers = sorted((above or {}).items(), reverse=True)

    def cost(self, usage: Usage) -> int:
        """Rounded up, so that nothing with a price is free."""
        rates = self._tier(usage.prompt_tokens) if self._tiers else self
        total = usage.input_tokens * rates._input + usage.output_tokens * rates._output
        if usage.cache_read_tokens or usage.cache_write_tokens:
            total += (
                usage.cache_read_tokens * rates._cache_read + usage.cache_write_tokens * rates._cache_write
            )
            total += usage.long_cache_write_tokens * (rates._long_cache_write - rates._cache_write)
        if usage.audio_input_tokens or usage.audio_output_tokens or usage.web_searches:
            total += usage.audio_input_tokens * (rates._audio_input - rates._input)
            total += usage.audio_output_tokens * (rates._audio_output - rates._output)
            total += usage.web_searches * rates._web_search
        return -(total // -_MILLION)

    def quote(self, input_tokens: int, output_tokens: int, worst: bool = False) -> tuple[int, int]:
        """The cost of the input and of the output of a call not yet made."""
        rates = self._tier(input_tokens) if self._tiers else self
        input_rate = rates._dearest_input if worst else rates._input
        return -(input_tokens * input_rate // -_MILLION), -(output_tokens * rates._output // -_MILLION)

    def _tier(self, prompt_tokens: int) -> "Price":
        for start, price in self._tiers:
            if prompt_tokens > start:
                return price
        return self


def _rate(dollars: Dollars | None, default: int) -> int:
    if dollars is None:
        return default
    exact = Decimal(str(dollars))
    if not exact.is_finite() or exact < 0:
        raise ValueError("a price must be zero or more")
    return round(exact * NANO)


def format_usd(nano: int) -> str:
    whole, _, fraction = f"{Decimal(nano) / NANO:,.9f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"
