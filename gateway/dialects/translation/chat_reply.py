import time
from collections.abc import Callable
from typing import Any

from gateway.dialects import sse
from gateway.dialects.conversation.base import Json, text_of
from gateway.dialects.translation.reply import (
    Block,
    Blocks,
    Finish,
    Kind,
    Outcome,
    Reader,
    Unreadable,
    Writer,
    openai_usage,
)
from gateway.dialects.translation.toolset import free_text_in

_FINISHES: dict[Any, Finish] = {"length": "max_tokens", "content_filter": "refusal"}
_FINISH_REASONS = {finish: reason for reason, finish in _FINISHES.items()}
_FIELDS = {"thought": "reasoning_content", "text": "content", "refusal": "refusal"}


class ChatReader(Reader):
    def __init__(self, blocks: Blocks) -> None:
        super().__init__(blocks)
        self._speaking = ""
        self._calls: dict[Any, tuple[Any, int]] = {}
        """By the provider's index: the id of the latest call there, and our number for it."""
        self._count = 0

    def event(self, event: Json) -> None:
        self._note(event)
        for choice in event.get("choices") or ():
            self._read(choice.get("delta") or {}, choice.get("finish_reason"), streamed=True)

    def whole(self, reply: Json) -> None:
        self._note(reply)
        choice = reply["choices"][0]
        self._read(choice["message"], choice.get("finish_reason"), streamed=False)

    def _read(self, delta: Json, finish: Any, streamed: bool) -> None:
        if thought := delta.get(field := "reasoning_content") or delta.get(field := "reasoning"):
            self._say("thought", thought)
            self._blocks.get("thought", "thought").signed = field, ""
        if isinstance(content := delta.get("content"), list):
            content = "".join(text_of(part.get("text")) for part in content)
        self._say("text", content)
        self._say("refusal", delta.get("refusal"))
        for place, piece in enumerate(delta.get("tool_calls") or ()):
            self._call(piece.get("index") if streamed else place, piece)
        self._blocks.end_call_if_whole()
        if finish == "error":
            raise Unreadable("ended its reply with an error")
        if finish:
            self._outcome.finish = _FINISHES.get(finish, "")

    def _say(self, kind: Kind, text: Any) -> None:
        if text:
            if kind != self._speaking:
                self._blocks.end(self._speaking)
                self._speaking = kind
            self._blocks.add(kind, kind, text)

    def _call(self, index: Any, piece: Json) -> None:
        self._blocks.end(self._speaking)
        call_id, function, known = piece.get("id"), piece.get("function") or {}, self._calls.get(index)
        # Some servers number every call 0, or none; a new id is a new call either way.
        if known is None or (call_id and known[0] and call_id != known[0] and function.get("name")):
            self._count += 1
            known = None, self._count
        self._calls[index] = known[0] or call_id, known[1]
        self._blocks.name_call(known[1], call_id, function.get("name"))
        self._blocks.add(known[1], "call", text_of(function.get("arguments")))


class ChatWriter(Writer):
    def __init__(self, outcome: Outcome, asked: Json, emit: Callable[[bytes], None]) -> None:
        super().__init__(outcome, asked, emit)
        self._with_usage = bool((asked.get("stream_options") or {}).get("include_usage"))
        self._created = int(time.time())
        self._calls = self._thoughts = 0

    def whole(self) -> Json:
        blocks = self._outcome.blocks
        message: Json = {
            "role": "assistant",
            "content": None if self._outcome.blocks else "",
            "refusal": None,
        }
        for kind, name in _FIELDS.items():
            if text := "".join([block.text for block in blocks if block.kind == kind]):
                message[name] = text
        if thoughts := [block for block in blocks if block.kind == "thought"]:
            message["reasoning_details"] = [*map(_detail, thoughts, range(len(thoughts)))]
        if calls := [_call(block, block.text) for block in blocks if block.kind == "call"]:
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason()}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def begin(self) -> None:
        self._delta({"role": "assistant"})

    def open(self, block: Block) -> None:
        if block.kind == "call" and block.origin.kind == "function":
            self._delta({"tool_calls": [{"index": self._calls} | _call(block, "")]})

    def more(self, block: Block, text: str) -> None:
        if block.kind != "call":
            self._delta({_FIELDS[block.kind]: text})
        elif block.origin.kind == "function":
            self._delta({"tool_calls": [{"index": self._calls, "function": {"arguments": text}}]})

    def close(self, block: Block) -> None:
        if block.kind == "thought":
            self._delta({"reasoning_details": [_detail(block, self._thoughts)]})
            self._thoughts += 1
        elif block.kind == "call":
            if block.origin.kind != "function":
                self._delta({"tool_calls": [{"index": self._calls} | _call(block, block.text)]})
            self._calls += 1

    def end(self) -> None:
        self._delta({} if self._outcome.blocks else {"content": ""}, self._finish_reason())
        if self._with_usage:
            self._chunk(choices=[], usage=self._usage())
        self._emit(b"data: [DONE]\n\n")

    def _finish_reason(self) -> str:
        return _FINISH_REASONS.get(self._outcome.finish) or (
            "tool_calls" if self._outcome.has_calls else "stop"
        )

    def _usage(self) -> Json:
        return openai_usage(self._outcome, "prompt", "completion")

    def _head(self, kind: str) -> Json:
        outcome = self._outcome
        return {
            "id": f"chatcmpl-{outcome.id}",
            "object": kind,
            "created": self._created,
            "model": outcome.model,
        }

    def _delta(self, delta: Json, finish: str | None = None) -> None:
        self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, **fields: Any) -> None:
        self._emit(sse.encode(self._head("chat.completion.chunk") | fields, named=False))


def _detail(thought: Block, index: int) -> Json:
    """In OpenRouter's form, which many clients know to send back."""
    return {"type": "reasoning.encrypted", "data": thought.seal, "index": index}


def _call(block: Block, arguments: str) -> Json:
    name, _, kind = block.origin
    given = {"input": free_text_in(arguments)} if kind == "custom" else {"arguments": arguments}
    return {"id": block.id, "type": kind, kind: {"name": name, **given}}
