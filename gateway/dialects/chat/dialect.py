"""The chat dialect. A stream is always asked for its usage, which the client gets only if it asked too."""

import time
from typing import Any

import msgspec

from gateway.dialects.chat.meter import ChatMeter
from gateway.dialects.chat.text_locator import ChatTextLocator
from gateway.dialects.common import sse
from gateway.dialects.common.conversation import ConversationDialect
from gateway.dialects.common.dialect import CallParams, Speech
from gateway.dialects.common.estimator import Defer, Estimator, PromptPart
from gateway.dialects.common.fields import nested
from gateway.dialects.common.meter import NOTHING, UsageMeter
from gateway.dialects.common.openai.dialect import OpenAIDialect
from middleware import Request, Usage


def _prompt_shape(defer: Defer) -> Any:
    class Message(msgspec.Struct, gc=False):
        """Its content is nearly always a string, which costs half as much to skip as to decode."""

        content: msgspec.Raw = NOTHING
        reasoning_details: list[PromptPart] | None = None

        # `defer` is a builtin, so no Python runs for each message.
        __post_init__ = defer  # type: ignore[misc]

    return list[Message]


class Chat(OpenAIDialect, ConversationDialect):
    name = "chat"
    path = "/chat/completions"
    history_field = "messages"
    cap_fields = ("max_tokens", "max_completion_tokens")
    estimator = Estimator(history_field, _prompt_shape)
    text_locator = ChatTextLocator()

    def params(self, request: Request) -> CallParams:
        params = super().params(request)
        if params.stream:
            _asks_for_usage(request)  # It refuses bad options before the call is admitted.
        return params

    def prepare(self, request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
        meter = ChatMeter()  # It has no constructor, to save a call.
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
