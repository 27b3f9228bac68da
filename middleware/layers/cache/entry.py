"""A finished call as the cache stores it. An entry of another format is a miss."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from multidict import CIMultiDict

from middleware.reply import Answer, Reply

_OF_THE_MOMENT = ("date", "age", "retry-after", "retry-after-ms", "x-gateway-cache")


class _Reply(Struct, tag="reply"):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes

    @classmethod
    def of(cls, reply: Reply) -> "_Reply":
        headers = [
            (name.encode(), value.encode("utf-8", "surrogateescape"))
            for name, value in reply.headers.items()
            if name.lower() not in _OF_THE_MOMENT and "ratelimit" not in name.lower()
        ]
        return cls(reply.status, headers, reply.body)

    def thaw(self) -> Reply:
        headers = ((name.decode(), value.decode("utf-8", "surrogateescape")) for name, value in self.headers)
        return Reply(status=self.status, headers=CIMultiDict(headers), body=self.body)


class _Answer(Struct, tag="answer"):
    text: str

    def thaw(self) -> Answer:
        return Answer(self.text)


class _Value(Struct, tag="value"):
    value: Any

    def thaw(self) -> Any:
        return self.value


class Entry(Struct):
    format: Literal[1]
    stored_at: int
    result: _Reply | _Answer | _Value
    head: _Reply | None
    events: list[Any] | None
    """None unless it was streamed."""
    tokens: int
    cost: int


_decode = msgspec.msgpack.Decoder(Entry).decode


def pack(
    now: int, result: Any, head: Reply | None, events: list[Any] | None, tokens: int, cost: int
) -> bytes | None:
    """None for what wouldn't come back the same."""
    frozen: _Reply | _Answer | _Value
    try:
        if type(result) is Reply:
            frozen = _Reply.of(result)
        else:
            frozen = _Answer(result.text) if type(result) is Answer else _Value(result)
        entry = Entry(1, now, frozen, _Reply.of(head) if head else None, events, tokens, cost)
        packed = msgspec.msgpack.encode(entry)
        plain = not isinstance(frozen, _Value) and set(map(type, events or ())) <= {bytes}
        return packed if plain or _decode(packed) == entry else None
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def unpack(packed: bytes) -> Entry | None:
    try:
        return _decode(packed)
    except (ValueError, RecursionError):
        return None
