import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gateway.dialects.conversation.base import Assembly, Codec, Json, decode, fit, others, results_in, text_of
from middleware.context import Turn
from middleware.events import Event, ReasoningEvent, TextEvent
from middleware.messages import Image, Message, Opaque, Part, Reasoning, Text, ToolResult, ToolUse
from middleware.tools import Tool

_USUAL_MAX_TOKENS = 16_000
"""This dialect needs a cap."""
_FINISHES: dict[Any, Any] = {
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "refusal": "refusal",
    "pause_turn": "unfinished",
}
_DATA_URL = re.compile(r"(?s)data:([^;,]+)(?:;[^;,]+)*?;base64,(.*)")


class _MessagesAssembly(Assembly):
    def __init__(self, emit: Callable[[Event], None]) -> None:
        super().__init__(emit)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._stop_reason = None

    def take(self, event: Json) -> None:
        if (kind := event.get("type")) == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif kind == "message_delta":
            self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
        elif kind == "content_block_delta":
            for name, value in event["delta"].items():
                if name == "citation":
                    block = self._blocks[event["index"]]
                    block["citations"] = [*(block.get("citations") or ()), value]
                elif name != "type" and isinstance(value, str) and value:
                    self._pieces[event["index"], name].append(value)
                    if name in ("text", "thinking"):
                        self._emit(TextEvent(value) if name == "text" else ReasoningEvent(value))

    def whole(self) -> Json:
        for (index, name), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + text
            else:
                block["input"] = text if block["type"] == "tool_use" else decode(text.encode())
        return {"content": list(self._blocks.values()), "stop_reason": self._stop_reason}


class MessagesCodec(Codec):
    name = "messages"
    assembly = _MessagesAssembly
    headers = {**Codec.headers, "anthropic-version": "2023-06-01"}  # noqa: RUF012

    def reply(self, whole: Json) -> Message:
        parts: list[Part] = []
        for block in whole["content"]:
            if block["type"] == "text":
                parts.append(Text(text_of(block["text"]), others(block, "type", "text")))
            elif block["type"] == "tool_use":
                call_id, name, arguments = (text_of(block.get(each)) for each in ("id", "name", "input"))
                parts.append(ToolUse(call_id, name, arguments, others(block, "type", "id", "name", "input")))
            elif block["type"] in ("thinking", "redacted_thinking"):
                parts.append(Reasoning(text_of(block.get("thinking")), block))
            else:
                parts.append(Opaque(block))
        return Message("assistant", tuple(parts), self.name, _FINISHES.get(whole.get("stop_reason"), ""))

    def _fields(self, turn: Turn, output_ceiling: int) -> Json:
        return {
            "max_tokens": min(output_ceiling, _USUAL_MAX_TOKENS),
            "system": turn.instructions or None,
            "messages": self._history(turn.messages),
        }

    def items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            return [{"role": "user", "content": [_result(*each) for each in results_in(message)]}]
        blocks: list[Json] = []
        for part in message.parts:
            if isinstance(part, Text) and part.text.strip():
                blocks.append({"type": "text", "text": part.text} | self._extra(message, part))
            elif isinstance(part, Image):
                blocks.append(_image(part))
            elif isinstance(part, ToolUse):
                use = {
                    "type": "tool_use",
                    "id": fit(part.id),
                    "name": fit(part.name)[:64],
                    "input": part.parsed() or {},
                }
                blocks.append(use | self._extra(message, part))
            elif isinstance(part, Reasoning | Opaque) and message.dialect == self.name:
                blocks.append(part.source)
        return [{"role": message.role, "content": blocks}] if blocks else []

    def _tool(self, tool: Tool) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _result(result: ToolResult, images: list[Image]) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": fit(result.id), "content": result.content}
    if images:
        said = [{"type": "text", "text": result.content}] if result.content.strip() else []
        block["content"] = [*said, *map(_image, images)]
    return block | {"is_error": True} if result.is_error else block


def _image(image: Image) -> Json:
    if inline := _DATA_URL.fullmatch(image.url):
        return {"type": "image", "source": {"type": "base64", "media_type": inline[1], "data": inline[2]}}
    return {"type": "image", "source": {"type": "url", "url": image.url}}
