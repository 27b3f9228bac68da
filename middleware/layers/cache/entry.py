"""A finished call as the cache stores it, in MessagePack.

The fields and tags here are a stored format. An entry of another format is a miss. Only what will come back
the same is stored.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from multidict import CIMultiDict

from middleware.reply import Answer, Reply

_TRANSIENT_HEADERS = ("date", "age", "retry-after", "retry-after-ms", "x-gateway-cache", "x-codex-turn-state")


class _StoredReply(Struct, tag="reply"):
    status: int
    headers: list[tuple[bytes, bytes]]
    """They are bytes, since a value need not be UTF-8."""
    body: bytes

    @classmethod
    def of(cls, reply: Reply) -> "_StoredReply":
        headers = [
            (name.encode(), value.encode("utf-8", "surrogateescape"))
            for name, value in reply.headers.items()
            if not _is_transient(name)
        ]
        return cls(status=reply.status, headers=headers, body=reply.body)

    def restore(self) -> Reply:
        headers = ((name.decode(), value.decode("utf-8", "surrogateescape")) for name, value in self.headers)
        return Reply(status=self.status, headers=CIMultiDict(headers), body=self.body)


class _StoredAnswer(Struct, tag="answer"):
    text: str

    def restore(self) -> Answer:
        return Answer(self.text)


class _StoredValue(Struct, tag="value"):
    """Any other result, such as a tool's."""

    value: Any

    def restore(self) -> Any:
        return self.value


_StoredResult = _StoredReply | _StoredAnswer | _StoredValue


class Entry(Struct):
    """One call's result and stream, and what a hit on it saves."""

    format: Literal[1]
    stored_at: int
    """In nanoseconds since the Unix epoch."""
    result: _StoredResult
    head: _StoredReply | None
    """The status and headers that its stream started with."""
    events: list[Any] | None
    """None unless it was streamed."""
    tokens: int
    cost: int


_decode = msgspec.msgpack.Decoder(Entry).decode


def pack(
    *, stored_at: int, result: Any, head: Reply | None, events: list[Any] | None, tokens: int, cost: int
) -> bytes | None:
    """The bytes of an `Entry`, or None if the result or the events wouldn't come back the same."""
    try:
        entry = Entry(
            format=1,
            stored_at=stored_at,
            result=_stored_result(result),
            head=None if head is None else _StoredReply.of(head),
            events=events,
            tokens=tokens,
            cost=cost,
        )
        packed = msgspec.msgpack.encode(entry)
        if _always_survives(entry) or _decode(packed) == entry:
            return packed
        return None
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def unpack(packed: bytes) -> Entry | None:
    """The entry, or None if these bytes are not one of this format."""
    try:
        return _decode(packed)
    except (ValueError, RecursionError):
        return None


def _is_transient(header: str) -> bool:
    """Whether a reply's header is true only at the moment that it is sent."""
    name = header.lower()
    return name in _TRANSIENT_HEADERS or "ratelimit" in name


def _stored_result(result: Any) -> _StoredResult:
    # The types must be exact, since a subclass would come back as its base.
    if type(result) is Reply:
        return _StoredReply.of(result)
    if type(result) is Answer:
        return _StoredAnswer(result.text)
    return _StoredValue(result)


def _always_survives(entry: Entry) -> bool:
    """Whether the entry has only types that decode as they were, which spares it a trial decoding."""
    if isinstance(entry.result, _StoredValue):
        return False
    event_types = set(map(type, entry.events or ()))
    return event_types <= {bytes}
