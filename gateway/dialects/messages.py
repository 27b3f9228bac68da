"""Anthropic's Messages."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from gateway.dialects import sse
from gateway.dialects.base import CallParams, Dialect, ResourceRefs, Speech
from gateway.dialects.estimate import MESSAGES_PROMPT
from gateway.dialects.fields import FALLBACKS, TOOLS, Names, id_in
from gateway.dialects.meter import MAX_COUNT, NOTHING, Kind, UsageMeter, decode, text_size
from middleware import Request, Usage
from middleware.clock import Clock
from middleware.errors import Failure
from middleware.limits.rules import Limit

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_OUTSIDE_THE_TOTALS = ("compaction", "advisor_message")


class _Block(msgspec.Struct, gc=False):
    """A content block, or a delta of one or of the message."""

    text: msgspec.Raw = NOTHING
    thinking: msgspec.Raw = NOTHING
    partial_json: msgspec.Raw = NOTHING
    input: msgspec.Raw = NOTHING
    container: Any = None

    def size(self) -> int:
        return text_size(self.text or self.thinking or self.partial_json or self.input)


class _Message(msgspec.Struct, gc=False):
    id: Any = None
    content: list[_Block] | None = None
    container: Any = None
    usage: Any = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: _Block | None = None
    message: msgspec.Raw = NOTHING
    usage: Any = None
    error: Any = None


_message = msgspec.json.Decoder(_Message)
_event = msgspec.json.Decoder(_Event)


class MessagesMeter(UsageMeter):
    in_thread = False

    def __init__(self) -> None:
        self._counts: dict[str, Any] = {}

    def event(self, name: bytes, data: bytes) -> Kind:
        event = decode(_event, data)
        kind = event.type or name.decode(errors="replace")
        if kind == "content_block_delta":
            if event.delta is not None:
                self.text_bytes += event.delta.size()
        elif kind == "message_start":
            self._read(bytes(event.message))
        elif kind == "message_delta":
            self._read_usage(event.usage)
            self.final = self._counts_output(event.usage)
            if event.delta is not None:
                self._keep_container(event.delta.container)
        elif kind == "message_stop":
            return Kind.LAST
        elif kind == "ping":
            return Kind.FILLER
        elif kind == "error" or event.error:
            self.error_is_framed = name == b"error"
            return self._failed(event.error or {})
        return Kind.CONTENT

    def whole(self, body: bytes) -> None:
        message = self._read(body)
        self.final = self._counts_output(message.usage)
        if message.error and not message.content:
            self._failed(message.error)
        elif not self.final:
            self.text_bytes = sum(block.size() for block in message.content or ())

    def _read(self, data: bytes) -> _Message:
        message = decode(_message, data)
        self._read_usage(message.usage)
        self._keep_container(message.container)
        if self.in_thread:
            self._keep(message.id)
        return message

    def _read_usage(self, reported: Any) -> None:
        if type(reported) is not dict:
            return
        # Counts are cumulative: a field that is present overwrites, and the others stand.
        self._counts.update((name, value) for name, value in reported.items() if value is not None)
        usage = _read_counts(self._counts)
        steps = self._counts.get("iterations")
        for step in steps if type(steps) is list else ():
            if type(step) is dict and step.get("type") in _OUTSIDE_THE_TOTALS:
                usage += _read_counts(step)
        if usage.prompt_tokens or usage.output_tokens:
            self.usage, self.tier = usage, "fast" if self._counts.get("speed") == "fast" else ""

    def _counts_output(self, reported: Any) -> bool:
        return self.usage is not None and type(reported) is dict and reported.get("output_tokens") is not None

    def _keep_container(self, container: Any) -> None:
        if type(container) is dict:
            self._keep(container.get("id"))


class Messages(Dialect):
    name = "messages"
    path = "/messages"
    request_id_header = "request-id"
    estimator = MESSAGES_PROMPT
    cap_fields = ("max_tokens",)
    tier_field = "speed"

    def resource_refs(self, request: Request) -> ResourceRefs:
        names = Names()
        TOOLS.read(request, names)
        FALLBACKS.read(request, names)
        own = (id_in(request, "container", "id"), id_in(request, "thread", "previous_message_id"))
        return ResourceRefs(names.models, [name for name in own if name], ())

    def prepare(self, request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
        meter = MessagesMeter()
        meter.in_thread = "thread" in request
        return request, meter

    def error_body(self, failure: Failure, request_id: str) -> dict[str, Any]:
        kind = ERROR_TYPES.get(failure.status) or ERROR_TYPES[400 if failure.status < 500 else 500]
        error = {"type": kind, "message": failure.message, "code": failure.code}
        return {"type": "error", "error": error, "request_id": request_id}

    def error_event(self, failure: Failure, request_id: str) -> bytes:
        return sse.encode(self.error_body(failure, request_id))

    def limit_headers(self, limit: Limit, remaining: int, reset_ms: int, clock: Clock) -> str:
        if limit.unit == "total_tokens":
            return ""
        name = f"anthropic-ratelimit-{limit.unit.replace('_', '-')}"
        reset = _timestamp(-(-(clock.wall() // 1_000_000 + reset_ms) // 1000))
        return f"{name}-limit: {limit.amount}\r\n{name}-remaining: {remaining}\r\n{name}-reset: {reset}\r\n"

    def model_entry(self, name: str) -> dict[str, Any]:
        entry = {"type": "model", "id": name, "display_name": name}
        return entry | {"created_at": _timestamp(0), "lifecycle": "active"}

    def model_list(self, names: Sequence[str]) -> dict[str, Any]:
        first, last = (names[0], names[-1]) if names else (None, None)
        data = [self.model_entry(name) for name in names]
        return {"data": data, "has_more": False, "first_id": first, "last_id": last}

    def say(
        self, text: str, model: str, reply_id: str, usage: Usage, cut_off: bool = False
    ) -> dict[str, Any]:
        return {
            "id": f"msg_{reply_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "max_tokens" if cut_off else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens},
        }

    def speech(self, request: Request, reply_id: str) -> Speech:
        return _Speech(self.say("", request.get("model"), reply_id, Usage()))


class _Speech:
    def __init__(self, empty: dict[str, Any]) -> None:
        self._empty = empty

    def opening(self, input_tokens: int = 0) -> list[bytes]:
        begun: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "usage": {"input_tokens": input_tokens, "output_tokens": 0},
        }
        return [
            sse.encode({"type": "message_start", "message": self._empty | begun}),
            sse.encode(
                {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
            ),
        ]

    def saying(self, text: str) -> bytes:
        return sse.encode(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        )

    def closing(self, usage: Usage, cut_off: bool = False) -> list[bytes]:
        stop = {"stop_reason": "max_tokens" if cut_off else "end_turn", "stop_sequence": None}
        counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        return [
            sse.encode({"type": "content_block_stop", "index": 0}),
            sse.encode({"type": "message_delta", "delta": stop, "usage": counts}),
            sse.encode({"type": "message_stop"}),
        ]


def _read_counts(counts: dict[str, Any]) -> Usage:
    written = _count(counts, "cache_creation_input_tokens")
    return Usage(
        _count(counts, "input_tokens"),
        _count(counts, "output_tokens"),
        _count(counts, "cache_read_input_tokens"),
        written,
        min(_count(counts.get("cache_creation"), "ephemeral_1h_input_tokens"), written),
        web_searches=_count(counts.get("server_tool_use"), "web_search_requests"),
    )


@lru_cache(maxsize=128)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(second, 2**37)))


def _count(counts: Any, name: str) -> int:
    value = counts.get(name) if type(counts) is dict else None
    return int(value) if isinstance(value, int | float) and 0 <= value <= MAX_COUNT else 0
