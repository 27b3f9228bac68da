"""What tells one conversation from another, and stays the same as it grows."""

from contextlib import suppress
from typing import Any

import msgspec

from gateway.dialects.meter import NOTHING
from middleware import Request
from middleware.request import without_surrogates


class _Item(msgspec.Struct, gc=False):
    role: Any = None
    content: msgspec.Raw = NOTHING


_items = msgspec.json.Decoder(str | list[_Item]).decode


def affinity_key(request: Request) -> list[Any]:
    """The texts up to the user's first. Nothing else of those messages, since cache marks move."""
    with suppress(msgspec.DecodeError, RecursionError):
        raw = request.raw("messages") or request.raw("input") or b"[]"
        items = _leniently(_items, raw)
        contents = [
            _leniently(msgspec.json.decode, request.raw("system") or request.raw("instructions") or b'""')
        ]
        for item in [_Item("user", msgspec.Raw(raw))] if isinstance(items, str) else items:
            contents.append(_leniently(msgspec.json.decode, bytes(item.content) or b'""'))
            if item.role == "user":
                break
        blocks = (block for each in contents for block in (each if isinstance(each, list) else [each]))
        return [text for block in blocks if (text := _text_of(block))]
    return []


def _text_of(block: Any) -> Any:
    return (
        block.get("text") or block.get("image_url") or block.get("source")
        if isinstance(block, dict)
        else block
    )


def _leniently(decode: Any, data: bytes) -> Any:
    try:
        return decode(data)
    except msgspec.DecodeError:
        return decode(without_surrogates(data))
