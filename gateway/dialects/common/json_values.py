"""Small helpers for the decoded JSON that readers take and writers make.

Readers index into what they are given without checking it first. Whoever calls one catches `SHAPE_ERRORS`.
"""

import re
from typing import Any

import msgspec

from middleware.request import without_surrogates

Json = dict[str, Any]
SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading raises for JSON of an unexpected shape."""
PARAGRAPH = "\n\n"
MAX_TOOL_NAME = 64

encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(Json).decode
_UNSAFE_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


def decode(data: bytes) -> Json:
    """Decodes an object, with U+FFFD in place of bad UTF-8 and of lone surrogates."""
    try:
        return _decode_object(data)
    except ValueError:
        return _decode_object(without_surrogates(data.decode(errors="replace").encode()))


def other_fields(item: Json, *known: str) -> Json | None:
    """Returns the fields that are neither `known` nor null, or None if there are none."""
    others = {name: value for name, value in item.items() if name not in known and value is not None}
    return others or None


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def as_text(value: Any) -> str:
    """Makes a string of any value. Some servers give a call's arguments as an object."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return encode(value).decode()


def require_text(value: Any) -> str:
    """Returns `value`, or raises `TypeError` if it is not a string."""
    if not isinstance(value, str):
        raise TypeError
    return value


def content_blocks(content: Any) -> list[Json]:
    """Returns a message's content as a list of blocks, though it be a string or null."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content or []


def safe_name(name: str) -> str:
    """Providers refuse a history with an odd name or id in it, even one that their own model made up."""
    if name.isascii() and name.isidentifier():  # Most are, and this is faster than a search.
        return name
    return _UNSAFE_IN_A_NAME.sub("_", name) or "_"


def safe_tool_name(name: str) -> str:
    return safe_name(name)[:MAX_TOOL_NAME]
