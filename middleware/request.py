"""A request's JSON object, kept as bytes.

A `Request` is its body and the span of each top-level field's value. Fields are decoded on demand, and an
edit leaves every other byte alone, so signatures, unknown fields and the provider's prompt cache survive.

A body is always one valid JSON object in UTF-8 whose top-level names are distinct, and is small enough in
structure to decode in bounded memory. There are two ways to find the spans, and they must agree:
`_locate_fields` takes every valid body, and `_skim` is faster and may decline.

This module runs for every call. Spans are plain `(start, end)` tuples and the loops are inline, for speed.
"""

import io
import re
from collections.abc import Iterable, Iterator, KeysView, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec

from middleware.errors import invalid

MAX_FIELDS = 1_000
MAX_STRUCTURE = 500_000
"""Objects, arrays and members together. Decoding more would take too much time and memory."""
MAX_STRINGS = 1_000_000
MAX_VALUES = 4_000_000
_SURELY_MODEST = 2 * MAX_STRUCTURE
"""Valid JSON of up to this size is within those bounds, since a container or a member takes two bytes."""
_MAX_LONE_SURROGATES = 1_000
"""How many are mended in one text. A text with more fails to decode."""
_COPIED_AT_ONCE = 4 * 2**20
_SLICE = 256 * 2**10
_SPACE = ord(" ")

_Spans = dict[str, tuple[int, int]]
"""Where each top-level field's value starts and ends in the body, in the body's order."""

_encoder = msgspec.json.Encoder()
_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
_any_value = msgspec.json.Decoder(msgspec.Raw)

# From the `{` or `,` before a member, over its name and colon, to the start of its value.
_next_name = re.compile(rb'\s*[{,]\s*"[^"\\]*(?:\\.[^"\\]*)*"\s*:\s*').match
# The closing brace, with nothing but JSON's white space around it.
_object_end = re.compile(rb"[ \t\r\n]*}[ \t\r\n]*").fullmatch

# A member whose name needs no unescaping, after the `{` or `,` that fills in `%b`. Group 1 is the name.
# Group 2 is the value if a match alone proves it valid: a short ASCII string with no escapes, a boolean or
# a positive integer. For any other value, group 2 is empty and marks where the value starts.
_PLAIN_MEMBER = (
    rb'[ \t\r\n]*%b[ \t\r\n]*"(\w+)"[ \t\r\n]*:[ \t\r\n]*'
    rb'("[ !#-[^-~]{0,99}"|true|false|[1-9][0-9]*(?=[,}])|)'
)
_first_plain_member = re.compile(_PLAIN_MEMBER % b"{").match
_next_plain_member = re.compile(_PLAIN_MEMBER % b",").match
# msgspec's error for a valid value with more behind it. Group 1 is the first extra byte, counted from 1.
_trailing_characters = re.compile(r"JSON is malformed: trailing characters \(byte (\d+)\)").fullmatch

# A JSON string, closed or not. The quantifiers are possessive, so it never backtracks.
_string = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"?')
# The escape of a high surrogate with no low one after it, or of a low one with no high one before it.
_lone_surrogates = re.compile(
    rb"\\u(?i:d(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u.)[c-f][0-9a-f]{2}))"
).finditer


class Request:
    """The JSON body of a model call. Its top-level fields are decoded only when you ask for them.

    A request is immutable. To edit a call, give its context a new one:

        if ctx.request.get("max_tokens", 0, int) > 2000:
            ctx.request = ctx.request.replace(max_tokens=2000)

    `"tools" in request` tests for a field, and iterating gives the fields' names in order.

    Args:
        body: One JSON object, in UTF-8. It is kept, unchanged, as `body`.

    Raises:
        Refusal: With the code `invalid_request`, if the body is anything else, repeats a top-level field,
            or has too many fields or values.
    """

    __slots__ = ("_spans", "body")

    def __init__(self, body: bytes = b"{}") -> None:
        self.body = body
        self._spans = _locate_fields(body)

    @classmethod
    def skimmed(cls, body: bytes, readers: Mapping[str, msgspec.json.Decoder[Any]]) -> "Request | None":
        """Make a request, and run `readers` over their fields in the same pass that validates the body.

        A reader's result is dropped, so it must note what it sees as it decodes. Returns None for anything
        out of the ordinary, valid or not: the constructor then has the last word.
        """
        _require_modest_utf8(body)
        spans = _skim(body, readers)
        if spans is None:
            return None
        request = object.__new__(cls)
        request.body = body
        request._spans = spans
        return request

    def __contains__(self, name: str) -> bool:
        """Whether the body has this top-level field, even as null."""
        return name in self._spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __repr__(self) -> str:
        return f"<Request of {len(self.body)} bytes>"

    @property
    def names(self) -> KeysView[str]:
        """The names of the top-level fields, in the body's order."""
        return self._spans.keys()

    def raw(self, name: str) -> bytes | None:
        """Return a field's value as the JSON that was sent, or None if the field is absent."""
        span = self._spans.get(name)
        if span is None:
            return None
        return self.body[span[0] : span[1]]

    def sorted_fields(self) -> list[tuple[str, memoryview]]:
        """Return each field's name and its JSON, sorted by name, without copying the body."""
        view = memoryview(self.body)
        return [(name, view[start:end]) for name, (start, end) in sorted(self._spans.items())]

    def get(self, name: str, default: Any = None, kind: Any = Any) -> Any:
        """Decode a top-level field. Each call decodes it anew, so changing the value changes no request.

        Args:
            name: The field's name.
            default: What to return if the field is absent or null.
            kind: The type that the value must have, such as `int` or `list[str]`, as msgspec takes it.

        Raises:
            Refusal: With the code `invalid_request`, if the value is not of that type.
        """
        span = self._spans.get(name)
        if span is None:
            return default
        raw = self.body[span[0] : span[1]]
        if raw == b"null":
            return default
        return decode_field(name, raw, _decoder(kind))

    def replace(self, /, **fields: Any) -> "Request":
        """Return a copy with these top-level fields set. New ones go last, and every other byte stays.

        Raises:
            TypeError: If a value can't be written as JSON.
        """
        request = self
        for name, value in fields.items():
            request = request._with(name, msgspec.json.encode(value))
        return request

    def without(self, *names: str) -> "Request":
        """Return a copy that lacks these top-level fields. A name that is absent is ignored."""
        view = memoryview(self.body)
        pieces: list[bytes | memoryview] = [b"{"]
        spans: _Spans = {}
        length = 1
        previous_end = 0
        for name, (start, end) in self._spans.items():
            if name not in names:
                lead = self.body[previous_end:start].lstrip()[1:]  # without the `{` or `,` before the name
                if spans:
                    lead = b"," + lead
                pieces += (lead, view[start:end])
                length += len(lead) + end - start
                spans[name] = (length - (end - start), length)
            previous_end = end
        edited = object.__new__(Request)
        join = b"".join if len(view) <= _COPIED_AT_ONCE else _join_in_slices
        edited.body = join([*pieces, b"}"])
        edited._spans = spans
        return edited

    def pieces_with(self, name: str, value: Any) -> tuple[memoryview, bytes, memoryview]:
        """Return the body in three pieces, with an existing field set to `value`, to send without a copy."""
        start, end = self._spans[name]
        view = memoryview(self.body)
        return view[:start], msgspec.json.encode(value), view[end:]

    def free(self) -> None:
        """Become an empty request, so that the body's memory goes whoever still refers to this object.

        This is the one exception to immutability. It is for a host that knows that no layer will read the
        request again, and not for layers.
        """
        self.body = b"{}"
        self._spans = {}

    def _with(self, name: str, value: bytes) -> "Request":
        """A copy with one field set to this JSON. The spans are shifted, so nothing is parsed again."""
        if name in self._spans:
            start, end = self._spans[name]
            lead = b""
        else:
            start = self.body.rindex(b"}")
            end = start
            lead_format = b",%b:" if self._spans else b"%b:"
            lead = lead_format % msgspec.json.encode(name)
        shift = len(value) - (end - start)
        view = memoryview(self.body)
        edited = object.__new__(Request)
        join = b"".join if len(view) <= _COPIED_AT_ONCE else _join_in_slices
        edited.body = join((view[:start], lead, value, view[end:]))
        edited._spans = {
            other: span if span[0] <= start else (span[0] + shift, span[1] + shift)
            for other, span in self._spans.items()
        }
        value_start = start + len(lead)
        edited._spans[name] = (value_start, value_start + len(value))
        return edited


def request_of(fields: Mapping[str, Any]) -> Request:
    """Return what `Request(msgspec.json.encode(fields))` does, without reading back what it has written."""
    body = bytearray(b"{")
    spans: _Spans = {}
    for name, value in fields.items():
        body += b"%b%b:" % (b"," if spans else b"", _encoder.encode(name))
        start = len(body)
        _encoder.encode_into(value, body, start)
        spans[name] = (start, len(body))
    body += b"}"
    if len(body) > _SURELY_MODEST or len(spans) > MAX_FIELDS:  # only such a body can be past a bound
        return Request(bytes(body))
    request = object.__new__(Request)
    request.body = bytes(body)
    request._spans = spans
    return request


def field_spans(request: Request) -> Mapping[str, tuple[int, int]]:
    """Return where each top-level field's value starts and ends in the body, in the body's order."""
    return request._spans


def _join_in_slices(pieces: Iterable[Any]) -> bytes:
    """In a thread, this lets the event loop run between slices. One large copy would hold it up."""
    joined = io.BytesIO()
    for piece in pieces:
        for start in range(0, len(piece), _SLICE):
            joined.write(piece[start : start + _SLICE])
    return joined.getvalue()


def decode_field(name: str, raw: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    """Decode a field's JSON, or raise an `invalid_request` refusal that names the field."""
    try:
        try:
            return decoder.decode(raw)
        except msgspec.DecodeError:
            return decoder.decode(without_surrogates(raw))
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"The field `{name}` is not valid: {error}.") from None


def without_surrogates(data: bytes) -> bytes:
    """A copy of equal length in which each escape of a lone surrogate is that of U+FFFD.

    JavaScript clients send them when they cut an emoji in half, and msgspec rejects them.
    """
    copy = bytearray(data)
    # Escaped backslashes are masked, so that each one left begins an escape.
    masked = data.replace(b"\\\\", b"__")
    for found in islice(_lone_surrogates(masked), _MAX_LONE_SURROGATES):
        copy[found.start() : found.end()] = rb"\ufffd"
    return bytes(copy)


@lru_cache(maxsize=128)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _locate_fields(body: bytes) -> _Spans:
    """Validate any body and find its fields, or raise an `invalid_request` refusal that says why not."""
    _require_modest_utf8(body)
    try:
        try:
            fields = _raw_fields.decode(body)
        except msgspec.DecodeError:
            body = without_surrogates(body)  # it keeps its length, so the spans fit the original too
            fields = _raw_fields.decode(body)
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
    spans = {}
    end = 0
    for name, value in fields.items():
        found = _next_name(body, end)
        if found is None:
            raise _duplicate_field()
        start = found.end()
        if not body.startswith(value, start):
            raise _duplicate_field()
        end = start + len(value)
        spans[name] = (start, end)
    if fields and not _object_end(body, end):
        raise _duplicate_field()
    return spans


def _duplicate_field() -> Exception:
    return invalid("The request body has a duplicate field.")


def _skim(body: bytes, readers: Mapping[str, msgspec.json.Decoder[Any]]) -> _Spans | None:
    """Validate an ordinary body and find its fields, reading each byte once. Returns None to decline.

    A regular expression takes each name and each simple value. Any other value goes to its reader, or to a
    decoder that only validates. msgspec can't be asked where a value ends, so the decoder is given all the
    rest of the body: it reads one value, and then fails with the position of the "trailing characters".
    Should that message ever change, every such body is declined, which is slower and still correct.
    """
    spans: _Spans = {}
    view = memoryview(body)
    end = 0
    member = _first_plain_member(body)
    while member:
        name = member[1].decode()
        start, end = member.span(2)
        if name in spans or len(spans) == MAX_FIELDS:
            return None
        if start == end:  # the value is not a simple one
            try:
                readers.get(name, _any_value).decode(view[start:])
                return None  # nothing follows the value, so the closing brace is missing
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                trailing = _trailing_characters(str(error))
            if trailing is None:
                return None
            end = start + int(trailing[1]) - 1
            if body[end - 1] <= _SPACE:  # the decoder has skipped white space after the value
                end = start + len(body[start:end].rstrip())
        spans[name] = (start, end)
        member = _next_plain_member(body, end)
    if spans and _object_end(body, end):
        return spans
    return None


def _too_much_punctuation(data: bytes) -> bool:
    """Whether the punctuation allows for more members, containers or values than the bounds do."""
    structure = data.count(b":") + data.count(b"[") + data.count(b"{")
    return structure > MAX_STRUCTURE or _has_more_than(MAX_VALUES, b",", data)


def _has_more_than(most: int, byte: bytes, data: bytes) -> bool:
    """Counting takes longer than validating, so it is skipped where the length settles it."""
    return len(data) > most and data.count(byte) > most


def _require_modest_utf8(body: bytes) -> None:
    """Refuse a body that has too many values to decode quickly, or is not UTF-8."""
    is_long = len(body) > _SURELY_MODEST
    if is_long and (_too_much_punctuation(body) or _has_more_than(2 * MAX_STRINGS, b'"', body)):
        # The punctuation may all be inside strings, as in a log or a table, which is slower to find out.
        outside_strings, strings = _string.subn(b"", body, count=MAX_STRINGS + 1)
        if strings > MAX_STRINGS or _too_much_punctuation(outside_strings):
            raise invalid("The request body has too many JSON values.")
    if not body.isascii():
        try:
            body.decode()
        except UnicodeDecodeError as error:
            raise invalid(f"The request body is not UTF-8 (byte {error.start}).") from None


EMPTY_REQUEST = Request()
