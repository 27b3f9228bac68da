"""Reads the fields that access and metering depend on, so that no provider could read them otherwise.

A parser may keep the first or the last of two equal names, and one written in Go ignores letter case.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from middleware import Request
from middleware.errors import invalid
from middleware.request import decode_field

_POLICED = frozenset(
    (
        *("model", "stream", "stream_options", "include_usage", "n", "service_tier", "speed", "background"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "input", "tools", "fallbacks"),
        *("store", "previous_response_id", "conversation", "container", "thread", "previous_message_id"),
        *("id", "prompt_cache_options", "comparison_response_id"),
    )
)


def refuse_lookalikes(names: Iterable[str]) -> None:
    for name in names:
        if name not in _POLICED and name.casefold() in _POLICED:
            raise invalid(f"The field `{name}` must be spelled `{name.casefold()}`.")


def nested(request: Request, name: str) -> Request:
    """A field that is an object, held to the same rules as the body. Empty if it is absent or null."""
    raw = request.raw(name)
    if raw is None or raw == b"null":
        return Request()
    if not raw.startswith(b"{"):
        raise invalid(f"The field `{name}` must be an object.")
    refuse_lookalikes(inner := Request(raw))
    return inner


def id_in(request: Request, name: str, inner_name: str) -> str:
    """Of a field that is an id, or an object that holds one."""
    if (raw := request.raw(name)) is None:
        return ""
    found = (
        request.get(name, "", str) if raw.startswith(b'"') else nested(request, name).get(inner_name, "", str)
    )
    return str(found)


class ObjectId:
    """As a field's type in a `ListReader`'s shape: a string, or an object with a `container_id`."""

    def __init__(self, text: str) -> None:
        self.text = text


class ModelName(ObjectId):
    pass


class Names(msgspec.Struct):
    """Every occurrence, also of a field that an item repeats."""

    objects: list[str] = []
    models: list[str] = []


class ListReader:
    def __init__(self, name: str, item: type[msgspec.Struct]) -> None:
        self._name = name
        self._decoder = msgspec.json.Decoder(list[item], dec_hook=self._found)  # type: ignore[valid-type]
        self._names = Names()

    def read(self, request: Request, names: Names) -> list[Any]:
        """The items of the field if it is a list. Their ids and models are added to `names`."""
        raw, self._names = request.raw(self._name), names
        if raw is None or not raw.startswith(b"["):
            return []
        items: list[Any] = decode_field(self._name, raw, self._decoder)
        return items

    def _found(self, kind: type[ObjectId], value: Any) -> ObjectId:
        text = value.get("container_id") if isinstance(value, dict) else value
        if not isinstance(text, str) or not text:
            return kind("")
        (self._names.models if kind is ModelName else self._names.objects).append(text)
        return kind(text)


ABSENT: Any = None


class _Tool(msgspec.Struct, gc=False):
    model: ModelName = ABSENT
    container: ObjectId = ABSENT
    environment: ObjectId = ABSENT


TOOLS = ListReader("tools", _Tool)
FALLBACKS = ListReader("fallbacks", _Tool)
