import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from middleware.context import Turn
from middleware.events import Event
from middleware.messages import Image, Message, ToolResult, ToolUse
from middleware.request import without_surrogates
from middleware.tools import Tool

Json = dict[str, Any]
_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
encode = msgspec.json.Encoder().encode
_object = msgspec.json.Decoder(Json).decode


class Assembly(ABC):
    """Puts a streamed reply together as it would have come whole, and emits its text on the way."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit

    @abstractmethod
    def take(self, event: Json) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...


class Codec(ABC):
    name: str
    assembly: Callable[[Callable[[Event], None]], Assembly]
    headers: Mapping[str, str] = {"content-type": "application/json"}

    def request(self, turn: Turn, stream: bool, output_ceiling: int) -> bytes:
        """A setting of None takes out a field that would be sent otherwise."""
        body = self._fields(turn, output_ceiling) | turn.settings
        own_tools = [self._encoded(tool, self._tool) for tool in turn.tools.values()]
        body["tools"] = [*map(msgspec.Raw, own_tools), *(turn.settings.get("tools") or ())] or None
        if body["tools"] is None:
            body["tool_choice"] = body["parallel_tool_calls"] = None
        head = {"model": turn.model, "stream": stream or None}
        return encode({name: value for name, value in (head | body | head).items() if value is not None})

    @abstractmethod
    def reply(self, whole: Json) -> Message:
        """Raises whatever indexing does, for a reply of another shape."""

    @abstractmethod
    def _fields(self, turn: Turn, output_ceiling: int) -> Json: ...

    @abstractmethod
    def items(self, message: Message) -> list[Json]: ...

    @abstractmethod
    def _tool(self, tool: Tool) -> Json: ...

    def _history(self, messages: Sequence[Message], first: Iterable[Json] = ()) -> msgspec.Raw:
        name, parts = self.name, [*map(encode, first)]
        for message in messages:
            if (items := message.encodings.get(name)) is None:
                items = message.encodings[name] = encode(self.items(message))[1:-1]
            if items:
                parts.append(items)
        return msgspec.Raw(b"[%b]" % b",".join(parts))

    def _encoded(self, tool: Tool, describe: Callable[[Tool], Json]) -> bytes:
        if (encoded := tool.encodings.get(self.name)) is None:
            encoded = tool.encodings[self.name] = encode(describe(tool))
        return encoded

    def _extra(self, message: Message, part: Any) -> Json:
        return (message.dialect == self.name and part.extra) or {}


def decode(data: bytes) -> Json:
    try:
        return _object(data)
    except ValueError:
        return _object(without_surrogates(data.decode(errors="replace").encode()))


def results_in(message: Message) -> list[tuple[ToolResult, list[Image]]]:
    """Each with the images that follow it, which are a part of it."""
    results: list[tuple[ToolResult, list[Image]]] = []
    for part in message.parts:
        if isinstance(part, ToolResult):
            results.append((part, []))
        elif isinstance(part, Image):
            results[-1][1].append(part)
    return results


def others(item: Json, *known: str) -> Json | None:
    return {name: value for name, value in item.items() if name not in known and value is not None} or None


def text_of(value: Any) -> str:
    """Where a string is due. Some servers give a call's arguments as an object."""
    return value if isinstance(value, str) else "" if value is None else encode(value).decode()


def fit(name: str) -> str:
    """Providers refuse a history with an odd name or id in it, even one that their own model made up."""
    return _UNFIT.sub("_", name) or "_"


def valid_arguments(use: ToolUse) -> str:
    """Some servers refuse a history with arguments that they can't parse, though they wrote them."""
    return use.arguments if use.arguments.strip() and use.parsed() is not None else "{}"
