"""A JSON object that stays bytes. Fields are decoded on demand, and an edit leaves every other byte alone."""

import re
from collections.abc import Iterator, KeysView, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec

from middleware.errors import invalid

MAX_FIELDS = 1_000
MAX_STRUCTURE = 500_000
"""Objects, arrays and members together. Decoding more would hold up the other calls on the loop."""
MAX_STRINGS = 1_000_000
MAX_VALUES = 4_000_000

_envelope = msgspec.json.Decoder(dict[str, msgspec.Raw])
_next_name = re.compile(rb'\s*[{,]\s*"[^"\\]*(?:\\.[^"\\]*)*"\s*:\s*').match
_object_end = re.compile(rb"[ \t\r\n]*}[ \t\r\n]*").fullmatch
_PLAIN_MEMBER = (
    rb'[ \t\r\n]*%b[ \t\r\n]*"(\w+)"[ \t\r\n]*:[ \t\r\n]*'
    rb'("[ !#-[^-~]{0,99}"|true|false|[1-9][0-9]*(?=[,}])|)'
)
"""Takes the value too, if that is short and simple."""
_first_plain_member = re.compile(_PLAIN_MEMBER % b"{").match
_next_plain_member = re.compile(_PLAIN_MEMBER % b",").match
_trailing_at = re.compile(r"JSON is malformed: trailing characters \(byte (\d+)\)").fullmatch
_SPACE = ord(" ")
_string = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"?')
_any_value = msgspec.json.Decoder(msgspec.Raw)
_lone_surrogates = re.compile(
    rb"\\u(?i:d(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u.)[c-f][0-9a-f]{2}))"
).finditer


class Request:
    """Immutable: to edit a call, assign `ctx.request = ctx.request.replace(...)`."""

    __slots__ = ("_spans", "body")

    def __init__(self, body: bytes = b"{}") -> None:
        """Raises an `invalid_request` refusal unless `body` is one JSON object with distinct fields."""
        self.body = body
        self._spans = _locate_fields(body)

    @classmethod
    def skimmed(cls, body: bytes, readers: Mapping[str, msgspec.json.Decoder[Any]]) -> "Request | None":
        """Lets `readers` see their fields in the same pass that validates the body.

        None for anything out of the ordinary, valid or not: the constructor then has the last word.
        """
        _require_modest_utf8(body)
        if (spans := _skim(body, readers)) is None:
            return None
        request = object.__new__(cls)
        request.body, request._spans = body, spans
        return request

    def __contains__(self, name: str) -> bool:
        return name in self._spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __repr__(self) -> str:
        return f"<Request of {len(self.body)} bytes>"

    @property
    def names(self) -> KeysView[str]:
        return self._spans.keys()

    def raw(self, name: str) -> bytes | None:
        span = self._spans.get(name)
        return None if span is None else self.body[span[0] : span[1]]

    def sorted_fields(self) -> list[tuple[str, memoryview]]:
        view = memoryview(self.body)
        return [(name, view[start:end]) for name, (start, end) in sorted(self._spans.items())]

    def get(self, name: str, default: Any = None, kind: Any = Any) -> Any:
        """A field's value, or `default` if it is absent or null. A value not of type `kind` is refused."""
        span = self._spans.get(name)
        if span is None or (raw := self.body[span[0] : span[1]]) == b"null":
            return default
        return decode_field(name, raw, _decoder(kind))

    def replace(self, /, **fields: Any) -> "Request":
        """A copy with these fields set. New ones go last."""
        request = self
        for name, value in fields.items():
            request = request._with(name, msgspec.json.encode(value))
        return request

    def without(self, *names: str) -> "Request":
        members, start = [], 0
        for name, (_, end) in self._spans.items():
            if name not in names:
                members.append(self.body[start:end].lstrip()[1:])
            start = end
        return Request(b"{%b}" % b",".join(members))

    def pieces_with(self, name: str, value: Any) -> tuple[memoryview, bytes, memoryview]:
        """The body with a field that it has set to `value`, for sending without a copy."""
        (start, end), view = self._spans[name], memoryview(self.body)
        return view[:start], msgspec.json.encode(value), view[end:]

    def _forget(self) -> None:
        """For a host that knows that no layer will read it again, whoever still refers to it."""
        self.body, self._spans = b"{}", {}

    def _with(self, name: str, value: bytes) -> "Request":
        if name in self._spans:
            start, end = self._spans[name]
            lead = b""
        else:
            start = end = self.body.rindex(b"}")
            lead = (b",%b:" if self._spans else b"%b:") % msgspec.json.encode(name)
        shift = len(value) - (end - start)
        view = memoryview(self.body)
        edited = object.__new__(Request)
        edited.body = b"".join((view[:start], lead, value, view[end:]))
        edited._spans = {
            other: span if span[0] <= start else (span[0] + shift, span[1] + shift)
            for other, span in self._spans.items()
        }
        edited._spans[name] = (start + len(lead), start + len(lead) + len(value))
        return edited


def decode_field(name: str, raw: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    try:
        try:
            return decoder.decode(raw)
        except msgspec.DecodeError:
            return decoder.decode(without_surrogates(raw))
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"The field `{name}` is not valid: {error}.") from None


def without_surrogates(data: bytes) -> bytes:
    """A copy of equal length for msgspec, which rejects the half emoji that JavaScript clients send."""
    copy = bytearray(data)
    # Escaped backslashes are masked, so that each one left begins an escape.
    for found in islice(_lone_surrogates(data.replace(b"\\\\", b"__")), 1_000):
        copy[found.start() : found.end()] = rb"\ufffd"
    return bytes(copy)


@lru_cache(maxsize=128)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _locate_fields(body: bytes) -> dict[str, tuple[int, int]]:
    _require_modest_utf8(body)
    try:
        try:
            fields = _envelope.decode(body)
        except msgspec.DecodeError:
            body = without_surrogates(body)
            fields = _envelope.decode(body)
    except msgspec.ValidationError:
        raise invalid("The request body must be a JSON object.") from None
    except msgspec.DecodeError as error:
        raise invalid(f"The request body is not valid JSON: {error}.") from None
    except RecursionError:
        raise invalid("The request body is nested too deeply.") from None
    if len(fields) > MAX_FIELDS:
        raise invalid(f"The request body has more than {MAX_FIELDS:,} top-level fields.")

    # The decoder keeps the last of two equal names, and a provider may keep the first. Walking the
    # decoded values over the bytes reaches the closing brace only if no name was repeated.
    spans, end = {}, 0
    for name, value in fields.items():
        found = _next_name(body, end)
        if found is None or not body.startswith(value, start := found.end()):
            break
        end = start + len(value)
        spans[name] = (start, end)
    else:
        if not fields or _object_end(body, end):
            return spans
    raise invalid("The request body has a duplicate field.")


def _skim(body: bytes, readers: Mapping[str, msgspec.json.Decoder[Any]]) -> dict[str, tuple[int, int]] | None:
    spans: dict[str, tuple[int, int]] = {}
    view, end, next_member = memoryview(body), 0, _first_plain_member
    while found := next_member(body, end):
        name, (start, end), next_member = found[1].decode(), found.span(2), _next_plain_member
        if name in spans or len(spans) == MAX_FIELDS:
            return None
        if start == end:
            try:
                readers.get(name, _any_value).decode(view[start:])
                return None
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                # msgspec can't be asked where a value ends, but it says so when more follows.
                if not (trailing := _trailing_at(str(error))):
                    return None
            end += int(trailing[1]) - 1
            if body[end - 1] <= _SPACE:
                end = start + len(body[start:end].rstrip())
        spans[name] = (start, end)
    return spans if spans and _object_end(body, end) else None


def _too_much_punctuation(data: bytes) -> bool:
    return sum(map(data.count, b":[{")) > MAX_STRUCTURE or data.count(b",") > MAX_VALUES


def _require_modest_utf8(body: bytes) -> None:
    if len(body) > MAX_STRUCTURE and (_too_much_punctuation(body) or body.count(b'"') > 2 * MAX_STRINGS):
        # It may all be inside strings, as in a log or a table, which is slower to find out.
        outside, strings = _string.subn(b"", body, count=MAX_STRINGS + 1)
        if strings > MAX_STRINGS or _too_much_punctuation(outside):
            raise invalid("The request body has too many JSON values.")
    if not body.isascii():
        try:
            body.decode()
        except UnicodeDecodeError as error:
            raise invalid(f"The request body is not UTF-8 (byte {error.start}).") from None


EMPTY_REQUEST = Request()
