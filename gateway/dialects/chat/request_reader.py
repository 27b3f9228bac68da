"""Reads a chat request into a `Prompt`."""

from gateway.dialects.common import reasoning_envelope
from gateway.dialects.common.json_values import Json, as_text, require_text
from gateway.dialects.common.openai.request_reader import HINTS, OpenAIRequestReader
from gateway.dialects.common.prompt import Prompt
from gateway.dialects.common.request_reader import tool_result
from gateway.dialects.common.toolset import as_arguments
from middleware.messages import Part, Text, ToolUse

_KNOWN_FIELDS = (
    *("model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens", "stop", "n"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "verbosity"),
    *("store", "modalities", *HINTS),
)
_REFUSED_FIELDS = (
    *("audio", "logprobs", "top_logprobs", "logit_bias", "web_search_options", "functions", "function_call"),
    *("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs"),
)
_MESSAGE_FIELDS = ("role", "content", "tool_call_id")
_ASSISTANT_FIELDS = (
    *("role", "content", "refusal", "tool_calls"),
    *("reasoning_content", "reasoning_details", "parsed"),
)
_CALL_FIELDS = ("id", "type", "index", "function", "custom")


class ChatRequestReader(OpenAIRequestReader):
    """Each chat message becomes one message of the prompt."""

    def read(self, body: Json) -> Prompt:
        self._refuse_settings(body)
        self._read_settings(body)
        for tool in body.get("tools") or ():
            self._read_tool(tool)
        self._read_tool_choice(body.get("tool_choice"))
        for message in body["messages"]:
            self._read_message(message)
        return self._prompt

    def _refuse_settings(self, body: Json) -> None:
        for name in _REFUSED_FIELDS:
            value = body.get(name)
            # An empty `web_search_options` turns the search on.
            if value or (name == "web_search_options" and value is not None):
                self._losses.refuse(name)
        if (body.get("n") or 1) > 1:
            self._losses.refuse("n")
        if set(body.get("modalities") or ()) - {"text"}:
            self._losses.refuse("modalities")

    def _read_settings(self, body: Json) -> None:
        prompt = self._prompt
        self._losses.drop_others(body, _KNOWN_FIELDS)
        self._read_shared_settings(body)
        self._add_hint("verbosity", body.get("verbosity"))
        stop = body.get("stop") or []
        prompt.stop = [stop] if isinstance(stop, str) else stop
        prompt.effort = body.get("reasoning_effort") or ""
        prompt.shows_reasoning = bool(prompt.effort)
        self._read_format(body.get("response_format"))

    def _read_tool(self, tool: Json) -> None:
        kind = tool["type"]
        if kind in ("function", "custom"):
            self._add_tool(kind, tool[kind])
            self._losses.drop_others(tool, ("type", kind))
        else:
            self._losses.refuse(kind, "a tool of the type ")

    def _read_message(self, message: Json) -> None:
        role = message["role"]
        content = message.get("content")
        if role == "user":
            self._add_message("user", self._parts(content))
        elif role == "assistant":
            self._add_message("assistant", self._assistant_parts(message))
        elif role in ("system", "developer"):
            self._add_system(self._texts(content))
        elif role != "tool":
            self._refuse_role(role)
        elif not self._dialogue_only:
            parts = self._parts(content)
            self._add_message("tool", tool_result(message["tool_call_id"], parts))
        if len(message) > 2:  # Most have only a role and content.
            known = _ASSISTANT_FIELDS if role == "assistant" else _MESSAGE_FIELDS
            self._losses.drop_others(message, known, "messages.")

    def _assistant_parts(self, message: Json) -> list[Part]:
        if self._dialogue_only:
            return [Text(text) for text in self._texts(message.get("content"))]
        parts = self._reasoning_parts(message)
        self._refuse_fields(message, ("audio", "function_call"))
        parts += map(Text, self._texts(message.get("content") or message.get("refusal")))
        parts += map(self._call, message.get("tool_calls") or ())
        return parts

    def _reasoning_parts(self, message: Json) -> list[Part]:
        """Cuts the one text of reasoning into the pieces that its envelopes go with."""
        parts: list[Part] = []
        text = message.get("reasoning_content") or ""
        start = 0
        for detail in message.get("reasoning_details") or ():
            envelope = detail.get("data")
            end = start + reasoning_envelope.text_length(envelope)
            if start <= end <= len(text):
                parts += self._reasoning(text[start:end], envelope, "messages.reasoning_details")
                start = end
            else:  # A signature without its text would be refused.
                self._losses.drop("messages.reasoning_details")
        if start < len(text):
            self._losses.drop("messages.reasoning_content")
        return parts

    def _call(self, call: Json) -> ToolUse:
        if call.get("function"):
            body = call["function"]
            arguments = as_text(body.get("arguments"))
        else:
            body = call["custom"]
            arguments = as_arguments(body["input"])
        self._losses.drop_others(call, _CALL_FIELDS, "tool_calls.")
        return ToolUse(require_text(call["id"]), self._prompt.tools.name_of(body["name"]), arguments)
