"""The Responses dialect. Its provider keeps replies, so a request can name objects that have an owner."""

import time
from itertools import count
from typing import Any

import msgspec

from gateway.dialects.common import sse
from gateway.dialects.common.conversation import ConversationDialect
from gateway.dialects.common.dialect import CallParams, ResourceRefs, Speech
from gateway.dialects.common.estimator import Estimator, PromptPart
from gateway.dialects.common.fields import ABSENT, ListReader, Names, ObjectId, ToolRefs, id_in
from gateway.dialects.common.meter import UsageMeter
from gateway.dialects.common.openai.dialect import OpenAIDialect
from gateway.dialects.responses.meter import ResponsesMeter
from gateway.dialects.responses.text_locator import ResponsesTextLocator
from middleware import Request, Usage
from middleware.errors import Failure, invalid


class _InputItem(msgspec.Struct, gc=False):
    type: str | None = None
    role: str | None = None
    id: ObjectId = ABSENT
    container_id: ObjectId = ABSENT


class Responses(OpenAIDialect, ConversationDialect):
    name = "responses"
    path = "/responses"
    client_path_prefix = "/v1/responses"

    history_field = "input"
    system_field = "instructions"
    cap_fields = ("max_output_tokens",)
    stored_history_fields = ("previous_response_id", "conversation")
    mutable_state_fields = ("conversation",)

    estimator = Estimator(history_field, lambda _: str | list[PromptPart])
    text_locator = ResponsesTextLocator()
    _tools = ListReader("tools", ToolRefs)
    _input = ListReader("input", _InputItem)

    def params(self, request: Request) -> CallParams:
        if request.get("background", False, bool):
            raise invalid("Background responses are refused: their usage comes later and can't be metered.")
        request.get("store", True, bool)  # It refuses another type before the call is admitted.
        return super().params(request)

    def resource_refs(self, request: Request) -> ResourceRefs:
        in_tools = Names()
        in_items = Names()
        self._tools.read(request, in_tools)
        own = [
            request.get("previous_response_id", "", str),
            id_in(request, "conversation", "id"),
            id_in(request, "prompt_cache_options", "comparison_response_id"),
            *in_tools.objects,
        ]
        for item in self._input.read(request, in_items):
            # An item with neither a type nor a role is a reference too.
            if item.id and (item.type == "item_reference" or not (item.type or item.role)):
                own.append(item.id.text)
        return ResourceRefs(in_tools.models, [name for name in own if name], in_items.objects)

    def reply_has_owner(self, request: Request, several_targets: bool) -> bool:
        # With a choice of targets, even reasoning that is not stored has an owner.
        return several_targets or bool(request.get("store", True, bool))

    def prepare(self, request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
        meter = ResponsesMeter()  # It has no constructor, to save a call.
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


_CUT_OFF = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
