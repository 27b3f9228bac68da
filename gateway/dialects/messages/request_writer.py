"""Writes a `Prompt` as a Messages request."""

import re
from collections import Counter

from msgspec.structs import replace

from gateway.dialects.common.json_values import Json, safe_name, safe_tool_name
from gateway.dialects.common.prompt import SystemMessage, system_text
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.request_writer import History, RequestWriter, results_in
from gateway.dialects.common.toolset import Function
from middleware.messages import Image, Message, Opaque, Part, Reasoning, Text, ToolResult, ToolUse

_DATA_URL = re.compile(r"(?s)data:([^;,]+)(?:;[^;,]+)*?;base64,(.*)")
_MAX_TEMPERATURE = 1


class MessagesRequestWriter(RequestWriter):
    """Each part becomes a content block, and results go in a user's message."""

    dialect = "messages"

    @staticmethod
    def restore_reasoning(signature: Signature, text: str) -> Json | None:
        if signature.kind == "signature":
            return {"type": "thinking", "thinking": text, "signature": signature.data}
        if signature.kind == "redacted":
            return {"type": "redacted_thinking", "data": signature.data}
        return None

    def _fields(self) -> Json:
        prompt = self._prompt
        history = _with_last_instruction_from_the_user(prompt.history)
        # All system text goes first here.
        later_system = [message for message in history if isinstance(message, SystemMessage)]
        messages = self._history(history)
        if "moderation" in self._hints:
            self._losses.refuse("moderation")
        thinking = self._thinking()
        fields: Json = {
            "max_tokens": self._target.output_ceiling if prompt.max_tokens is None else prompt.max_tokens,
            "system": system_text(prompt.system + later_system) or None,
            "messages": messages,
            "stop_sequences": prompt.stop or None,
            "metadata": self._metadata(),
            "thinking": thinking,
            "output_config": self._output_config() or None,
        }
        if thinking is None or thinking["type"] == "disabled":  # A model that thinks takes neither.
            fields |= self._take_hints("top_p")
            if "temperature" in self._hints and self._hints["temperature"].value <= _MAX_TEMPERATURE:
                fields |= self._take_hints("temperature")
        if prompt.tools.functions:
            fields["tools"] = self._tools()
            fields["tool_choice"] = self._tool_choice()
        return fields

    def _client_history(self, history: History) -> list[Json]:
        """Makes the roles alternate and the ids distinct."""
        items: list[Json] = []
        calls: Counter[str] = Counter()
        for message in history:
            if isinstance(message, SystemMessage):
                continue
            for part in message.parts:
                if isinstance(part, Image) and part.detail:
                    self._losses.drop("detail")
            for item in self._items(_with_distinct_ids(message, calls)):
                if items and items[-1]["role"] == item["role"]:
                    items[-1]["content"] += item["content"]
                else:
                    items.append(item)
        if not items or items[-1]["role"] == "assistant":  # It would be taken as the start of the reply.
            self._losses.refuse("prefill", "a history that doesn't end with the user or a result, as a ")
        return items

    def _items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            results = [_result(result, images) for result, images in results_in(message.parts)]
            return [{"role": "user", "content": results}]
        blocks: list[Json] = []
        for part in message.parts:
            if isinstance(part, Text):
                if part.text.strip():  # A blank text is refused.
                    blocks.append(self._with_extra({"type": "text", "text": part.text}, message, part))
            elif isinstance(part, Image):
                blocks.append(_image(part))
            elif isinstance(part, ToolUse):
                blocks.append(self._with_extra(_call(part), message, part))
            elif isinstance(part, Reasoning | Opaque) and message.dialect == self.dialect:
                blocks.append(part.source)
        return [{"role": message.role, "content": blocks}] if blocks else []

    def _tool(self, function: Function) -> Json:
        return function.fields("input_schema")

    def _metadata(self) -> Json | None:
        for name in ("safety_identifier", "user"):
            if name in self._hints:
                return {"user_id": self._take_hints(name)[name]}
        return None

    def _thinking(self) -> Json | None:
        prompt = self._prompt
        if prompt.effort == "none":
            return {"type": "disabled"}
        if not prompt.effort and not prompt.shows_reasoning:
            return None
        if prompt.tool_choice == "required":  # Thinking is refused together with a tool that is forced.
            return None
        self._take_hints("summary")
        if prompt.shows_reasoning:
            return {"type": "adaptive", "display": "summarized"}
        return {"type": "adaptive"}

    def _output_config(self) -> Json:
        config: Json = {}
        effort = self._prompt.effort
        if effort not in ("", "none"):
            config["effort"] = "low" if effort == "minimal" else effort
        form = self._prompt.output_format
        if form is None:
            return config
        if form["type"] == "json_object":
            self._losses.refuse("json_object", "a format of the type ")
        else:
            described = {"description": form["description"]} if form.get("description") else {}
            config["format"] = {"type": "json_schema", "schema": described | form["schema"]}
        return config

    def _tool_choice(self) -> Json | None:
        prompt = self._prompt
        choice: Json
        if prompt.forced_tool:
            choice = {"type": "tool", "name": prompt.forced_tool}
        elif prompt.tool_choice == "required":
            choice = {"type": "any"}
        else:
            choice = {"type": prompt.tool_choice or "auto"}
        if prompt.parallel_calls is False and prompt.tool_choice != "none":
            return choice | {"disable_parallel_tool_use": True}
        return choice if prompt.tool_choice else None


def _with_last_instruction_from_the_user(history: History) -> History:
    """A system message that ends a history, after the assistant's, is what the model must answer."""
    if not history or not isinstance(history[-1], SystemMessage):
        return history
    roles = [message.role for message in history if isinstance(message, Message)]
    if roles[-1] != "assistant":
        return history
    return [*history[:-1], Message.user(history[-1].text)]


def _with_distinct_ids(message: Message, calls: Counter[str]) -> Message:
    """Some servers number each reply's calls anew, and Messages refuses an id that comes twice.

    `calls` counts the calls so far by their ids, and is brought up to date.
    """
    parts: list[Part] = []
    renamed = False
    for part in message.parts:
        if isinstance(part, ToolUse):
            calls[part.id] += 1
        if isinstance(part, ToolUse | ToolResult) and calls[part.id] > 1:
            part = replace(part, id=f"{part.id}_{calls[part.id]}")
            renamed = True
        parts.append(part)
    return replace(message, parts=tuple(parts)) if renamed else message


def _call(call: ToolUse) -> Json:
    return {
        "type": "tool_use",
        "id": safe_name(call.id),
        "name": safe_tool_name(call.name),
        "input": call.parsed() or {},
    }


def _result(result: ToolResult, images: list[Image]) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": safe_name(result.id), "content": result.content}
    if images:
        said = [{"type": "text", "text": result.content}] if result.content.strip() else []
        block["content"] = [*said, *map(_image, images)]
    if result.is_error:
        block["is_error"] = True
    return block


def _image(image: Image) -> Json:
    inline = _DATA_URL.fullmatch(image.url)
    if inline:
        return {"type": "image", "source": {"type": "base64", "media_type": inline[1], "data": inline[2]}}
    return {"type": "image", "source": {"type": "url", "url": image.url}}
