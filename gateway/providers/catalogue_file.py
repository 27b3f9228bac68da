"""Reads an operator's catalogue: a file in the JSON that genai-prices publishes.

No error quotes the file, which may be another that was named by mistake. This module imports genai-prices, so
import it only when there is a file to read.
"""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from genai_prices.types import ModelPrice, Provider, TieredPrices
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

_MAX_MIB = 32
_NOT_A_CATALOGUE = "it is not a catalogue in the JSON of genai-prices"
_PLACES = ("models", "id", "name", "api_pattern", "match", "prices", "price_variants", "context_window")
"""The fields that an error may name. Any other key is the file's own text."""

_amount: TypeAdapter[Decimal] = TypeAdapter(Annotated[Decimal, Field(ge=0, le=10**9)])
_rates = TypeAdapter(dict[str, Decimal | TieredPrices | None])
_providers = TypeAdapter(list[Provider], config=ConfigDict(arbitrary_types_allowed=True))


def read_catalogue(path: Path) -> list[Provider]:
    """Raises `OSError` or `ValueError`."""
    with path.open("rb") as file:
        data = file.read(_MAX_MIB * 2**20 + 1)
    if len(data) > _MAX_MIB * 2**20:
        raise ValueError(f"it is larger than {_MAX_MIB}MiB")
    try:
        raw = json.loads(data, object_hook=_read_object)
        providers = _providers.validate_python(raw.get("providers") if isinstance(raw, dict) else raw)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON, from line {error.lineno}, column {error.colno}") from None
    except ValidationError as error:
        raise ValueError(_NOT_A_CATALOGUE + _where(error)) from None
    except (UnicodeDecodeError, RecursionError):
        raise ValueError(_NOT_A_CATALOGUE) from None
    return providers


def _read_object(fields: dict[str, Any]) -> dict[str, Any]:
    """Reads rates, finds a bad pattern now and not in a call, and leaves out the readers of usage."""
    fields.pop("extractors", None)
    for name in fields.keys() & {"regex", "api_pattern"}:
        try:
            re.compile(fields[name])
        except (re.error, TypeError):
            raise ValueError(f"one `{name}` in it is no regular expression") from None
    if isinstance(fields.get("prices"), dict):
        fields["prices"] = _read_rates(fields["prices"])
    return fields


def _read_rates(given: dict[str, Any]) -> ModelPrice:
    try:
        rates = _rates.validate_python(given)
        for rate in rates.values():
            if isinstance(rate, TieredPrices):
                for amount in (rate.base, *(step.price for step in rate.tiers)):
                    _amount.validate_python(amount)
            elif rate is not None:
                _amount.validate_python(rate)
    except ValidationError:
        raise ValueError("it has a rate that is negative, or is not a plain number") from None
    return ModelPrice(**rates)


def _where(error: ValidationError) -> str:
    """Says where the first fault is, as in `[0].models[3].match`."""
    fault = error.errors()[0]
    place = ""
    for step in fault["loc"]:
        if isinstance(step, int):
            place += f"[{step}]"
        elif step in _PLACES:
            place += f".{step}"
        else:
            break
    if not place:
        return ""
    return f": `{place}` is {'missing' if fault['type'] == 'missing' else 'wrong'}"
