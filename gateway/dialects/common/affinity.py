"""The affinity key: what tells one conversation from another, and stays the same as it grows."""

from collections.abc import Callable
from typing import Any

import msgspec

from gateway.dialects.common.meter import NOTHING
from middleware.request import without_surrogates


class _Item(msgspec.Struct, gc=False):
    role: Any = None
    content: msgspec.Raw = NOTHING


_decode_history = msgspec.json.Decoder(str | list[_Item]).decode


def opening_texts(system: bytes | None, history: bytes | None) -> list[Any]:
    """Returns the texts up to the user's first message, given those two fields as JSON.

    It takes nothing else of those messages, since cache marks move. It is empty for an odd shape.
    """
    try:
        contents = _opening_contents(system or b'""', history or b"[]")
    except (msgspec.DecodeError, RecursionError):
        return []
    texts: list[Any] = []
    for content in contents:
        blocks = content if isinstance(content, list) else [content]
        texts += filter(None, map(_text_of, blocks))
    return texts


def _opening_contents(system: bytes, history: bytes) -> list[Any]:
    items = _leniently(_decode_history, history)
    contents = [_leniently(msgspec.json.decode, system)]
    if isinstance(items, str):
        return [*contents, items]
    for item in items:
        contents.append(_leniently(msgspec.json.decode, bytes(item.content) or b'""'))
        if item.role == "user":
            break
    return contents


def _text_of(block: Any) -> Any:
    if not isinstance(block, dict):
        return block
    return block.get("text") or block.get("image_url") or block.get("source")


def _leniently(decode: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return decode(data)
    except msgspec.DecodeError:
        return decode(without_surrogates(data))
