"""`RequestWriter`: writes a `Prompt` as a dialect's request, for translation and for hosted agents.

The same prompt always gives the same bytes, so that providers' prompt caches hit. What a provider sent
beyond the neutral fields goes back only in the dialect that it came in.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gateway.dialects.common.cache_marks import ClientMarks
from gateway.dialects.common.inline_images import is_of_a_type
from gateway.dialects.common.json_values import PARAGRAPH, Json, encode
from gateway.dialects.common.losses import Losses
from gateway.dialects.common.prompt import Prompt, SystemMessage, document_left_out, left_out
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.schemas import as_openai_takes_it, can_be_strict_for_openai, with_plain_top
from gateway.dialects.common.toolset import Function
from gateway.dialects.profiles.profile import UNKNOWN_MODEL, Profile
from middleware import Request
from middleware.messages import Document, Image, Message, Part, Text, ToolResult, ToolUse, parse_arguments

History = Sequence[Message | SystemMessage]
Attachment = Image | Document
AttachedResult = tuple[ToolResult, list[Attachment]]
"""A tool's result, and the images and files that are a part of it."""
AnyPart = TypeVar("AnyPart", bound=Part)
_SAMPLING = ("temperature", "top_p")
_SERVICE_TIERS = ("auto", "default", "flex", "scale", "priority", "fast", "ultrafast")
_PDF = "application/pdf"
_MISTRAL_ID_LENGTH = 9


class TranslationTarget(NamedTuple):
    """What a writer must know of the provider and the model that it writes for."""

    dialect: str
    model: str
    output_ceiling: int
    """The cap that is sent if the dialect needs one and the prompt has none."""
    highest_cap: int | None = None
    """The most that the model can be asked to write, if that is known."""
    drop: Collection[str] = ()
    """What the provider's entry and its profile say to leave out."""
    profile: Profile = UNKNOWN_MODEL


class RequestWriter(ABC):
    """Writes one request."""

    dialect: str
    stateless_fields: Mapping[str, Any] = MappingProxyType({})
    """The fields that tell the provider to keep nothing."""
    stream_fields: Mapping[str, Any] = MappingProxyType({})
    """What a stream must ask for, besides `stream`."""
    max_call_id = 64
    """The longest id of a call, for a profile whose ids are `short`."""

    def __init__(self, prompt: Prompt, target: TranslationTarget, losses: Losses) -> None:
        self._prompt = prompt
        self._target = target
        self._losses = losses
        self._hints = dict(prompt.hints)
        """The hints that have not been taken yet."""
        self._profile = target.profile
        self._marks = ClientMarks(self.dialect in target.profile.cache_marks_in)
        self._encoding = _encoding_name(self.dialect, target.profile)
        self.cut_at: tuple[str, ...] = ()
        """Once written: the stop sequences that were not sent, at which the gateway must cut the text."""

    def write(self) -> Json:
        """Returns the request's fields, but for `model` and `stream`. A field that is None is not sent."""
        fields = self._fields()
        if self._marks.are_taken:
            self._take_hints("cache_control")
            fields["cache_control"] = self._prompt.cache_mark
            if self._marks.keep_to_the_limit(has_top_level_mark=bool(self._prompt.cache_mark)):
                self._losses.drop("cache_control")
        for hint in self._hints.values():
            self._losses.drop(hint.given_as)
        return fields

    def encode_messages(self, messages: Iterable[Message]) -> list[bytes]:
        """Returns a session's messages as JSON, to follow the written history with commas between.

        Each message keeps its encoding, so a step encodes only what is new.
        """
        pieces = []
        for message in messages:
            encoded = message.encodings.get(self._encoding)
            if encoded is None:
                encoded = encode(self._items(message))[1:-1]  # Without the list's brackets.
                message.encodings[self._encoding] = encoded
            if encoded:
                pieces.append(encoded)
        return pieces

    @staticmethod
    def finish(request: Request, profile: Profile, headers: MutableMapping[str, str]) -> Request:
        """Makes the changes to a written request that are for one target alone, and may add to `headers`."""
        return request

    @staticmethod
    @abstractmethod
    def restore_reasoning(signature: Signature, text: str) -> Json | None:
        """Returns reasoning as this dialect's provider gave it, or None if it came from another dialect."""

    @abstractmethod
    def _fields(self) -> Json:
        """Builds the request from `self._prompt`, with `_history`, `_tools` and `_take_hints`."""

    @abstractmethod
    def _items(self, message: Message) -> list[Json]:
        """Returns a message as entries of the history. They are cached, under `_encoding_name`."""

    @abstractmethod
    def _tool(self, function: Function) -> Json:
        """Returns an entry of the list of tools. It is cached, under `_encoding_name`."""

    def _take_hints(self, *names: str) -> Json:
        """Returns the values of those of these hints that are given, which then don't count as dropped."""
        return {name: self._hints.pop(name).value for name in names if name in self._hints}

    def _effort(self) -> str:
        """Returns the nearest effort that the model takes, and names any change as a loss."""
        asked = self._prompt.effort
        if self._profile.thinking == "budget":  # Whoever serves it in this dialect makes a budget of it.
            return asked
        effort = self._profile.nearest_effort(asked)
        if effort != asked:
            self._losses.drop("effort")
        return effort

    def _take_sampling(self, effort: str) -> Json:
        """Returns `temperature` and `top_p`, as far as the model takes them at this effort."""
        sampling = self._profile.sampling
        reasons = effort != "none" if effort else self._profile.reasons_by_default
        if sampling == "never" or (reasons and sampling != "always"):
            return {}
        if sampling == "one_without_reasoning":
            return self._take_hints("temperature") or self._take_hints("top_p")
        return self._take_hints(*_SAMPLING)

    def _take_verbosity(self) -> Json:
        return self._take_hints("verbosity") if self._profile.verbosity else {}

    def _stops(self, limit: int | None) -> list[str] | None:
        """Returns the stop sequences that can be sent, and leaves the others in `cut_at`."""
        prompt = self._prompt
        if prompt.stop and prompt.stop_given_as in self._target.drop:
            self._losses.drop(prompt.stop_given_as)
            return None
        sent = [stop for stop in prompt.stop if self._takes_stop(stop)][:limit]
        taken = set(sent)
        self.cut_at = tuple(stop for stop in prompt.stop if stop and stop not in taken)
        return sent or None

    def _takes_stop(self, stop: str) -> bool:
        return bool(stop)

    def _call_id(self, given: str) -> str:
        """Returns an id that the target takes. It depends on `given` alone, so calls and results agree."""
        rule = self._profile.call_ids
        if rule == "short":
            return given if len(given) <= self.max_call_id else f"call_{digest(given)}"[: self.max_call_id]
        if rule == "nine_characters":
            if len(given) == _MISTRAL_ID_LENGTH and given.isascii() and given.isalnum():
                return given
            return digest(given)[:_MISTRAL_ID_LENGTH]
        return given

    def _takes(self, part: Attachment) -> bool:
        """Whether the model takes an image or a file. A dialect adds its own conditions."""
        if isinstance(part, Image):
            types = self._profile.image_types
            return self._profile.images and (types is None or is_of_a_type(part.url, types))
        return self.dialect in self._profile.documents_in

    def _as_taken(self, part: AnyPart) -> AnyPart | Text:
        """Returns the part, or else the line that says that it was left out."""
        if not isinstance(part, Attachment) or self._takes(part):
            return part
        if isinstance(part, Image):
            self._losses.drop("image")
            return Text(left_out("an image"), cache_mark=part.cache_mark)
        self._losses.drop("document")
        return Text(document_left_out(part), cache_mark=part.cache_mark)

    def _joined(self, texts: list[str]) -> str:
        """A session's texts are the pieces of one, as its model wrote them."""
        return "".join(texts) if self._prompt.from_session else PARAGRAPH.join(texts)

    def _results_in(self, message: Message) -> list[AttachedResult]:
        """Returns each result of a `tool` message, with the images and files that follow it."""
        results: list[AttachedResult] = []
        for part in message.parts:
            if isinstance(part, ToolResult):
                results.append((part, []))
                continue
            result, attachments = results[-1]
            part = self._as_taken(part)
            if isinstance(part, Attachment):
                attachments.append(part)
            elif isinstance(part, Text):
                content = PARAGRAPH.join(filter(None, (result.content, part.text)))
                result = replace(result, content=content, cache_mark=result.cache_mark or part.cache_mark)
                results[-1] = (result, attachments)
        return results

    def _fitted_schema(self, schema: Json, given_as: str) -> Json:
        fitted = as_openai_takes_it(schema) if self._profile.openai_schemas else schema
        if fitted is not schema:
            self._losses.drop(f"{given_as}.constraints")
        return fitted

    def _can_be_strict(self, schema: Json) -> bool:
        profile = self._profile
        return profile.structured_output and (not profile.openai_schemas or can_be_strict_for_openai(schema))

    def _with_plain_top(self, function: Function) -> Function:
        """Neither OpenAI nor Anthropic takes a choice among schemas at the top of a tool's."""
        schema = with_plain_top(function.parameters)
        if schema is function.parameters:
            return function
        self._losses.drop("tools.anyOf")
        return self._not_strict(replace(function, parameters=schema))

    def _not_strict(self, function: Function) -> Function:
        if not function.strict:
            return function
        self._losses.drop("tools.strict")
        return replace(function, strict=False)

    def _fitted_function(self, function: Function) -> Function:
        """Fits a tool to chat or Responses."""
        function = self._with_plain_top(function)
        schema = self._fitted_schema(function.parameters, "tools")
        if self._profile.needs_properties and "properties" not in schema and "$ref" not in schema:
            schema = schema | {"properties": {}}
        if schema is not function.parameters:
            function = replace(function, parameters=schema)
        if function.strict and not self._can_be_strict(function.parameters):
            return self._not_strict(function)
        return function

    def _output_format(self) -> Json | None:
        """Returns the format, fitted to chat or Responses."""
        form = self._prompt.output_format
        if not form or not form.get("schema"):
            return form
        form = form | {"schema": self._fitted_schema(form["schema"], "format")}
        if form.get("strict") and not self._can_be_strict(form["schema"]):
            self._losses.drop("format.strict")
            form["strict"] = False
        return form

    def _take_openai_hints(self, names: Collection[str]) -> Json:
        """Takes these hints, but for the sampling, and for a tier that is one vendor's own."""
        tier = self._hints.get("service_tier")
        if tier is not None and tier.value not in _SERVICE_TIERS:
            self._losses.drop(self._hints.pop("service_tier").given_as)
        return self._take_hints(*[name for name in names if name not in _SAMPLING])

    def _as_the_users(self, message: SystemMessage) -> Message:
        """Returns a later system message as the user's. It stays in its place, so the prefix is unchanged."""
        self._losses.drop("system_role")
        mark = next(filter(None, reversed(message.cache_marks)), None)
        return Message("user", (Text(f"<system>\n{message.text}\n</system>", cache_mark=mark),))

    def _with_system_as_taken(self, history: History) -> History:
        if self._profile.late_system:
            return history
        return [each if isinstance(each, Message) else self._as_the_users(each) for each in history]

    def _history(self, history: History) -> list[Json]:
        if self._prompt.from_session:
            return self._history_as_it_is(history)
        return self._client_history(history)

    def _client_history(self, history: History) -> list[Json]:
        """A dialect overrides this to make a history from another dialect fit its rules."""
        return self._history_as_it_is(history)

    def _history_as_it_is(self, history: History) -> list[Json]:
        items: list[Json] = []
        for message in history:
            if isinstance(message, Message):
                items += self._items(message)
            else:
                items.append(self._system_item(message))
        return items

    def _system_item(self, message: SystemMessage) -> Json:
        return {"role": "system", "content": message.text}

    def _tools(self) -> list[Json | msgspec.Raw]:
        tools: list[Json | msgspec.Raw] = []
        for function in self._prompt.tools.functions.values():
            if function.encodings is None:
                mark = self._prompt.tool_cache_marks.get(function.name)
                tools.append(self._marks.put(self._tool(function), mark))
                continue
            if self._encoding not in function.encodings:
                function.encodings[self._encoding] = encode(self._tool(function))
            tools.append(msgspec.Raw(function.encodings[self._encoding]))
        return tools

    def _with_extra(self, item: Json, message: Message, part: Text | ToolUse) -> Json:
        """Adds the part's other fields to `item`, if they came in this dialect."""
        if part.extra and message.dialect == self.dialect:
            return item | part.extra
        return item


def _encoding_name(dialect: str, profile: Profile) -> str:
    """Names a cached encoding by all that a message's or a tool's may depend on."""
    if profile == UNKNOWN_MODEL:
        return dialect
    marks = dialect in profile.cache_marks_in
    rules = (profile.call_ids, profile.openai_schemas, profile.images, profile.reasoning_fields, marks)
    return f"{dialect} {rules} {profile.needs_properties} {profile.needs_reasoning} {profile.image_types}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def is_pdf(document: Document) -> bool:
    """A file by URL seldom comes with its type, and is nearly always a PDF."""
    return document.media_type == _PDF or (bool(document.url) and not document.media_type)


def inline_file(document: Document) -> Json:
    """Returns a file's fields as chat and Responses have them. Both need a name."""
    return {
        "filename": document.name or ("document.pdf" if is_pdf(document) else "document"),
        "file_data": f"data:{document.media_type};base64,{document.data}",
    }


def valid_arguments(call: ToolUse) -> str:
    """Some servers refuse a history with arguments that they can't parse, though they wrote them."""
    if parse_arguments(call.arguments) is not None and call.arguments.strip():
        return call.arguments
    return "{}"
