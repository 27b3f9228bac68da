"""Chat completions."""

import time
from typing import Any

import msgspec

from gateway.dialects import sse
from gateway.dialects.base import CallParams, Speech
from gateway.dialects.estimate import CHAT_PROMPT
from gateway.dialects.fields import nested
from gateway.dialects.meter import NOTHING, Kind, UsageMeter, decode, text_size
from gateway.dialects.openai import Counts, OpenAIDialect
from middleware import Request, Usage


class _Function(msgspec.Struct, gc=False):
    arguments: msgspec.Raw = NOTHING


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None


class _Message(msgspec.Struct, gc=False):
    content: msgspec.Raw = NOTHING
    refusal: msgspec.Raw = NOTHING
    reasoning: msgspec.Raw = NOTHING
    reasoning_content: msgspec.Raw = NOTHING
    tool_calls: list[_ToolCall] | None = None

    def size(self) -> int:
        size = text_size(self.content) or text_size(self.refusal)
        if self.reasoning or self.reasoning_content:
            size += max(text_size(self.reasoning), text_size(self.reasoning_content))
        if self.tool_calls:
            size += sum(text_size(call.function.arguments) for call in self.tool_calls if call.function)
        return size


class _Choice(msgspec.Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: Any = None


class _Completion(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Counts | None = None
    error: Any = None
    message: Any = None
    service_tier: str | None = None


_completion = msgspec.json.Decoder(_Completion)


class ChatMeter(UsageMeter):
    withhold_usage = False
    unfinished_choices = 1
    _begun = _counts_output = False

    def event(self, name: bytes, data: bytes) -> Kind:
        if data == b"[DONE]":
            if not self._begun:
                return self._failed("The provider's stream ended without a reply.")
            self.final = self._counts_output
            return Kind.LAST
        chunk, was_finished = decode(_completion, data), self.finished
        self._begun, size = True, 0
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
            self.error_is_framed = self.error_is_readable = bool(chunk.error)
            return self._failed(chunk.error or chunk.message or {})
        if chunk.usage and self.withhold_usage and (not chunk.choices or (was_finished and not size)):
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
        if reply.usage and (usage := reply.usage.usage()):
            self.usage, self.tier = usage, reply.service_tier or ""
            self._counts_output = reply.usage.completion_tokens is not None


class Chat(OpenAIDialect):
    name = "chat"
    path = "/chat/completions"
    estimator = CHAT_PROMPT
    cap_fields = ("max_tokens", "max_completion_tokens")

    def params(self, request: Request) -> CallParams:
        params = super().params(request)
        if params.stream:
            _asks_for_usage(request)
        return params

    def prepare(self, request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
        meter = ChatMeter()
        if params.stream:
            meter.unfinished_choices = params.choices
            if not _asks_for_usage(request):
                meter.withhold_usage = True
                options = nested(request, "stream_options").replace(include_usage=True)
                request = request.replace(stream_options=msgspec.Raw(options.body))
        return request, meter

    def say(
        self, text: str, model: str, reply_id: str, usage: Usage, cut_off: bool = False
    ) -> dict[str, Any]:
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": "length" if cut_off else "stop"}
        return _head("chat.completion", model, reply_id) | {"choices": [choice], "usage": _usage(usage)}

    def speech(self, request: Request, reply_id: str) -> Speech:
        return _Speech(
            _head("chat.completion.chunk", request.get("model"), reply_id), _asks_for_usage(request)
        )


class _Speech:
    def __init__(self, head: dict[str, Any], with_usage: bool) -> None:
        self._head = head
        self._with_usage = with_usage

    def opening(self, input_tokens: int = 0) -> list[bytes]:
        return [self._delta({"role": "assistant", "content": ""})]

    def saying(self, text: str) -> bytes:
        return self._delta({"content": text})

    def closing(self, usage: Usage, cut_off: bool = False) -> list[bytes]:
        counts = sse.encode(self._head | {"choices": [], "usage": _usage(usage)}, named=False)
        last = self._delta({}, "length" if cut_off else "stop")
        return [last, *([counts] if self._with_usage else []), b"data: [DONE]\n\n"]

    def _delta(self, delta: dict[str, str], finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return sse.encode(self._head | {"choices": [choice]}, named=False)


def _asks_for_usage(request: Request) -> bool:
    return "stream_options" in request and nested(request, "stream_options").get("include_usage", False, bool)


def _head(kind: str, model: str, reply_id: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{reply_id}", "object": kind, "created": int(time.time()), "model": model}


def _usage(usage: Usage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
