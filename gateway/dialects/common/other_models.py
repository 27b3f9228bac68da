"""Finds the models that a request names beside its own, in the fields of any provider.

They are looked for in every dialect, since a router takes its own fields in all of them. Letter case is
ignored and a repeated name counts each time, so that no provider's parser could see a model that we don't.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from middleware import Request
from middleware.errors import invalid

_IN_A_TOOL = ("model", "svg model", "parameters model", "parameters models", "parameters analysis_models")
_PATHS = {
    "models": ("", "model"),  # OpenRouter's fallbacks
    "fallbacks": ("", "model"),  # Anthropic's, and other routers'
    "preset": ("",),  # OpenRouter keeps a preset's models, so it goes by its own name as a model
    "plugins": ("model", "models", "analysis_models", "allowed_models"),  # OpenRouter's fusion and router
    "provideroptions": ("gateway models",),  # Vercel's fallbacks
    "moderation": ("model",),
    "tools": _IN_A_TOOL,
    "input": tuple(f"tools {path}" for path in _IN_A_TOOL),
    "messages": ("content tool definition model",),
}
"""For each top-level field, the paths within it that lead to a model's name. Lists are passed through."""
_MARKS = {
    "tools": (b"openrouter:", b"image_generation", b"advisor"),
    "input": (b"image_generation", b"openrouter:"),
    "messages": (b"tool_addition",),
}
"""A large field is decoded only if it has one of these types in it, or an escape that could hide one."""
_ESCAPED = re.compile(rb"\\u00(?:3[aA]|5[fF]|[67])")


class _Fields(list[tuple[str, Any]]):
    """An object, with every occurrence of each name."""


def other_models(request: Request) -> Iterator[str]:
    """Yields the names. Raises a refusal if a field is too deeply nested to be read."""
    for spelling in request.names:
        field = spelling.casefold()
        if field not in _PATHS:
            continue
        raw = request.raw(spelling) or b"null"
        if field in _MARKS and not any(mark in raw for mark in _MARKS[field]) and not _ESCAPED.search(raw):
            continue
        try:
            value = json.loads(raw, object_pairs_hook=_Fields, parse_int=float)
            names = [name for path in _PATHS[field] for name in _strings_at(value, path.split())]
        except (ValueError, RecursionError):
            raise invalid(f"The field `{field}` can't be read.") from None
        if field == "preset":
            yield from (f"@preset/{name.removeprefix('@preset/')}" for name in names)
        elif (field, value) != ("fallbacks", "default"):  # that leaves the choice to Anthropic
            yield from names


def _strings_at(value: Any, path: Sequence[str]) -> Iterator[str]:
    if isinstance(value, _Fields):
        for name, inner in value:
            if path and name.casefold() == path[0]:
                yield from _strings_at(inner, path[1:])
    elif isinstance(value, list):
        for item in value:
            yield from _strings_at(item, path)
    elif isinstance(value, str) and value and not path:
        yield value
