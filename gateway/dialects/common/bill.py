"""What a reply says of its cost, when that is more than one model's rates for one `Usage`."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec import Struct

from gateway.dialects.profiles.usage import TICKS_PER_DOLLAR
from middleware import Usage
from middleware.usage import NANO

MAX_STEPS = 1_000
"""No call has more steps; a longer list is taken for garbage."""
_MAX_DOLLARS = 100_000


class Step(Struct, frozen=True):
    """Work that is priced by itself, at its own model's rates and for the size of its own prompt."""

    usage: Usage
    model: str = ""
    """The provider's name for the model. It is empty for the one that was asked for."""
    tier: str | None = None
    """None for the tier in which the call was served."""
    declined: bool = False
    """Whether another model took over. It then ran in the tier that was asked for."""
    is_a_part: bool = False
    """Whether the model that was asked for is made of this one, so that a price given for that covers it."""
    extras: Mapping[str, int] = {}
    """The counts that a `Usage` doesn't have, each under the name of its rate."""


class Bill(Struct, frozen=True, kw_only=True):
    """The steps that are billed, which may be none, and what the provider adds or says it charged."""

    steps: Sequence[Step]
    surcharge: Decimal = Decimal(1)
    """What the rates of tokens are multiplied by."""
    cost: int | None = None
    """The provider's own figure, in nano-dollars."""
    cost_is_in_dollars: bool = False
    """Whether the reply itself shows that. A bare `cost` could be in any currency."""


def reported_cost(counts: Mapping[str, Any]) -> tuple[int | None, bool]:
    """Returns a `Bill`'s `cost` and `cost_is_in_dollars`, from the fields of a usage object."""
    ticks = _nano(counts.get("cost_in_usd_ticks"), TICKS_PER_DOLLAR)
    if ticks is not None:
        return ticks, True
    itemized = counts.get("cost")
    if type(itemized) is dict:
        usual_currency = "USD" if "input_tokens_cost" in itemized else None  # the shape is Perplexity's
        return _nano(itemized.get("total_cost")), itemized.get("currency", usual_currency) == "USD"
    cost = _nano(counts.get("cost"))
    details = counts.get("cost_details")
    if cost is not None and counts.get("is_byok") is True:
        upstream = _nano(details.get("upstream_inference_cost")) if type(details) is dict else None
        cost = None if upstream is None else cost + upstream
    return cost, type(details) is dict or type(counts.get("is_byok")) is bool


def _nano(value: Any, per_dollar: int = 1) -> int | None:
    if type(value) not in (int, float) or not 0 <= value <= _MAX_DOLLARS * per_dollar:
        return None
    return round(Decimal(str(value)) * NANO / per_dollar)
