"""Meters a chat completion. It runs for every chunk, so its steps are inline."""

from typing import Any

import msgspec

from gateway.dialects.common.meter import NOTHING, Kind, UsageMeter, decode, text_size
from gateway.dialects.common.openai.usage import Counts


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


class _Completion(msgspec.Struct, gc=False):
    """A whole completion, or a chunk of one."""

    choices: list[_Choice] | None = None
    usage: Counts | None = None
    error: Any = None
    message: Any = None
    service_tier: str | None = None


_completion = msgspec.json.Decoder(_Completion)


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
        self._begun = True
        size = 0
        for choice in chunk.choices or ():
            if choice.delta is not None:
                size += choice.delta.size()
            if choice.finish_reason:
                self.unfinished_choices -= 1
                self.finished = self.unfinished_choices <= 0
        self.text_bytes += size
        if chunk.usage:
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
        if reply.error and not reply.choices:
            self._failed(reply.error)
        elif not self.final:
            self.text_bytes = sum(choice.message.size() for choice in reply.choices or () if choice.message)

    def _read_usage(self, reply: _Completion) -> None:
        if not reply.usage:
            return
        usage = reply.usage.usage()
        if usage:
            self.usage = usage
            self.tier = reply.service_tier or ""
            self._counts_output = reply.usage.completion_tokens is not None
