from collections.abc import Callable
from typing import Any

import msgspec

from gateway.dialects import sse
from gateway.dialects.conversation.base import Json, fit, text_of
from gateway.dialects.translation.reply import (
    Block,
    Blocks,
    Finish,
    Kind,
    Outcome,
    Reader,
    Unreadable,
    Writer,
)
from middleware.messages import ToolUse

_FINISHES: dict[Any, Finish] = {
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "refusal": "refusal",
    "schema_enforcement_failed": "refusal",
}
_PIECES: dict[str, Kind] = {"text": "text", "thinking": "thought", "partial_json": "call"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "refusal": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReader(Reader):
    def __init__(self, blocks: Blocks) -> None:
        super().__init__(blocks)
        self._calls: set[Any] = set()

    def event(self, event: Json) -> None:
        kind, index = event.get("type"), event.get("index")
        if kind == "content_block_delta":
            self._more(index, event["delta"])
        elif kind == "content_block_start":
            self._start(index, event["content_block"])
        elif kind == "content_block_stop":
            self._blocks.end(index)
        elif kind == "message_start":
            self._note(event["message"])
        elif kind == "message_delta":
            self._note(event)
            self._outcome.finish = _FINISHES.get(event["delta"].get("stop_reason"), self._outcome.finish)

    def whole(self, reply: Json) -> None:
        self._note(reply)
        self._outcome.finish = _FINISHES.get(reply.get("stop_reason"), "")
        for index, block in enumerate(reply["content"]):
            self._start(index, block)

    def _start(self, index: Any, block: Json) -> None:
        if block["type"] == "tool_use":
            self._calls.add(index)
            self._blocks.name_call(index, block.get("id"), block["name"])
            self._blocks.add(index, "call", text_of(block.get("input") or None))
        elif block["type"] == "redacted_thinking":
            self._blocks.get(index, "thought").signed = "redacted", text_of(block["data"])
        elif block["type"] in ("text", "thinking"):
            self._more(index, block)

    def _more(self, index: Any, piece: Json) -> None:
        for name, value in piece.items():
            if (kind := _PIECES.get(name)) and (kind != "call" or index in self._calls):
                self._blocks.add(index, kind, value)
            elif name == "signature":
                block = self._blocks.get(index, "thought")
                block.signed = "signature", (block.signed[1] if block.signed else "") + text_of(value)


class MessagesWriter(Writer):
    def __init__(self, outcome: Outcome, asked: Json, emit: Callable[[bytes], None]) -> None:
        super().__init__(outcome, asked, emit)
        # A client that didn't ask for thinking may well read only the first block.
        self.shows_empty_thoughts = (asked.get("thinking") or {}).get("type") not in (None, "disabled")

    def whole(self) -> Json:
        return self._message(
            [self._whole_block(block) for block in self._outcome.blocks], self._stop_reason()
        )

    def begin(self) -> None:
        self._event("message_start", message=self._message([], None))

    def open(self, block: Block) -> None:
        self._event("content_block_start", index=block.index, content_block=_block(block, "", "", {}))

    def more(self, block: Block, text: str) -> None:
        kind, name = _DELTAS[block.kind]
        self._event("content_block_delta", index=block.index, delta={"type": kind, name: text})

    def close(self, block: Block) -> None:
        if block.kind == "thought":
            delta = {"type": "signature_delta", "signature": block.seal}
            self._event("content_block_delta", index=block.index, delta=delta)
        self._event("content_block_stop", index=block.index)

    def end(self) -> None:
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        self._event("message_delta", delta=delta, usage=self._usage())
        self._event("message_stop")

    def _whole_block(self, block: Block) -> Json:
        if block.kind != "call" or ToolUse("", "", block.text).parsed() is not None:
            return _block(block, block.text, block.seal, msgspec.Raw(block.text))
        if not self._outcome.finish:  # an empty object in their place would be acted on
            raise Unreadable("made a tool call whose arguments are not a JSON object")
        return _block(block, "", "", {})

    def _stop_reason(self) -> str:
        outcome = self._outcome
        if any(block.kind == "refusal" for block in outcome.blocks):
            return "refusal"
        return outcome.finish or ("tool_use" if outcome.has_calls else "end_turn")

    def _message(self, content: list[Json], stop_reason: str | None) -> Json:
        return {
            "id": f"msg_{self._outcome.id}",
            "type": "message",
            "role": "assistant",
            "model": self._outcome.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage, thinking = self._outcome.usage, self._outcome.reasoning_tokens
        return {
            "input_tokens": usage.input_tokens,
            "cache_read_input_tokens": usage.cache_read_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.output_tokens,
            **({"output_tokens_details": {"thinking_tokens": thinking}} if thinking else {}),
        }

    def _event(self, kind: str, **fields: Any) -> None:
        self._emit(sse.encode({"type": kind, **fields}))


def _block(block: Block, text: str, seal: str, arguments: Any) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": fit(block.id), "name": block.origin.name, "input": arguments}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": seal}
    return {"type": "text", "text": text}
