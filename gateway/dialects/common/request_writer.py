"""`RequestWriter`: writes a `Prompt` as a dialect's request, for translation and for hosted agents.

The same prompt always gives the same bytes, so that providers' prompt caches hit. What a provider sent
beyond the neutral fields goes back only in the dialect that it came in.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from gateway.dialects.common.json_values import Json, encode
from gateway.dialects.common.losses import Losses
from gateway.dialects.common.prompt import Prompt, SystemMessage
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.toolset import Function
from middleware.messages import Image, Message, Text, ToolResult, ToolUse

History = Sequence[Message | SystemMessage]


class TranslationTarget(NamedTuple):
    """What a writer must know of the provider and the model that it writes for."""

    dialect: str
    model: str
    output_ceiling: int
    """The cap that is sent if the dialect needs one and the prompt has none."""
    ceiling_is_known: bool = False
    max_tokens_field: str = "max_tokens"
    """The provider's name for the cap, in chat."""
    drop: Collection[str] = ()
    """What the provider's entry says to leave out."""
    call_fields: Json | None = None
    """What the provider demands of each call in a chat history."""


class RequestWriter(ABC):
    """Writes one request."""

    dialect: str
    stateless_fields: Mapping[str, Any] = MappingProxyType({})
    """The fields that tell the provider to keep nothing."""
    stream_fields: Mapping[str, Any] = MappingProxyType({})
    """What a stream must ask for, besides `stream`."""

    def __init__(self, prompt: Prompt, target: TranslationTarget, losses: Losses) -> None:
        self._prompt = prompt
        self._target = target
        self._losses = losses
        self._hints = dict(prompt.hints)
        """The hints that have not been taken yet."""

    def write(self) -> Json:
        """Returns the request's fields, but for `model` and `stream`. A field that is None is not sent."""
        fields = self._fields()
        for hint in self._hints.values():
            self._losses.drop(hint.given_as)
        return fields

    @staticmethod
    @abstractmethod
    def restore_reasoning(signature: Signature, text: str) -> Json | None:
        """Returns reasoning as this dialect's provider gave it, or None if it came from another dialect."""

    @abstractmethod
    def _fields(self) -> Json:
        """Builds the request from `self._prompt`, with `_history`, `_tools` and `_take_hints`."""

    @abstractmethod
    def _items(self, message: Message) -> list[Json]:
        """Returns a message as entries of the history. They may depend on nothing else: they are cached."""

    @abstractmethod
    def _tool(self, function: Function) -> Json:
        """Returns an entry of the list of tools. It may depend on nothing else: it is cached."""

    def _take_hints(self, *names: str) -> Json:
        """Returns the values of those of these hints that are given, which then don't count as dropped."""
        return {name: self._hints.pop(name).value for name in names if name in self._hints}

    def _history(self, history: History) -> list[Json] | msgspec.Raw:
        if self._prompt.from_session:
            return self._session_history(history)
        return self._client_history(history)

    def _client_history(self, history: History) -> list[Json]:
        """A dialect overrides this to make a history from another dialect fit its rules."""
        items: list[Json] = []
        for message in history:
            if isinstance(message, Message):
                items += self._items(message)
            else:
                items.append(self._system_item(message))
        return items

    def _session_history(self, history: History) -> msgspec.Raw:
        """Each message keeps its encoding, so a step encodes only what is new."""
        pieces = []
        for message in history:
            if not isinstance(message, Message):
                pieces.append(encode(self._system_item(message)))
                continue
            encoded = message.encodings.get(self.dialect)
            if encoded is None:
                encoded = encode(self._items(message))[1:-1]  # Without the list's brackets.
                message.encodings[self.dialect] = encoded
            if encoded:
                pieces.append(encoded)
        return msgspec.Raw(b"[%b]" % b",".join(pieces))

    def _system_item(self, message: SystemMessage) -> Json:
        return {"role": "system", "content": message.text}

    def _tools(self) -> list[Json | msgspec.Raw]:
        tools: list[Json | msgspec.Raw] = []
        for function in self._prompt.tools.functions.values():
            if function.encodings is None:
                tools.append(self._tool(function))
                continue
            if self.dialect not in function.encodings:
                function.encodings[self.dialect] = encode(self._tool(function))
            tools.append(msgspec.Raw(function.encodings[self.dialect]))
        return tools

    def _with_extra(self, item: Json, message: Message, part: Text | ToolUse) -> Json:
        """Adds the part's other fields to `item`, if they came in this dialect."""
        if part.extra and message.dialect == self.dialect:
            return item | part.extra
        return item


class ResultWithImages(NamedTuple):
    """A tool's result, and the images that are a part of it."""

    result: ToolResult
    images: list[Image]


def results_in(parts: Iterable[object]) -> list[ResultWithImages]:
    """Returns each result of a `tool` message with the images that follow it, which are a part of it."""
    results: list[ResultWithImages] = []
    for part in parts:
        if isinstance(part, ToolResult):
            results.append(ResultWithImages(part, []))
        elif isinstance(part, Image):
            results[-1].images.append(part)
    return results


def valid_arguments(call: ToolUse) -> str:
    """Some servers refuse a history with arguments that they can't parse, though they wrote them."""
    if call.arguments.strip() and call.parsed() is not None:
        return call.arguments
    return "{}"
