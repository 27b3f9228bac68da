from collections.abc import Callable, Sequence
from typing import Any

from gateway.dialects.conversation.base import (
    Assembly,
    Codec,
    Json,
    fit,
    others,
    results_in,
    text_of,
    valid_arguments,
)
from middleware.context import Turn
from middleware.events import Event, ReasoningEvent, TextEvent
from middleware.messages import Image, Message, Opaque, Part, Reasoning, Text, ToolUse
from middleware.tools import Tool

_DELTAS: dict[str, Callable[[str], Event]] = {
    "response.output_text.delta": TextEvent,
    "response.refusal.delta": TextEvent,
    "response.reasoning_summary_text.delta": ReasoningEvent,
    "response.reasoning_text.delta": ReasoningEvent,
}
_FINISHES: dict[Any, Any] = {None: "", "content_filter": "refusal"}


class _ResponsesAssembly(Assembly):
    def __init__(self, emit: Callable[[Event], None]) -> None:
        super().__init__(emit)
        self._items: list[Json] = []
        self._response: Json = {}

    def take(self, event: Json) -> None:
        if (kind := event.get("type")) in _DELTAS:
            self._emit(_DELTAS[kind](text_of(event["delta"])))
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self._response = event["response"]

    def whole(self) -> Json:
        """It is an item's own last event that is promised to have all of its encrypted reasoning."""
        listed = self._response.get("output") or ()
        return self._response | {"output": self._items if len(self._items) >= len(listed) else listed}


class ResponsesCodec(Codec):
    name = "responses"
    assembly = _ResponsesAssembly

    def reply(self, whole: Json) -> Message:
        parts: list[Part] = []
        reason = (whole.get("incomplete_details") or {}).get("reason")
        for item in whole["output"]:
            if item["type"] == "message":
                text = "".join(text_of(each.get("text") or each.get("refusal")) for each in item["content"])
                parts.append(Text(text, others(item, "type", "role", "content")))
                reason = "content_filter" if any(each.get("refusal") for each in item["content"]) else reason
            elif item["type"] == "function_call":
                names = ("call_id", "name", "arguments")
                call_id, name, arguments = (text_of(item.get(each)) for each in names)
                parts.append(ToolUse(call_id, name, arguments, others(item, "type", *names)))
            elif item["type"] == "reasoning":
                shown = item.get("summary") or item.get("content") or ()
                parts.append(Reasoning("\n\n".join(text_of(each.get("text")) for each in shown), item))
            else:
                parts.append(Opaque(item))
        return Message("assistant", tuple(parts), self.name, _FINISHES.get(reason, "max_tokens"))

    def _fields(self, turn: Turn, output_ceiling: int) -> Json:
        # The session has the history. Reasoning comes back encrypted without being asked for.
        return {
            "store": False,
            "instructions": turn.instructions or None,
            "input": self._history(turn.messages),
        }

    def items(self, message: Message) -> list[Json]:
        if message.role == "user":
            return [{"role": "user", "content": _content(message.parts)}]
        if message.role == "tool":
            return [
                {
                    "type": "function_call_output",
                    "call_id": each.id,
                    "output": _content([Text(each.marked), *images]),
                }
                for each, images in results_in(message)
            ]
        items: list[Json] = []
        for part in message.parts:
            if isinstance(part, ToolUse):
                arguments = valid_arguments(part)
                call = {
                    "type": "function_call",
                    "call_id": part.id,
                    "name": fit(part.name)[:64],
                    "arguments": arguments,
                }
                items.append(call | self._extra(message, part))
            elif isinstance(part, Text):
                said = [{"type": "output_text", "text": part.text, "annotations": []}]
                items.append(
                    {"type": "message", "role": "assistant", "content": said} | self._extra(message, part)
                )
            elif isinstance(part, Reasoning | Opaque) and message.dialect == self.name:
                items.append(part.source)
        # OpenAI refuses reasoning without the item that it led to, as a reply that was cut off leaves it.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _tool(self, tool: Tool) -> Json:
        # Here `strict` is on unless it is turned off, and it takes only a part of JSON Schema.
        described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return {"type": "function", **described, "strict": False}


def _content(parts: Sequence[Part]) -> str | list[Json]:
    if not any(isinstance(part, Image) for part in parts):
        return "".join([part.text for part in parts if isinstance(part, Text)])
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, Image):
            blocks.append({"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"})
        elif isinstance(part, Text) and part.text:
            blocks.append({"type": "input_text", "text": part.text})
    return blocks
