"""Writes a `Prompt` as a Responses request, which has the whole history and asks that nothing be stored."""

from collections.abc import Sequence
from types import MappingProxyType

from gateway.dialects.common.json_values import Json, safe_tool_name
from gateway.dialects.common.openai.request_reader import HINTS
from gateway.dialects.common.prompt import system_text
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.request_writer import RequestWriter, results_in, valid_arguments
from gateway.dialects.common.toolset import Function
from middleware.messages import Image, Message, Opaque, Part, Reasoning, Text, ToolResult, ToolUse

_MIN_OUTPUT_CAP = 16
"""OpenAI refuses less, and some clients probe a model with a cap of 1."""


class ResponsesRequestWriter(RequestWriter):
    """Each part of the assistant's, and each result, becomes an input item."""

    dialect = "responses"
    stateless_fields = MappingProxyType({"store": False})

    @staticmethod
    def restore_reasoning(signature: Signature, text: str) -> Json | None:
        if signature.kind != "encrypted" or not signature.data:
            return None
        # It goes without its id, which would refer to something that the provider keeps.
        summary = [{"type": "summary_text", "text": text}] if text else []
        return {"type": "reasoning", "summary": summary, "encrypted_content": signature.data}

    def _fields(self) -> Json:
        prompt = self._prompt
        if prompt.stop:
            self._losses.refuse(prompt.stop_given_as)
        system = prompt.system
        history = prompt.history
        if prompt.output_format and prompt.output_format["type"] == "json_object":
            history = [*system, *history]  # This format wants the word JSON in `input` itself.
            system = []
        cap = prompt.max_tokens
        if cap:
            cap = max(cap, _MIN_OUTPUT_CAP)
        reasoning = self._reasoning()
        fields = {
            "instructions": system_text(system) or None,
            "input": self._history(history),
            "max_output_tokens": cap,
            **self.stateless_fields,
            "reasoning": reasoning or None,
            "include": ["reasoning.encrypted_content"] if reasoning else None,
            "text": self._text_settings() or None,
            **self._take_hints(*HINTS),
        }
        if prompt.tools.functions:
            fields["tools"] = self._tools()
            fields["tool_choice"] = self._tool_choice()
            fields["parallel_tool_calls"] = prompt.parallel_calls
        return fields

    def _items(self, message: Message) -> list[Json]:
        if message.role == "user":
            return [{"role": "user", "content": _content(message.parts)}]
        if message.role == "tool":
            return [_result(result, images) for result, images in results_in(message.parts)]
        items: list[Json] = []
        for part in message.parts:
            if isinstance(part, ToolUse):
                items.append(self._with_extra(_call(part), message, part))
            elif isinstance(part, Text):
                said = [{"type": "output_text", "text": part.text, "annotations": []}]
                item = {"type": "message", "role": "assistant", "content": said}
                items.append(self._with_extra(item, message, part))
            elif isinstance(part, Reasoning | Opaque) and message.dialect == self.dialect:
                items.append(part.source)
        # OpenAI refuses reasoning without the item that it led to, as a reply that was cut off leaves it.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _tool(self, function: Function) -> Json:
        # Here `strict` is on unless it is turned off, and it takes only a part of JSON Schema.
        # Its place in each case is kept as it is, since caches go by a request's bytes.
        if function.strict is None:
            return {"type": "function", **function.fields(), "strict": False}
        return {"type": "function", "strict": function.strict, **function.fields()}

    def _reasoning(self) -> Json:
        prompt = self._prompt
        self._take_hints("thinking")  # A summary is asked for in its place.
        reasoning = {}
        if prompt.effort:
            reasoning["effort"] = prompt.effort
        if prompt.shows_reasoning and prompt.effort != "none":
            reasoning["summary"] = "auto"
        return reasoning

    def _text_settings(self) -> Json:
        text = self._take_hints("verbosity")
        if self._prompt.output_format:
            text["format"] = self._prompt.output_format
        return text

    def _tool_choice(self) -> Json | str | None:
        if self._prompt.forced_tool:
            return {"type": "function", "name": self._prompt.forced_tool}
        return self._prompt.tool_choice or None


def _call(call: ToolUse) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": safe_tool_name(call.name),
        "arguments": valid_arguments(call),
    }


def _result(result: ToolResult, images: list[Image]) -> Json:
    output = _content([Text(result.marked), *images]) if images else result.marked
    return {"type": "function_call_output", "call_id": result.id, "output": output}


def _content(parts: Sequence[Part]) -> str | list[Json]:
    """Returns a plain string unless there are images."""
    if not any(isinstance(part, Image) for part in parts):
        return "".join([part.text for part in parts if isinstance(part, Text)])
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, Image):
            blocks.append({"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"})
        elif isinstance(part, Text) and part.text:
            blocks.append({"type": "input_text", "text": part.text})
    return blocks
