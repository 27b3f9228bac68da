"""Reads a chat completion, whole or in chunks. A whole message is read as one large delta."""

from typing import Any

from gateway.dialects.chat import reasoning_details
from gateway.dialects.chat.call_numbers import CallNumbers
from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, as_text, other_fields
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.reply import Block, BlockKind, Misshapen, ModelReply, Unreadable
from gateway.dialects.common.reply_reader import ReplyReader
from middleware.messages import Part, Reasoning, Text, ToolUse

_REASONING_TEXT_FIELDS = ("reasoning_content", "reasoning")
_REASONING_FIELDS = (*_REASONING_TEXT_FIELDS, "reasoning_details", "thinking_blocks", "extra_content")
"""OpenAI's own chat has none. These are other servers' fields, which they want back as they gave them."""
_CALL_FIELDS = frozenset(("id", "type", "function", "index"))


class ChatReplyReader(ReplyReader):
    """Chat has no blocks, so one begins wherever the kind of delta changes."""

    dialect = "chat"

    def __init__(self, reply: ModelReply, choices: int = 1) -> None:
        super().__init__(reply, choices)
        self._streamed = False
        self._promises_a_call = False
        self._speaking: Block | None = None
        """The text, refusal or reasoning that the next piece of its kind continues."""
        self._call_numbers = CallNumbers()
        self._calls: list[Block] = []
        self._reasoning_pieces: dict[str, list[Any]] = {}
        """The values that each field of reasoning has had."""
        self._details: list[list[Json]] = []
        """The `reasoning_details` that have come since the block that is speaking began."""

    def finish(self) -> None:
        super().finish()
        if self._promises_a_call and not self._calls and not self._reply.text_of("text"):
            raise Unreadable("ended its reply for a tool call, and sent none")
        try:
            self._stop_speaking()
        except SHAPE_ERRORS:
            raise Misshapen from None

    def _event(self, event: Json) -> None:
        self._read_summary(event)
        for choice in event.get("choices") or ():
            if self._choices == 1 or not choice.get("index"):
                self._streamed = True
                self._read_choice(choice, choice.get("delta") or {})
        # Some servers never give a reason. Their usage says that the reply is over.
        if self._streamed and event.get("usage"):
            self._complete = True

    def _whole(self, body: Json) -> None:
        self._read_summary(body)
        choice = body["choices"][0]
        self._read_choice(choice, choice["message"])

    def _read_choice(self, choice: Json, delta: Json) -> None:
        if not delta.keys().isdisjoint(_REASONING_FIELDS):
            self._read_reasoning(delta)
        if delta.get("content"):
            self._add_text("text", delta["content"])
        if delta.get("refusal"):
            self._add_text("refusal", delta["refusal"])
        if delta.get("tool_calls"):
            self._stop_speaking()
            for fragment in delta["tool_calls"]:
                self._read_call(fragment)
        if choice.get("error"):
            self._failed = True
        reason = choice.get("finish_reason")
        if reason in ("tool_calls", "function_call"):
            self._promises_a_call = True
        elif reason == "stop":  # OpenRouter says so for reasons that it doesn't know.
            reason = choice.get("native_finish_reason") or reason
        self._read_reason(reason)

    def _read_reasoning(self, delta: Json) -> None:
        for name in _REASONING_FIELDS:
            if delta.get(name):
                self._reasoning_pieces.setdefault(name, []).append(delta[name])
        details = delta.get("reasoning_details")
        if not isinstance(details, list) or not all(isinstance(detail, dict) for detail in details):
            details = []
        for name in _REASONING_TEXT_FIELDS:
            if delta.get(name):
                self._add_text("reasoning", delta[name]).signature = Signature(name)
                break  # A server that has both fields sends the same text in each.
        else:
            if details:
                self._add_text("reasoning", reasoning_details.text_in(details))
        if details:
            self._details.append(details)

    def _add_text(self, kind: BlockKind, content: Any) -> Block:
        block = self._speaking
        if block is None or block.kind != kind:
            self._stop_speaking()
            block = self._reply.open(Block(kind))
            self._speaking = block
        self._reply.add(block, _text_in(content))
        return block

    def _stop_speaking(self) -> None:
        block = self._speaking
        if block is None:
            return
        if self._details:
            details = reasoning_details.joined(self._details) if self._streamed else self._details[0]
            text_field = block.signature.kind if block.signature.kind in _REASONING_TEXT_FIELDS else ""
            block.signature, unshown = reasoning_details.seal(details, block.text, text_field)
            self._reply.add(block, unshown)
            self._details = []
        block.ended = True
        self._speaking = None

    def _read_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call_id = fragment.get("id")
        tool_name = function.get("name")
        number = len(self._calls)
        if self._streamed:
            number = self._call_numbers.number_of(fragment.get("index"), call_id, tool_name)
        if number == len(self._calls):
            self._calls.append(self._reply.open(Block("call", end_is_announced=False)))
        call = self._calls[number]
        call.name_call(as_text(call_id), as_text(tool_name))
        if not _CALL_FIELDS.issuperset(fragment):
            for name, value in (other_fields(fragment, *_CALL_FIELDS) or {}).items():
                if value or not self._streamed:  # In a stream, an empty value only holds a place.
                    call.source.setdefault(name, value)
        self._reply.add(call, as_text(function.get("arguments")))

    def _parts(self) -> list[Part]:
        """A chat message has one field for its reasoning and one for its text, so each is one part."""
        parts: list[Part] = []
        if self._reasoning_pieces:
            names = [name for name in _REASONING_FIELDS if name in self._reasoning_pieces]
            source = {name: self._reasoning_field(name) for name in names}
            parts.append(
                Reasoning(as_text(source.get("reasoning_content") or source.get("reasoning")), source)
            )
        text = self._reply.text_of("text") or self._reply.text_of("refusal")
        if text:
            parts.append(Text(text))
        for call in self._calls:
            parts.append(ToolUse(call.call_id, call.tool_name, call.text, call.source or None))
        return parts

    def _reasoning_field(self, name: str) -> Any:
        """Returns a field as it would have come in a whole reply."""
        pieces = self._reasoning_pieces[name]
        if self._streamed and name in _REASONING_TEXT_FIELDS:
            return "".join(map(_text_in, pieces))
        if self._streamed and isinstance(pieces[-1], list):
            return reasoning_details.joined(pieces)
        return pieces[-1]


def _text_in(content: Any) -> str:
    if isinstance(content, list):
        return "".join(as_text(part.get("text")) for part in content)
    return as_text(content)
