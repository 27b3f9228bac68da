"""Writes a `Prompt` as a chat request."""

from types import MappingProxyType

from gateway.dialects.common.json_values import Json, safe_tool_name
from gateway.dialects.common.openai.request_reader import HINTS
from gateway.dialects.common.prompt import SystemMessage, system_text
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.request_writer import History, RequestWriter, results_in, valid_arguments
from gateway.dialects.common.toolset import Function
from middleware.messages import Image, Message, Reasoning, Text, ToolUse


class ChatRequestWriter(RequestWriter):
    """Each message becomes one chat message, except that each result is its own."""

    dialect = "chat"
    stream_fields = MappingProxyType({"stream_options": {"include_usage": True}})

    @staticmethod
    def restore_reasoning(signature: Signature, text: str) -> Json | None:
        # The kind is the name of the field that the provider used.
        if signature.kind in ("reasoning_content", "reasoning"):
            return {signature.kind: text}
        return None

    def _fields(self) -> Json:
        prompt = self._prompt
        history = prompt.history
        if prompt.system:
            history = [SystemMessage((system_text(prompt.system),)), *history]
        fields = {
            "messages": self._history(history),
            self._target.max_tokens_field: prompt.max_tokens,
            "stop": prompt.stop or None,
            "reasoning_effort": prompt.effort or None,
            **self._take_hints(*HINTS, "verbosity"),
        }
        if prompt.tools.functions:
            fields["tools"] = self._tools()
            fields["tool_choice"] = self._tool_choice()
            fields["parallel_tool_calls"] = prompt.parallel_calls
        if prompt.output_format is not None:
            fields["response_format"] = _response_format(prompt.output_format)
        return fields

    def _client_history(self, history: History) -> list[Json]:
        items = super()._client_history(history)
        if self._target.call_fields:
            for item in items:
                for call in item.get("tool_calls", ()):
                    call.update(self._target.call_fields)
        return items

    def _items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            return _results(message)
        item: Json = {"role": message.role, "content": message.text}
        for part in message.parts:
            if isinstance(part, Image):
                if not isinstance(item["content"], list):
                    item["content"] = _content_with_images(message)
            elif isinstance(part, Reasoning) and message.dialect == self.dialect:
                item |= part.source
            elif isinstance(part, ToolUse):
                function = {"name": safe_tool_name(part.name), "arguments": valid_arguments(part)}
                call = {"id": part.id, "type": "function", "function": function}
                item.setdefault("tool_calls", []).append(self._with_extra(call, message, part))
                item["content"] = item["content"] or None
        return [item]

    def _tool(self, function: Function) -> Json:
        return {"type": "function", "function": function.fields()}

    def _tool_choice(self) -> Json | str | None:
        if self._prompt.forced_tool:
            return {"type": "function", "function": {"name": self._prompt.forced_tool}}
        return self._prompt.tool_choice or None


def _response_format(output_format: Json) -> Json:
    written = {"type": output_format["type"]}
    schema = {name: value for name, value in output_format.items() if name != "type"}
    if schema:
        written["json_schema"] = schema
    return written


def _results(message: Message) -> list[Json]:
    """Only a user's message can have images, so those of the results follow in one."""
    items: list[Json] = []
    shown: list[Json] = []
    for result, images in results_in(message.parts):
        text = result.marked
        if images:
            text = text or "(An image, which follows.)"
            shown.append(_block(Text(f"From the result of the call {result.id}:")))
            shown += map(_block, images)
        items.append({"role": "tool", "tool_call_id": result.id, "content": text})
    if shown:
        items.append({"role": "user", "content": shown})
    return items


def _content_with_images(message: Message) -> list[Json]:
    return [_block(part) for part in message.parts if isinstance(part, Text | Image)]


def _block(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    image = {"url": part.url}
    if part.detail:
        image["detail"] = part.detail
    return {"type": "image_url", "image_url": image}
