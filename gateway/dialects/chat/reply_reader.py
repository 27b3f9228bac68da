"""Reads a chat completion, whole or in chunks. A whole message is read as one large delta."""

from types import MappingProxyType
from typing import Any

from gateway.dialects.chat.call_numbers import CallNumbers
from gateway.dialects.common.json_values import Json, as_text, other_fields
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.reply import Block, BlockKind, ModelReply
from gateway.dialects.common.reply_reader import ReplyReader
from middleware.messages import Part, Reasoning, Text, ToolUse

_REASONING_TEXT_FIELDS = ("reasoning_content", "reasoning")
_REASONING_FIELDS = (*_REASONING_TEXT_FIELDS, "reasoning_details", "thinking_blocks", "extra_content")
"""OpenAI's own chat has none. These are other servers' fields, which they want back as they gave them."""
_DETAIL_FIELDS_IN_PIECES = ("text", "summary", "thinking", "signature", "data")
_CALL_FIELDS = ("id", "type", "function", "index")


class ChatReplyReader(ReplyReader):
    """Chat has no blocks, so one begins wherever the kind of delta changes."""

    dialect = "chat"
    finishes = MappingProxyType(
        {
            "length": "max_tokens",
            "content_filter": "refusal",
            # Other servers' words for the same.
            "max_tokens": "max_tokens",
            "model_length": "max_tokens",
            "model_context_window_exceeded": "max_tokens",
            "refusal": "refusal",
            "sensitive": "refusal",
        }
    )

    def __init__(self, reply: ModelReply, choices: int = 1) -> None:
        super().__init__(reply, choices)
        self._streamed = False
        self._speaking: Block | None = None
        """The text, refusal or reasoning that the next piece of its kind continues."""
        self._call_numbers = CallNumbers()
        self._calls: list[Block] = []
        self._reasoning_pieces: dict[str, list[Any]] = {}
        """The values that each field of reasoning has had."""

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
        for position, fragment in enumerate(delta.get("tool_calls") or ()):
            index = fragment.get("index") if self._streamed else position
            self._read_call(index, fragment)
        if choice.get("error"):
            self._failed = True
        self._read_reason(choice.get("finish_reason"))

    def _read_reasoning(self, delta: Json) -> None:
        for name in _REASONING_FIELDS:
            if delta.get(name):
                self._reasoning_pieces.setdefault(name, []).append(delta[name])
        for name in _REASONING_TEXT_FIELDS:
            if delta.get(name):
                self._add_text("reasoning", delta[name]).signature = Signature(name)
                break  # A server that has both fields sends the same text in each.

    def _add_text(self, kind: BlockKind, content: Any) -> Block:
        block = self._speaking
        if block is None or block.kind != kind:
            self._stop_speaking()
            block = self._reply.open(Block(kind))
            self._speaking = block
        self._reply.add(block, _text_in(content))
        return block

    def _stop_speaking(self) -> None:
        if self._speaking is not None:
            self._speaking.ended = True
            self._speaking = None

    def _read_call(self, index: Any, fragment: Json) -> None:
        self._stop_speaking()
        function = fragment.get("function") or {}
        number = self._call_numbers.number_of(index, fragment.get("id"), function.get("name"))
        if number == len(self._calls):
            self._calls.append(self._reply.open(Block("call", end_is_announced=False)))
        call = self._calls[number]
        call.name_call(as_text(fragment.get("id")), as_text(function.get("name")))
        for name, value in (other_fields(fragment, *_CALL_FIELDS) or {}).items():
            if value or not self._streamed:  # In a stream, an empty value only holds a place.
                call.source.setdefault(name, value)
        self._reply.add(call, as_text(function.get("arguments")))

    def _parts(self) -> list[Part]:
        """A chat message has one field for its reasoning and one for its text, so each is one part."""
        parts: list[Part] = []
        source = {
            name: self._reasoning_field(name) for name in _REASONING_FIELDS if name in self._reasoning_pieces
        }
        if source:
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
            return _joined_details(pieces)
        return pieces[-1]


def _text_in(content: Any) -> str:
    if isinstance(content, list):
        return "".join(as_text(part.get("text")) for part in content)
    return as_text(content)


def _joined_details(lists: list[list[Json]]) -> list[Json]:
    """Joins the fragments of entries such as OpenRouter's `reasoning_details`."""
    details: list[Json] = []
    for fragments in lists:
        for fragment in fragments:
            if not details or not _continues(details[-1], fragment):
                details.append(dict(fragment))
                continue
            last = details[-1]
            for name, value in fragment.items():
                if name in _DETAIL_FIELDS_IN_PIECES:
                    last[name] = (last.get(name) or "") + (value or "")
                else:
                    last[name] = value
    return details


def _continues(detail: Json, fragment: Json) -> bool:
    """A signature ends an entry, and encrypted data comes whole."""
    if not detail or detail.get("signature") or "data" in fragment:
        return False
    return detail.get("type") == fragment.get("type") and detail.get("index") == fragment.get("index")
