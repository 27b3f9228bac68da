"""Writes a `Prompt` as a Responses request, which has the whole history and asks that nothing be stored."""

from collections.abc import Sequence
from types import MappingProxyType

from gateway.dialects.common.json_values import Json, safe_tool_name
from gateway.dialects.common.openai.request_reader import HINTS
from gateway.dialects.common.prompt import SystemMessage, system_text
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.request_writer import (
    Attachment,
    RequestWriter,
    inline_file,
    valid_arguments,
)
from gateway.dialects.common.toolset import Function
from middleware.messages import Document, Image, Message, Opaque, Part, Reasoning, Text, ToolResult, ToolUse

_MIN_OUTPUT_CAP = 16
"""OpenAI refuses less, and some clients probe a model with a cap of 1."""
_UNREADABLE_TYPES = ("audio/", "video/", "application/octet-stream", "application/zip")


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
        self._stops(limit=0)
        # Not as `instructions`, which OpenAI's newer models bill as uncached input on every call.
        system = [SystemMessage((system_text(prompt.system),))] if prompt.system else []
        cap = prompt.max_tokens
        if cap:
            cap = max(cap, _MIN_OUTPUT_CAP)
        reasoning = self._reasoning()
        fields = {
            "input": self._history([*system, *self._with_system_as_taken(prompt.history)]),
            "max_output_tokens": cap,
            **self.stateless_fields,
            "reasoning": reasoning or None,
            "include": ["reasoning.encrypted_content"] if reasoning else None,
            "text": self._text_settings() or None,
            **self._take_sampling(reasoning.get("effort", "")),
            **self._take_openai_hints(HINTS),
        }
        if prompt.tools.functions:
            fields["tools"] = self._tools()
            fields["tool_choice"] = self._tool_choice()
            fields["parallel_tool_calls"] = prompt.parallel_calls
        return fields

    def _system_item(self, message: SystemMessage) -> Json:
        return {"role": self._profile.system_role, "content": message.text}

    def _takes(self, part: Attachment) -> bool:
        if isinstance(part, Document) and part.data and not _is_readable(part.media_type):
            return False
        return super()._takes(part)

    def _items(self, message: Message) -> list[Json]:
        if message.role == "user":
            return [
                {"role": "user", "content": self._content([self._as_taken(part) for part in message.parts])}
            ]
        items: list[Json] = []
        if message.role == "tool":
            for result, attachments in self._results_in(message):
                items.append(self._result(result, attachments))
            return items
        for part in message.parts:
            if isinstance(part, ToolUse):
                item = self._call(part)
                items.append(self._with_extra(item, message, part) if part.extra else item)
            elif isinstance(part, Text):
                said = [{"type": "output_text", "text": part.text, "annotations": []}]
                item = {"type": "message", "role": "assistant", "content": said}
                phase = part.phase or self._likely_phase(message)
                if phase:
                    item["phase"] = phase
                items.append(self._with_extra(item, message, part))
            elif isinstance(part, Reasoning | Opaque) and message.dialect == self.dialect:
                items.append(part.source)
        # OpenAI refuses reasoning without the item that it led to, as a reply that was cut off leaves it.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _likely_phase(self, message: Message) -> str:
        """A client of another dialect has none. Without it, a model may take a preamble for an answer."""
        if not self._profile.phases or self._prompt.from_session:
            return ""
        return "commentary" if message.calls else "final_answer"

    def _tool(self, function: Function) -> Json:
        function = self._fitted_function(function)
        # Here `strict` is on unless it is turned off, and it takes only a part of JSON Schema.
        # Its place in each case is kept as it is, since caches go by a request's bytes.
        if function.strict is None:
            return {"type": "function", **function.fields(), "strict": False}
        return {"type": "function", "strict": function.strict, **function.fields()}

    def _reasoning(self) -> Json:
        prompt = self._prompt
        self._take_hints("thinking")  # A summary is asked for in its place.
        reasoning = {}
        effort = self._effort()
        if effort:
            reasoning["effort"] = effort
        if prompt.shows_reasoning and effort != "none" and self._profile.efforts != ():
            reasoning["summary"] = "auto"
        return reasoning

    def _text_settings(self) -> Json:
        text = self._take_verbosity()
        if self._prompt.output_format:
            text["format"] = self._output_format()
        return text

    def _tool_choice(self) -> Json | str | None:
        if self._prompt.forced_tool:
            return {"type": "function", "name": self._prompt.forced_tool}
        return self._prompt.tool_choice or None

    def _call(self, call: ToolUse) -> Json:
        return {
            "type": "function_call",
            "call_id": self._call_id(call.id),
            "name": safe_tool_name(call.name),
            "arguments": valid_arguments(call),
        }

    def _result(self, result: ToolResult, attachments: list[Attachment]) -> Json:
        output = _blocks([Text(result.marked), *attachments]) if attachments else result.marked
        return {"type": "function_call_output", "call_id": self._call_id(result.id), "output": output}

    def _content(self, parts: Sequence[Part]) -> str | list[Json]:
        """Returns a plain string unless there are images or files."""
        if any(isinstance(part, Attachment) for part in parts):
            return _blocks(parts)
        return self._joined([part.text for part in parts if isinstance(part, Text)])


def _is_readable(media_type: str) -> bool:
    return bool(media_type) and not media_type.startswith(_UNREADABLE_TYPES)


def _blocks(parts: Sequence[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, Image):
            blocks.append({"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"})
        elif isinstance(part, Document):
            source = {"file_url": part.url} if part.url else inline_file(part)
            blocks.append({"type": "input_file", **source})
        elif isinstance(part, Text) and part.text:
            blocks.append({"type": "input_text", "text": part.text})
    return blocks
