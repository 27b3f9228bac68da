"""Carries a provider's reasoning through a client of another dialect and back.

An envelope stands where the client's dialect has its own signature. Clients keep envelopes in their
histories, so this is a stored format: `MARK`, then a kind, a length and the provider's data, with dots
between them. It has none of the reasoning's text, which guardrails must be able to read.
"""

from collections.abc import Container
from typing import Any, NamedTuple

from gateway.dialects.common.compaction import summary_in
from gateway.dialects.common.json_values import Json, decode, encode

MARK = "SCALLION_SEALED_REASONING_VERSION_1."
"""Long and in capitals, which lets a search of a large body skip most of it."""
_CHAT_FIELDS = ("reasoning_content", "reasoning_details")


class Signature(NamedTuple):
    """What a provider needs, besides the text, to take its reasoning back."""

    kind: str
    """Set by a dialect's reply reader, and known to its request writer. No two dialects share one."""
    data: str = ""


UNSIGNED = Signature("none")


def wrap(signature: Signature, length: int) -> str:
    """Returns an envelope. It has the text's `length`, since chat has one field for all reasoning."""
    return f"{MARK}{signature.kind}.{length}.{signature.data}"


def unwrap(value: Any) -> Signature | None:
    """Returns the signature in an envelope, or None if `value` is no envelope."""
    if not _is_envelope(value):
        return None
    _, kind, _, data = value.split(".", 3)
    return Signature(kind, data)


def text_length(value: Any) -> int:
    """Returns the length of the text that an envelope goes with, or 0 if `value` is no envelope."""
    return int(value.split(".", 3)[2]) if _is_envelope(value) else 0


def without_foreign_reasoning(history: bytes, foreign_ids: Container[str]) -> bytes | None:
    """Takes out of a history what a target of the client's own dialect would refuse.

    That is reasoning in an envelope, and the items of another account. Returns None if there is neither.
    """
    items = decode(b'{"items":%b}' % history)["items"]
    if not isinstance(items, list):
        return None
    kept = []
    for item in items:
        cleared = _cleared(item, foreign_ids) if isinstance(item, dict) else item
        if cleared:
            kept.append(cleared)
    return None if kept == items else encode(kept)


def _cleared(item: Json, foreign_ids: Container[str]) -> Json | None:
    """Looks in each place where a reply writer puts envelopes. Returns None if nothing is left."""
    summary = summary_in(item.get("encrypted_content"))
    if summary is not None:  # It stands for all the history before it.
        return {"role": "user", "content": summary}
    if _is_envelope(item.get("encrypted_content")):
        return None
    if item.get("type") == "reasoning" and item.get("id") in foreign_ids:
        return None
    details = item.get("reasoning_details")
    if isinstance(details, list) and any(_has_envelope(detail, "data") for detail in details):
        return {name: value for name, value in item.items() if name not in _CHAT_FIELDS}
    content = item.get("content")
    if isinstance(content, list) and content:
        blocks = [block for block in content if not _has_envelope(block, "signature")]
        return item | {"content": blocks} if blocks else None
    return item


def _has_envelope(entry: Any, name: str) -> bool:
    return isinstance(entry, dict) and _is_envelope(entry.get(name))


def _is_envelope(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARK)
