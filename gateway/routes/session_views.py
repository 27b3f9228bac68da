"""Sessions and memories as their routes show them."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from middleware.agents import TurnResult
from middleware.errors import invalid
from middleware.messages import Message, Reasoning, ToolResult
from middleware.store.sessions import Fact, SessionInfo, Stored, is_session_id
from middleware.transcript import Transcript


def result_of(result: TurnResult) -> dict[str, Any]:
    names = (
        "session",
        "status",
        "output",
        "stop_reason",
        "usage",
        "pending",
        *(("error",) if result.error else ()),
    )
    return {name: getattr(result, name) for name in names}


def summary(info: SessionInfo) -> dict[str, Any]:
    times = {"created": _time(info.created), "updated": _time(info.updated)}
    return {
        "session": info.id,
        "agent": info.agent,
        "user": info.user or None,
        "status": info.status,
        **times,
    }


def whole(stored: Stored) -> dict[str, Any]:
    transcript = Transcript(stored=stored.chunks)
    under_way = [Message("tool", tuple(transcript.results()))] if transcript.open_calls else []
    return summary(stored.info) | {
        "pending": transcript.result.pending if transcript.result else (),
        "transcript": [item for message in (*transcript.messages, *under_way) for item in _items(message)],
    }


def listing(page: Sequence[SessionInfo], limit: int) -> dict[str, Any]:
    last = page[limit - 1] if len(page) > limit else None
    return {
        "sessions": [*map(summary, page[:limit])],
        "next": last and f"{last.created}-{last.id.encode().hex()}",
    }


def read_cursor(text: str | None) -> tuple[int, str] | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,15})-((?:[2-7][0-9a-f])+)", text)
    if found is None or not is_session_id(name := bytes.fromhex(found[2]).decode()):
        raise invalid("`after` is the `next` of the page before.")
    return int(found[1]), name


def memories(facts: Sequence[Fact]) -> dict[str, Any]:
    return {
        "memories": [{"id": fact.id, "text": fact.text, "created": _time(fact.created)} for fact in facts]
    }


def _items(message: Message) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        for part in message.parts:
            if isinstance(part, ToolResult):
                yield {
                    "role": "tool",
                    "tool_call_id": part.id,
                    "content": part.content,
                    "is_error": part.is_error,
                }
        return
    item: dict[str, Any] = {"role": message.role, "content": message.text}
    if reasoning := "\n\n".join(
        part.text for part in message.parts if isinstance(part, Reasoning) and part.text
    ):
        item["reasoning"] = reasoning
    for call in message.calls:
        arguments = call.arguments if (parsed := call.parsed()) is None else parsed
        item.setdefault("tool_calls", []).append({"id": call.id, "tool": call.name, "arguments": arguments})
    yield item


def _time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
