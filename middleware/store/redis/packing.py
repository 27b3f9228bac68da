"""The forms in which values go to the scripts, and come back from them."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

_LARGEST = 2**62
_STRING_TAG = b"\xdb"
"""MessagePack's, for a string with four bytes of length."""
_encode = msgspec.msgpack.Encoder().encode


def sortable_time(milliseconds: int) -> str:
    """A time as it begins a member of an index: 15 digits, so that the order of texts is that of times."""
    return f"{milliseconds:015}"


def pairs_of(flat: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """The pairs in a flat reply, such as the fields and values of HGETALL."""
    return zip(flat[::2], flat[1::2], strict=True)


def pack(value: Any) -> bytes:
    """Encodes a value for the ledger's script, as MessagePack.

    A layer can put anything in a context, and a batch that can't be sent would stop all those after it.
    So a value that can't be encoded is changed until it can.
    """
    try:
        return _encode(value)
    except (OverflowError, UnicodeEncodeError):
        return _encode(_encodable(value))


def pack_run(values: Sequence[Any]) -> bytes:
    """Encodes values one after another, which the script decodes faster than an array of them."""
    packed = pack(values)
    count = len(values)
    if count < 2**4:
        return packed[1:]
    return packed[3:] if count < 2**16 else packed[5:]


def as_string(data: bytes) -> msgspec.Raw:
    """Bytes to be encoded as a string, since Redis's MessagePack has no type for bytes."""
    return msgspec.Raw(_STRING_TAG + len(data).to_bytes(4) + data)


def _encodable(value: Any) -> Any:
    """A copy with huge integers clamped and lone surrogates escaped."""
    if isinstance(value, msgspec.Struct):
        return _encodable(msgspec.structs.astuple(value))
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, tuple | list | set):
        return tuple(map(_encodable, value))
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if type(value) is int:
        return max(min(value, _LARGEST), -_LARGEST)
    return value
