"""OpenAI's Responses."""

import time
from itertools import count
from typing import Any

import msgspec

from gateway.dialects import sse
from gateway.dialects.base import CallParams, ResourceRefs, Speech
from gateway.dialects.estimate import RESPONSES_PROMPT
from gateway.dialects.fields import ABSENT, TOOLS, ListReader, Names, ObjectId, id_in
from gateway.dialects.meter import NOTHING, Kind, UsageMeter, decode, text_size
from gateway.dialects.openai import Counts, OpenAIDialect
from middleware import Request, Usage
from middleware.errors import Failure, invalid

_CUT_OFF = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
_NO_TEXT = ("response.audio.delta",)


class _Item(msgspec.Struct, gc=False):
    type: Any = None
    id: Any = None
    container_id: Any = None
    content: msgspec.Raw = NOTHING
    arguments: msgspec.Raw = NOTHING

    def size(self) -> int:
        return text_size(self.content) + text_size(self.arguments)


class _Response(msgspec.Struct, gc=False):
    id: Any = None
    output: list[_Item] | None = None
    usage: Counts | None = None
    error: Any = None
    service_tier: str | None = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: msgspec.Raw = NOTHING
    response: msgspec.Raw = NOTHING
    item: _Item | None = None
    error: Any = None
    code: Any = None
    message: Any = None


class _InputItem(msgspec.Struct, gc=False):
    type: str | None = None
    role: str | None = None
    id: ObjectId = ABSENT
    container_id: ObjectId = ABSENT


_response = msgspec.json.Decoder(_Response)
_event = msgspec.json.Decoder(_Event)
_INPUT = ListReader("input", _InputItem)


class ResponsesMeter(UsageMeter):
    stored = True
    _text_before_item = 0

    def event(self, name: bytes, data: bytes) -> Kind:
        if data == b"[DONE]":
            return Kind.FILLER
        event = decode(_event, data)
        if event.type.endswith(".delta"):
            if event.type not in _NO_TEXT:
                self.text_bytes += text_size(event.delta)
            return Kind.CONTENT
        if event.item:
            self._keep_item(event.item)
            if event.type == "response.output_item.done":
                if self.text_bytes == self._text_before_item:  # it came without deltas
                    self.text_bytes += event.item.size()
                self._text_before_item = self.text_bytes
        error = event.error
        if event.response and bytes(event.response) != b"null":
            failure = self._read(bytes(event.response)).error
            error = error or failure
        if event.type in ("response.completed", "response.incomplete"):
            return Kind.LAST
        if event.error or event.type in ("error", "response.failed") or name == b"error":
            # Codex heeds only `response.failed`, and the openai SDK only a top-level `error`.
            self.error_is_framed = event.type == "response.failed" and bool(event.error)
            return self._failed(error or {"code": event.code, "message": event.message})
        return Kind.FILLER if event.type in ("keepalive", "ping") else Kind.CONTENT

    def whole(self, body: bytes) -> None:
        response = self._read(body)
        if response.error and not response.output:
            self._failed(response.error)
        elif not self.final:
            self.text_bytes = sum(item.size() for item in response.output or ())

    def _read(self, data: bytes) -> _Response:
        response = decode(_response, data)
        searches = 0
        if self.stored:
            self._keep(response.id)
        for item in response.output or ():
            self._keep_item(item)
            searches += item.type == "web_search_call"
        if response.usage and (usage := response.usage.usage(searches)):
            self.usage, self.tier = usage, response.service_tier or ""
            self.final = response.usage.output_tokens is not None
        return response

    def _keep_item(self, item: _Item) -> None:
        self._keep(item.container_id)
        if self.stored or (self.keeps_reasoning and item.type == "reasoning"):
            self._keep(item.id)


class Responses(OpenAIDialect):
    name = "responses"
    path = "/responses"
    estimator = RESPONSES_PROMPT
    cap_fields = ("max_output_tokens",)

    def params(self, request: Request) -> CallParams:
        if request.get("background", False, bool):
            raise invalid("Background responses are refused: their usage comes later and can't be metered.")
        request.get("store", True, bool)
        return super().params(request)

    def resource_refs(self, request: Request) -> ResourceRefs:
        tools, items = Names(), Names()
        TOOLS.read(request, tools)
        own = [
            request.get("previous_response_id", "", str),
            id_in(request, "conversation", "id"),
            id_in(request, "prompt_cache_options", "comparison_response_id"),
            *tools.objects,
        ]
        for item in _INPUT.read(request, items):
            if item.id and (item.type == "item_reference" or not (item.type or item.role)):
                own.append(item.id.text)
        return ResourceRefs(tools.models, [name for name in own if name], items.objects)

    def prepare(self, request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
        meter = ResponsesMeter()
        meter.stored = request.get("store", True, bool)
        return request, meter

    def error_event(self, failure: Failure, request_id: str) -> bytes:
        error = self.error_body(failure, request_id)["error"]
        response = _snapshot("", request_id, "failed") | {"error": error}
        return sse.encode({"type": "response.failed", "response": response, "error": error})

    def say(
        self, text: str, model: str, reply_id: str, usage: Usage, cut_off: bool = False
    ) -> dict[str, Any]:
        counts = {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"type": "message", "id": f"msg_{reply_id}", "role": "assistant", "status": "completed"}
        output = [item | {"content": [part]}]
        whole = _snapshot(model, reply_id, "completed") | {"output": output, "usage": counts}
        return whole | _CUT_OFF if cut_off else whole

    def speech(self, request: Request, reply_id: str) -> Speech:
        return _Speech(self, request.get("model"), reply_id)


class _Speech:
    def __init__(self, dialect: Responses, model: str, reply_id: str) -> None:
        self._dialect, self._model, self._reply_id = dialect, model, reply_id
        self._place = {"item_id": f"msg_{reply_id}", "output_index": 0, "content_index": 0}
        self._numbers = count()
        self._said: list[str] = []

    def opening(self, input_tokens: int = 0) -> list[bytes]:
        item = self._dialect.say("", self._model, self._reply_id, Usage())["output"][0]
        return [
            self._event("created", response=_snapshot(self._model, self._reply_id, "in_progress")),
            self._event(
                "output_item.added", output_index=0, item=item | {"content": [], "status": "in_progress"}
            ),
            self._event("content_part.added", **self._place, part=item["content"][0]),
        ]

    def saying(self, text: str) -> bytes:
        self._said.append(text)
        return self._event("output_text.delta", **self._place, delta=text, logprobs=[])

    def closing(self, usage: Usage, cut_off: bool = False) -> list[bytes]:
        whole = self._dialect.say(text := "".join(self._said), self._model, self._reply_id, usage, cut_off)
        item = whole["output"][0]
        return [
            self._event("output_text.done", **self._place, text=text, logprobs=[]),
            self._event("content_part.done", **self._place, part=item["content"][0]),
            self._event("output_item.done", output_index=0, item=item),
            self._event(whole["status"], response=whole),
        ]

    def _event(self, step: str, **fields: Any) -> bytes:
        return sse.encode({"type": f"response.{step}", "sequence_number": next(self._numbers), **fields})


def _snapshot(model: str, reply_id: str, status: str) -> dict[str, Any]:
    return {
        "id": f"resp_{reply_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": status,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
