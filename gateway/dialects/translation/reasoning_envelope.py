"""Carries a provider's reasoning through a client of another dialect and back.

A seal stands where the client's dialect has its own signature. Clients keep seals in their histories, so
this is a stored format. It has none of the reasoning's text, which guardrails must be able to read.
"""

from collections.abc import Container
from typing import Any

from gateway.dialects.conversation.base import Json, decode, encode

MARK = "SCALLION_SEALED_REASONING_VERSION_1."
"""Long and in capitals, which lets a search of a large body skip most of it."""
_DIALECT_OF = {
    "signature": "messages",
    "redacted": "messages",
    "encrypted": "responses",
    "reasoning_content": "chat",
    "reasoning": "chat",
}
_CHAT_FIELDS = ("reasoning_content", "reasoning_details")


def seal(kind: str, opaque: str, length: int) -> str:
    """`length` is the text's, since chat has one field for all of a reply's reasoning."""
    return f"{MARK}{kind}.{length}.{opaque}"


def is_seal(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARK)


def length_in(sealed: str) -> int:
    return int(sealed.split(".", 3)[2])


def source_of(sealed: Any, text: str, dialect: str) -> Json | None:
    if not is_seal(sealed):
        return None
    _, kind, _, opaque = sealed.split(".", 3)
    if _DIALECT_OF.get(kind) != dialect:
        return None
    if kind == "signature":
        return {"type": "thinking", "thinking": text, "signature": opaque}
    if kind == "redacted":
        return {"type": "redacted_thinking", "data": opaque}
    if kind == "encrypted":  # without its id, which would refer to something that the provider keeps
        summary = [{"type": "summary_text", "text": text}] if text else []
        return {"type": "reasoning", "summary": summary, "encrypted_content": opaque} if opaque else None
    return {kind: text}


def without_foreign_reasoning(history: bytes, ids: Container[str]) -> bytes | None:
    """A direct target would refuse a seal, or another account's items. None if there is neither."""
    items = decode(b'{"items":%b}' % history)["items"]
    if not isinstance(items, list):
        return None
    kept = [each for item in items if (each := _cleared(item, ids) if isinstance(item, dict) else item)]
    return None if kept == items else encode(kept)


def _cleared(item: Json, ids: Container[str]) -> Json | None:
    if is_seal(item.get("encrypted_content")) or (item.get("type") == "reasoning" and item.get("id") in ids):
        return None
    if _has_seal(item.get("reasoning_details"), "data"):
        return {name: value for name, value in item.items() if name not in _CHAT_FIELDS}
    if _has_seal(content := item.get("content"), "signature"):
        blocks = [block for block in content or () if not _has_seal([block], "signature")]
        return item | {"content": blocks} if blocks else None
    return item


def _has_seal(entries: Any, name: str) -> bool:
    return isinstance(entries, list) and any(
        isinstance(each, dict) and is_seal(each.get(name)) for each in entries
    )
