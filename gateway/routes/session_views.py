"""Sessions and memories as their routes show them. The field names are public."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from middleware.agents import TurnResult
from middleware.errors import invalid
from middleware.messages import Message, Reasoning, ToolResult, ToolUse
from middleware.store.sessions import Fact, SessionInfo, Stored, is_session_id
from middleware.transcript import Transcript

_CURSOR = re.compile(r"([0-9]{1,15})-((?:[2-7][0-9a-f])+)")
"""When a page's last session was created, and its id, which is ASCII, in hexadecimal."""


def result_of(result: TurnResult) -> dict[str, Any]:
    view: dict[str, Any] = {
        "session": result.session,
        "status": result.status,
        "output": result.output,
        "stop_reason": result.stop_reason,
        "usage": result.usage,
        "pending": result.pending,
    }
    if result.error is not None:
        view["error"] = result.error
    return view


def summary(info: SessionInfo) -> dict[str, Any]:
    return {
        "session": info.id,
        "agent": info.agent,
        "user": info.user or None,
        "status": info.status,
        "created": _time(info.created),
        "updated": _time(info.updated),
    }


def whole(stored: Stored) -> dict[str, Any]:
    """A session with its transcript, which includes the results so far of a step that is under way."""
    transcript = Transcript(stored=stored.chunks)
    messages = list(transcript.messages)
    if transcript.open_calls:
        messages.append(Message("tool", tuple(transcript.results())))
    items = []
    for message in messages:
        if message.role == "tool":
            items += [_result_item(part) for part in message.parts if isinstance(part, ToolResult)]
        else:
            items.append(_message_item(message))
    pending = transcript.result.pending if transcript.result else ()
    return summary(stored.info) | {"pending": pending, "transcript": items}


def listing(page: Sequence[SessionInfo], limit: int) -> dict[str, Any]:
    """`page` has one session more than `limit` if there is a next page."""
    cursor = None
    if len(page) > limit:
        last = page[limit - 1]
        cursor = f"{last.created}-{last.id.encode().hex()}"
    return {"sessions": [summary(info) for info in page[:limit]], "next": cursor}


def read_cursor(text: str | None) -> tuple[int, str] | None:
    if text is None:
        return None
    found = _CURSOR.fullmatch(text)
    if found is not None:
        session = bytes.fromhex(found[2]).decode()
        if is_session_id(session):
            return int(found[1]), session
    raise invalid("`after` is the `next` of the page before.")


def memories(facts: Sequence[Fact]) -> dict[str, Any]:
    return {
        "memories": [{"id": fact.id, "text": fact.text, "created": _time(fact.created)} for fact in facts]
    }


def _message_item(message: Message) -> dict[str, Any]:
    item: dict[str, Any] = {"role": message.role, "content": message.text}
    thoughts = [part.text for part in message.parts if isinstance(part, Reasoning) and part.text]
    if thoughts:
        item["reasoning"] = "\n\n".join(thoughts)
    if message.calls:
        item["tool_calls"] = [_call_item(call) for call in message.calls]
    return item


def _call_item(call: ToolUse) -> dict[str, Any]:
    parsed = call.parsed()
    return {"id": call.id, "tool": call.name, "arguments": call.arguments if parsed is None else parsed}


def _result_item(result: ToolResult) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": result.id, "content": result.content, "is_error": result.is_error}


def _time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
