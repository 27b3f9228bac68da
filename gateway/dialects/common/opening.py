"""Tells the events that only open a stream from those that have some of the reply.

It is asked only until a stream has begun. An event of the reply that it doesn't know counts as content,
and one that a server adds under a name of its own, such as a notice of its rate limits, does not.
"""

from typing import Any, NamedTuple

from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode
from gateway.dialects.profiles.replies import is_failure

_ANNOUNCEMENTS = ("response.created", "response.queued", "response.in_progress", "response.metadata")
_FIELD_WITH_CONTENT = {
    "content_block_start": "content_block",
    "content_block_delta": "delta",
    "response.output_item.added": "item",
    "response.content_part.added": "part",
    "response.reasoning_summary_part.added": "part",
    "response.output_item.done": "item",
    "response.content_part.done": "part",
    "response.reasoning_summary_part.done": "part",
}
_PREFIXES_OF_THE_REPLY = ("response.", "message", "content_block")
_LABELS = ("type", "role", "id", "status", "phase", "name", "namespace", "call_id", "caller")
"""The fields that say what is coming, and are none of it."""
_SEALED = ("encrypted_content", "signature")
"""These only vouch for reasoning, and nobody can read them."""
_KINDS_THAT_BEGIN_EMPTY = (
    *(None, "text", "thinking", "tool_use", "text_delta", "thinking_delta", "input_json_delta"),
    "signature_delta",
    *("message", "reasoning", "function_call", "custom_tool_call"),
    *("output_text", "refusal", "summary_text", "reasoning_text"),
)
"""Any other, such as a tool that the provider runs, shows that work is being done."""


class Glance(NamedTuple):
    """What one event amounts to."""

    has_content: bool
    failure: str = ""
    """The finish reason, if the event has one that means failure."""


def glance_at(data: bytes) -> Glance:
    """Reads the data of one event, in any conversation dialect. A normal end counts as content."""
    try:
        event = decode(data)
        return _chat_chunk(event) if "choices" in event else _typed_event(event)
    except SHAPE_ERRORS:
        return Glance(has_content=True)


def _chat_chunk(chunk: Json) -> Glance:
    choices = chunk["choices"] or ()
    for choice in choices:
        if choice.get("text") or not _is_empty(choice.get("delta") or {}):
            return Glance(has_content=True)
    for choice in choices:
        if choice.get("error"):
            return _ending("error")
        if choice.get("finish_reason"):
            return _ending(choice["finish_reason"])
    return Glance(has_content=False)


def _typed_event(event: Json) -> Glance:
    kind = event["type"]
    if kind in _FIELD_WITH_CONTENT:
        return Glance(not _is_empty(event[_FIELD_WITH_CONTENT[kind]]))
    if kind == "message_start":
        return Glance(bool(event["message"].get("content")))
    if kind == "message_delta":
        return _ending(event["delta"].get("stop_reason"))
    if kind in ("response.completed", "response.cancelled"):
        return _ending(event["response"].get("status"))
    if kind == "response.incomplete":
        return _ending((event["response"].get("incomplete_details") or {}).get("reason"))
    if kind.endswith("_text.done"):
        return Glance(bool(event["text"]))
    if kind.endswith(".delta"):
        return Glance(event["delta"] != "")
    if kind in _ANNOUNCEMENTS or kind == "content_block_stop":
        return Glance(has_content=False)
    return Glance(kind.startswith(_PREFIXES_OF_THE_REPLY))


def _ending(reason: Any) -> Glance:
    if is_failure(reason):
        return Glance(has_content=False, failure=str(reason))
    return Glance(has_content=True)


def _is_empty(holder: Json) -> bool:
    if holder.get("type") not in _KINDS_THAT_BEGIN_EMPTY:
        return False
    values = [value for name, value in holder.items() if name not in (*_LABELS, *_SEALED)]
    return all(not value or _has_only_empty_parts(value) for value in values)


def _has_only_empty_parts(value: Any) -> bool:
    return isinstance(value, list) and all("type" in part and _is_empty(part) for part in value)
