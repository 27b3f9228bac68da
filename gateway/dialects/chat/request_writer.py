"""Writes a `Prompt` as a chat request."""

from collections.abc import MutableMapping
from types import MappingProxyType

from gateway.dialects.chat import reasoning_details
from gateway.dialects.common.cache_marks import has_marks, marks_of, with_marked_history
from gateway.dialects.common.json_values import Json, safe_tool_name
from gateway.dialects.common.openai.request_reader import HINTS
from gateway.dialects.common.prompt import SystemMessage, system_text
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.request_writer import (
    Attachment,
    History,
    RequestWriter,
    inline_file,
    is_pdf,
    valid_arguments,
)
from gateway.dialects.common.toolset import Function
from gateway.dialects.profiles.profile import Profile
from middleware import Request
from middleware.messages import Document, Image, Message, Reasoning, Text, ToolUse

_HINTS = tuple(name for name in HINTS if name != "metadata")
"""OpenAI refuses `metadata` in a chat call that is not stored."""
_CONTENT = (Text, Image, Document)


class ChatRequestWriter(RequestWriter):
    """Each message becomes one chat message, except that each result is its own."""

    dialect = "chat"
    stream_fields = MappingProxyType({"stream_options": {"include_usage": True}})
    max_call_id = 40

    @staticmethod
    def finish(request: Request, profile: Profile, headers: MutableMapping[str, str]) -> Request:
        if not profile.stream_options and "stream_options" in request:
            request = request.without("stream_options")
        if "tools" in request and "reasoning_effort" not in request and _must_not_reason(profile):
            request = request.replace(reasoning_effort="none")
        if "chat" in profile.cache_marks_in and not has_marks(request):
            request = with_marked_history(request)
        return request

    @staticmethod
    def restore_reasoning(signature: Signature, text: str) -> Json | None:
        if signature.kind == reasoning_details.KIND:
            return reasoning_details.restore(signature.data, text)
        # Otherwise the kind is the name of the field that the provider used.
        if signature.kind in ("reasoning_content", "reasoning"):
            return {signature.kind: text}
        return None

    def _fields(self) -> Json:
        prompt = self._prompt
        tools = self._tools()
        history = self._with_system_as_taken(prompt.history)
        effort = self._effort()
        fields = {
            "messages": self._history([*self._leading_system(), *history]),
            self._profile.max_tokens_field: prompt.max_tokens,
            "stop": self._stops(self._profile.max_stops),
            "reasoning_effort": effort or None,
            **self._take_sampling(effort),
            **self._take_openai_hints(_HINTS),
            **self._take_verbosity(),
        }
        if tools:
            fields["tools"] = tools
            fields["tool_choice"] = self._tool_choice()
            fields["parallel_tool_calls"] = prompt.parallel_calls
        form = self._output_format()
        if form is not None:
            fields["response_format"] = _response_format(form)
        return fields

    def _effort(self) -> str:
        if self._prompt.effort and self._prompt.tools.functions and _must_not_reason(self._profile):
            if self._prompt.effort != "none":
                self._losses.drop("effort")
            return "none"
        return super()._effort()

    def _leading_system(self) -> list[SystemMessage]:
        """Many chat templates take only one system message."""
        system = self._prompt.system
        if not system:
            return []
        if not self._marks.are_taken:
            return [SystemMessage((system_text(system),))]
        texts = tuple(text for message in system for text in message.texts)
        return [SystemMessage(texts, tuple(mark for message in system for mark in marks_of(message)))]

    def _system_item(self, message: SystemMessage) -> Json:
        if not self._marks.are_taken:
            return super()._system_item(message)
        return {"role": "system", "content": self._marks.system_blocks([message])}

    def _client_history(self, history: History) -> list[Json]:
        items = super()._client_history(history)
        if items and not self._profile.late_system and all(item["role"] != "user" for item in items):
            after_system = 1 if items[0]["role"] == "system" else 0
            items[after_system:after_system] = self._items(Message.user("Go ahead."))  # Templates need one.
        if self._profile.call_fields:
            for item in items:
                for call in item.get("tool_calls", ()):
                    call.update(self._profile.call_fields)
        return items if self._profile.user_after_result else _with_results_answered(items)

    def _reasoning_as_taken(self, fields: Json) -> Json:
        """After a failover, the reasoning may be in another vendor's fields."""
        taken = self._profile.reasoning_fields
        if taken is None or all(name in taken for name in fields):
            return fields
        self._losses.drop("reasoning")
        return {name: value for name, value in fields.items() if name in taken}

    def _takes(self, part: Attachment) -> bool:
        if isinstance(part, Document) and not (part.data and is_pdf(part)):
            return False
        return super()._takes(part)

    def _items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            return self._results(message)
        said = [self._as_taken(part) for part in message.parts if isinstance(part, _CONTENT)]
        content = self._content(said) if said else ""
        item: Json = {"role": message.role, "content": content}
        for part in message.parts:
            if isinstance(part, ToolUse):
                function = {"name": safe_tool_name(part.name), "arguments": valid_arguments(part)}
                call = {"id": self._call_id(part.id), "type": "function", "function": function}
                if part.extra:
                    call = self._with_extra(call, message, part)
                item.setdefault("tool_calls", []).append(call)
                item["content"] = content or None
            elif isinstance(part, Reasoning) and message.dialect == self.dialect:
                reasoning_details.merge(item, self._reasoning_as_taken(part.source))
        if self._profile.needs_reasoning and message.role == "assistant":
            item["reasoning_content"] = item.get("reasoning_content") or " "
        return [item]

    def _content(self, parts: list[Text | Attachment]) -> str | list[Json]:
        """Many servers take only a string. One that takes marks always gets blocks, since marks move."""
        texts = [part.text for part in parts if isinstance(part, Text)]
        if len(texts) == len(parts) and not self._marks.are_taken:
            return self._joined(texts)
        filled = [part for part in parts if not isinstance(part, Text) or part.text]
        return [self._marks.put(_block(part), part.cache_mark) for part in filled] or ""

    def _results(self, message: Message) -> list[Json]:
        """Only a user's message can have images and files, so those of the results follow in one."""
        items: list[Json] = []
        shown: list[Text | Attachment] = []
        for result, attachments in self._results_in(message):
            text = result.marked
            call_id = self._call_id(result.id)
            if attachments:
                what = "An image" if isinstance(attachments[0], Image) else "A file"
                text = text or f"({what}, which follows.)"
                shown += [Text(f"From the result of the call {call_id}:"), *attachments]
            content: str | list[Json] = text
            if self._marks.are_taken:
                content = self._content([Text(text, cache_mark=result.cache_mark)])
            items.append({"role": "tool", "tool_call_id": call_id, "content": content})
        if shown:
            items.append({"role": "user", "content": self._content(shown)})
        return items

    def _tool(self, function: Function) -> Json:
        return {"type": "function", "function": self._fitted_function(function).fields()}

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


def _with_results_answered(items: list[Json]) -> list[Json]:
    answered: list[Json] = []
    for item in items:
        if item["role"] == "user" and answered and answered[-1]["role"] == "tool":
            answered.append({"role": "assistant", "content": "Noted."})
        answered.append(item)
    return answered


def _must_not_reason(profile: Profile) -> bool:
    """Whether a call with tools needs an effort of `none`, and the model has that effort."""
    if profile.reasons_with_chat_tools or "reasoning_effort" in profile.drop:
        return False
    return profile.nearest_effort("none") == "none"


def _block(part: Text | Attachment) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Document):
        return {"type": "file", "file": inline_file(part)}
    image = {"url": part.url}
    if part.detail:
        image["detail"] = "high" if part.detail == "original" else part.detail  # Only Responses has that.
    return {"type": "image_url", "image_url": image}
