from collections import defaultdict
from collections.abc import Callable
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
from middleware.messages import Image, Message, Part, Reasoning, Text, ToolUse
from middleware.tools import Tool

_REASONING_TEXT = ("reasoning_content", "reasoning")
_REASONING = (*_REASONING_TEXT, "reasoning_details", "thinking_blocks", "extra_content")
"""OpenAI's own chat has none. These are other servers' fields, which they want back as they gave them."""
_IN_PIECES = ("text", "summary", "thinking", "signature", "data")
_FINISHES: dict[str, Any] = {"length": "max_tokens", "content_filter": "refusal"}


class _ChatAssembly(Assembly):
    def __init__(self, emit: Callable[[Event], None]) -> None:
        super().__init__(emit)
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._fields: Json = {}
        self._calls: list[Json] = []
        self._by_index: dict[Any, Json] = {}
        self._finish = None

    def take(self, event: Json) -> None:
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            delta, self._finish = choice.get("delta") or {}, choice.get("finish_reason") or self._finish
            if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                self._emit(ReasoningEvent(text_of(thought)))
            if said := delta.get("content") or delta.get("refusal"):
                self._emit(TextEvent(_text(said)))
            for name, value in delta.items():
                if not value:
                    continue
                if name == "tool_calls":
                    for piece in value:
                        self._take_call(piece)
                elif name in ("content", "refusal", *_REASONING_TEXT):
                    self._texts[name].append(_text(value))
                elif name in _REASONING:
                    self._take_reasoning(name, value)

    def whole(self) -> Json:
        for call in self._calls:
            call["function"]["arguments"] = "".join(call["function"]["arguments"])
        texts = {name: "".join(pieces) for name, pieces in self._texts.items()}
        message = self._fields | texts | {"tool_calls": self._calls}
        return {"choices": [{"message": message, "finish_reason": self._finish}]}

    def _take_call(self, piece: Json) -> None:
        # Some servers number every call 0, or none; a new id is a new call either way.
        call, function = self._by_index.get(piece.get("index")), piece.get("function") or {}
        if call is None or (
            piece.get("id") and call.get("id") not in (None, piece["id"]) and function.get("name")
        ):
            call = self._by_index[piece.get("index")] = {"function": {"name": "", "arguments": []}}
            self._calls.append(call)
        for name, value in piece.items():
            if value and name not in ("index", "function"):
                call.setdefault(name, value)
        call["function"]["name"] = call["function"]["name"] or function.get("name")
        call["function"]["arguments"].append(text_of(function.get("arguments")))

    def _take_reasoning(self, name: str, value: Any) -> None:
        if not isinstance(value, list):
            self._fields[name] = value
            return
        items = self._fields.setdefault(name, [])
        for piece in value:
            last = items[-1] if items else {}
            goes_on = last and all(last.get(key) == piece.get(key) for key in ("type", "index"))
            if not goes_on or last.get("signature") or "data" in piece:
                items.append(dict(piece))
                continue
            for key, more in piece.items():
                last[key] = (last.get(key) or "") + (more or "") if key in _IN_PIECES else more


class ChatCodec(Codec):
    name = "chat"
    assembly = _ChatAssembly

    def reply(self, whole: Json) -> Message:
        choice = whole["choices"][0]
        message = choice["message"]
        parts: list[Part] = []
        if source := {name: message[name] for name in _REASONING if message.get(name)}:
            parts.append(
                Reasoning(text_of(source.get("reasoning_content") or source.get("reasoning")), source)
            )
        if text := message.get("content") or message.get("refusal"):
            parts.append(Text(_text(text)))
        for call in message.get("tool_calls") or ():
            function, extra = call["function"], others(call, "id", "type", "function", "index")
            name, arguments = text_of(function.get("name")), text_of(function.get("arguments"))
            parts.append(ToolUse(text_of(call.get("id")), name, arguments, extra))
        finish = "content_filter" if message.get("refusal") else choice.get("finish_reason")
        return Message("assistant", tuple(parts), self.name, _FINISHES.get(finish, ""))

    def _fields(self, turn: Turn, output_ceiling: int) -> Json:
        system = [{"role": "system", "content": turn.instructions}] if turn.instructions else []
        return {"messages": self._history(turn.messages, system)}

    def items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            return _results(message)
        item: Json = {"role": message.role, "content": message.text}
        for part in message.parts:
            if isinstance(part, Image):
                if not isinstance(item["content"], list):
                    item["content"] = [
                        _block(each) for each in message.parts if isinstance(each, Text | Image)
                    ]
            elif isinstance(part, Reasoning) and message.dialect == self.name:
                item |= part.source
            elif isinstance(part, ToolUse):
                arguments = valid_arguments(part)
                call = {
                    "id": part.id,
                    "type": "function",
                    "function": {"name": fit(part.name)[:64], "arguments": arguments},
                }
                item.setdefault("tool_calls", []).append(call | self._extra(message, part))
                item["content"] = item["content"] or None
        return [item]

    def _tool(self, tool: Tool) -> Json:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return {"type": "function", "function": function}


def _results(message: Message) -> list[Json]:
    items: list[Json] = []
    shown: list[Json] = []
    for result, images in results_in(message):
        text = result.marked or ("(An image, which follows.)" if images else "")
        items.append({"role": "tool", "tool_call_id": result.id, "content": text})
        if images:  # which only a user's message can have
            shown += [_block(Text(f"From the result of the call {result.id}:")), *map(_block, images)]
    return [*items, {"role": "user", "content": shown}] if shown else items


def _block(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {
        "type": "image_url",
        "image_url": {"url": part.url} | ({"detail": part.detail} if part.detail else {}),
    }


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(text_of(part.get("text")) for part in content)
    return text_of(content)
