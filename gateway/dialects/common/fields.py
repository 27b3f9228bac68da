"""Reads the fields that access and metering depend on, so that no provider could read them otherwise.

A parser may keep the first or the last of two equal names, and one written in Go ignores letter case.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from middleware import Request
from middleware.errors import invalid
from middleware.request import decode_field

ABSENT: Any = None
"""The default of a field whose type is a marker for a decoder's hook."""
_MAX_NESTED = 64 * 2**10
"""The size of an object of options. These are read on the event loop."""
_POLICED = frozenset(
    (
        *("model", "stream", "stream_options", "include_usage", "n", "service_tier", "speed", "background"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "input", "tools", "fallbacks"),
        *("store", "previous_response_id", "conversation", "container", "thread", "previous_message_id"),
        *("id", "prompt_cache_options", "comparison_response_id"),
    )
)


def refuse_lookalikes(names: Iterable[str], also: Iterable[str] = ()) -> None:
    """Refuses a name that differs only in letter case from one that the gateway acts on, or one of `also`."""
    policed = _POLICED.union(also) if also else _POLICED
    for name in names:
        if name not in policed and name.casefold() in policed:
            raise invalid(f"The field `{name}` must be spelled `{name.casefold()}`.")


def nested(request: Request, name: str) -> Request:
    """Returns a field that is an object, held to the body's rules. It is empty if absent or null."""
    raw = request.raw(name)
    if raw is None or raw == b"null":
        return Request()
    if not raw.startswith(b"{"):
        raise invalid(f"The field `{name}` must be an object.")
    if len(raw) > _MAX_NESTED:
        raise invalid(f"The field `{name}` is larger than {_MAX_NESTED:,} bytes.")
    inner = Request(raw)
    refuse_lookalikes(inner)
    return inner


def id_in(request: Request, name: str, inner_name: str) -> str:
    """Returns the id in a field that is either an id, or an object that has it under `inner_name`."""
    raw = request.raw(name)
    if raw is None:
        return ""
    if raw.startswith(b'"'):
        return str(request.get(name, "", str))
    return str(nested(request, name).get(inner_name, "", str))


class ObjectId:
    """As a field's type in a `ListReader`'s item: a string, or an object with a `container_id`."""

    def __init__(self, text: str) -> None:
        self.text = text


class ModelName(ObjectId):
    """As a field's type in a `ListReader`'s item: the name of a model."""


class Names(msgspec.Struct):
    """The ids and models that a request names: every occurrence, also of a field that an item repeats."""

    objects: list[str] = []
    models: list[str] = []


class ListReader:
    """Finds the ids and models in a field that is a list. Any number of calls may share one."""

    def __init__(self, name: str, item: type[msgspec.Struct]) -> None:
        self._name = name
        self._item = item
        # A decoder is too dear to make for each call, so a call borrows one that no other is using.
        self._idle: list[_NameCollector] = []

    def read(self, request: Request, names: Names) -> list[Any]:
        """Returns the items of the field if it is a list. Their ids and models are added to `names`."""
        raw = request.raw(self._name)
        if raw is None or not raw.startswith(b"["):
            return []
        try:
            collector = self._idle.pop()
        except IndexError:
            collector = _NameCollector(self._item)
        collector.names = names
        try:
            items: list[Any] = decode_field(self._name, raw, collector.decoder)
        finally:
            self._idle.append(collector)
        return items


class _NameCollector:
    """A decoder that adds each id and model that it meets to `names`, which its borrower sets."""

    def __init__(self, item: type[msgspec.Struct]) -> None:
        self.names = Names()
        self.decoder = msgspec.json.Decoder(list[item], dec_hook=self._found)  # type: ignore[valid-type]

    def _found(self, kind: type[ObjectId], value: Any) -> ObjectId:
        text = value.get("container_id") if isinstance(value, dict) else value
        if not isinstance(text, str) or not text:
            return kind("")
        if kind is ModelName:
            self.names.models.append(text)
        else:
            self.names.objects.append(text)
        return kind(text)


class ToolRefs(msgspec.Struct, gc=False):
    """What a tool's entry, or a fallback's, may name at the provider."""

    model: ModelName = ABSENT
    container: ObjectId = ABSENT
    environment: ObjectId = ABSENT
