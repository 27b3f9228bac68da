"""Meters a chat completion. It runs for every chunk, so its steps are inline."""

from typing import Any

import msgspec

from gateway.dialects.common.bill import MAX_STEPS, Step
from gateway.dialects.common.meter import NOTHING, Kind, Unmetered, UsageMeter, decode, text_size
from gateway.dialects.common.openai.usage import Counts, counts_in
from gateway.dialects.common.text_events import TEXT, object_with
from middleware.usage import NO_USAGE

_USUAL_REASONS = ("stop", "tool_calls")


class _Function(msgspec.Struct, gc=False):
    arguments: msgspec.Raw = NOTHING


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None


class _Message(msgspec.Struct, gc=False):
    """A whole message, or a delta of one."""

    content: msgspec.Raw = NOTHING
    refusal: msgspec.Raw = NOTHING
    reasoning: msgspec.Raw = NOTHING
    reasoning_content: msgspec.Raw = NOTHING
    tool_calls: list[_ToolCall] | None = None

    def size(self) -> int:
        size = text_size(self.content) or text_size(self.refusal)
        if self.reasoning or self.reasoning_content:  # Some servers send the same text in both.
            size += max(text_size(self.reasoning), text_size(self.reasoning_content))
        if self.tool_calls:
            size += sum(text_size(call.function.arguments) for call in self.tool_calls if call.function)
        return size


class _Choice(msgspec.Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: Any = None
    usage: Any = None


class _Completion(msgspec.Struct, gc=False):
    """A whole completion, or a chunk of one."""

    choices: list[_Choice] | None = None
    usage: Counts | None = None
    error: Any = None
    message: Any = None
    service_tier: str | None = None
    x_groq: Any = None
    usage_breakdown: Any = None


_completion = msgspec.json.Decoder(_Completion)


def _text_event() -> str:
    function = object_with(f'"arguments":{TEXT}', _Function)
    call = object_with(f'"function":{function}', _ToolCall)
    deltas = [
        object_with(f'"{name}":{TEXT}', _Message) for name in ("content", "reasoning", "reasoning_content")
    ]
    deltas.append(object_with(rf'"tool_calls":\[{call}\]', _Message))
    choice = object_with(f'"delta":(?:{"|".join(deltas)})', _Choice)
    chunk = object_with(rf'"choices":\[{choice}\]', _Completion, "service_tier")
    return rf"data: {chunk}\n\n"


_TEXT_EVENT = _text_event()


class ChatMeter(UsageMeter):
    """Counts the text of every choice, and finds the usage in whichever chunk has it."""

    withhold_usage = False
    """Whether only the gateway asked for the chunk of usage."""
    unfinished_choices = 1
    _begun = False
    _counts_output = False

    def event(self, name: bytes, data: bytes) -> Kind:
        if data == b"[DONE]":
            if not self._begun:
                return self._failed("The provider's stream ended without a reply.")
            self.final = self._counts_output
            return Kind.LAST
        chunk = decode(_completion, data)
        was_finished = self.finished
        size = 0
        has_usage = chunk.usage or chunk.x_groq
        for choice in chunk.choices or ():
            self._begun = True
            self.text_event = _TEXT_EVENT
            if choice.delta is not None:
                size += choice.delta.size()
            if choice.usage:
                has_usage = True
            if choice.finish_reason:
                if choice.finish_reason not in _USUAL_REASONS:
                    self.reason = str(choice.finish_reason)
                self.unfinished_choices -= 1
                self.finished = self.unfinished_choices <= 0
        self.text_bytes += size
        if has_usage:
            self._read_usage(chunk)
            # Some servers put a running count on every chunk.
            self.final = self.finished and self._counts_output
        if chunk.error or name == b"error":
            self.error_is_framed = bool(chunk.error)
            self.error_is_readable = bool(chunk.error)
            return self._failed(chunk.error or chunk.message or {})
        if chunk.usage and self.withhold_usage:
            has_only_usage = not chunk.choices or (was_finished and not size)
            if has_only_usage:
                return Kind.WITHHELD
        return Kind.CONTENT

    def whole(self, body: bytes) -> None:
        reply = decode(_completion, body)
        self._read_usage(reply)
        self.final = self._counts_output
        for choice in reply.choices or ():
            if choice.finish_reason and choice.finish_reason not in _USUAL_REASONS:
                self.reason = str(choice.finish_reason)
        if not reply.choices:
            self._failed(reply.error or "The provider's reply has no choices.")
        elif not self.final:
            self.text_bytes = sum(choice.message.size() for choice in reply.choices if choice.message)

    def _read_usage(self, reply: _Completion) -> None:
        counts = reply.usage or _usage_elsewhere(reply)
        if counts is not None and counts.read_into(self):
            self.tier = reply.service_tier or ""
            self._counts_output = counts.completion_tokens is not None
            if reply.usage_breakdown or reply.x_groq:
                steps = _steps_in(reply.usage_breakdown or _field(reply.x_groq, "usage_breakdown"))
                # In a stream, each entry may only repeat the total.
                if sum((step.usage for step in steps), NO_USAGE) == self.usage:
                    self.bill = counts.bill(steps)


def _usage_elsewhere(reply: _Completion) -> Counts | None:
    for place in (_field(reply.x_groq, "usage"), *(choice.usage for choice in reply.choices or ())):
        if place:
            return counts_in(place)
    return None


def _steps_in(breakdown: Any) -> list[Step]:
    """Returns what each of the models behind one of Groq's compound models used."""
    entries = _field(breakdown, "models")
    steps = []
    for entry in entries[:MAX_STEPS] if type(entries) is list else ():
        counts = counts_in(_field(entry, "usage"))
        part = Unmetered()
        if counts is not None and counts.read_into(part) and part.usage is not None:
            steps.append(Step(part.usage, str(entry.get("model") or ""), is_a_part=True))
    return steps


def _field(value: Any, name: str) -> Any:
    return value.get(name) if type(value) is dict else None
