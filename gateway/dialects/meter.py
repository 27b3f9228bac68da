"""What one attempt's reply says about itself: its usage, its end, its errors."""

import re
from abc import ABC, abstractmethod
from enum import Enum
from typing import Any, TypeVar

import msgspec

from middleware import Usage
from middleware.request import without_surrogates

MAX_COUNT = 10**9
"""No call has more tokens; a larger count is taken for garbage."""
_NOT_A_NUMBER = re.compile(rb"-?Infinity|NaN")
_any_object = msgspec.json.Decoder(dict[str, msgspec.Raw])

Shape = TypeVar("Shape", bound=msgspec.Struct)
NOTHING = msgspec.Raw()


class Kind(Enum):
    CONTENT = "content"
    FILLER = "filler"
    """A comment or a ping: passed on, but no sign that the reply has begun."""
    WITHHELD = "withheld"
    LAST = "last"
    ERROR = "error"


class Malformed(Exception):
    """Not a JSON object."""


class UsageMeter(ABC):
    # Class defaults, since most are never set on most replies.
    usage: Usage | None = None
    final = False
    """Whether `usage` includes all of the output."""
    text_bytes = 0
    """Of output so far, for the estimate that stands in for final usage."""
    finished = False
    """Whether the stream is whole even if it closes without its last event."""
    tier = ""
    error: dict[str, Any] | None = None
    error_is_framed = True
    """Whether the provider's error event is one on which every client raises."""
    error_is_readable = True
    """If not, a client would take the event for content, so only our own is sent."""
    keeps_reasoning = False
    """Whether unstored reasoning counts among `objects`, since only its maker can decrypt it."""
    objects: tuple[str, ...] = ()
    """Ids of things that the provider now keeps."""

    @abstractmethod
    def event(self, name: bytes, data: bytes) -> Kind:
        """Read one event that has data."""

    @abstractmethod
    def whole(self, body: bytes) -> None:
        """Read an unstreamed reply."""

    def _failed(self, error: Any) -> Kind:
        self.error = error if isinstance(error, dict) else {"message": str(error)}
        return Kind.ERROR

    def _keep(self, name: Any) -> None:
        if isinstance(name, str) and name and name not in self.objects and len(self.objects) < 1000:
            self.objects += (name,)


class Unmetered(UsageMeter):
    """For replies that are passed on without being metered."""

    finished = True

    def event(self, name: bytes, data: bytes) -> Kind:
        return Kind.CONTENT

    def whole(self, body: bytes) -> None:
        pass


def decode(decoder: msgspec.json.Decoder[Shape], data: bytes) -> Shape:
    """Takes what clients' parsers take. A field of an unexpected type is skipped, and the others are read."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        data = _NOT_A_NUMBER.sub(b"null", without_surrogates(data.decode(errors="replace").encode()))
    try:
        fields = _any_object.decode(data)
    except (msgspec.DecodeError, RecursionError):
        raise Malformed from None
    shape = decoder.type()
    for field in msgspec.structs.fields(shape):
        try:
            setattr(shape, field.name, msgspec.json.decode(fields[field.name], type=field.type, strict=False))
        except (KeyError, msgspec.DecodeError, RecursionError):
            continue
    return shape


def text_size(string: msgspec.Raw) -> int:
    """The bytes between the quotes of a JSON string."""
    size = len(string)
    return 0 if size <= 2 or (size == 4 and bytes(string) == b"null") else size - 2
