"""Server-sent events, cut from a byte stream without changing a byte.

The events that `Framer.feed` returns, followed by `Framer.rest`, always add up to what was fed.
"""

import re
from typing import Any

import msgspec

_BLANK_LINE = re.compile(rb"(?>\r\n|\r|\n){2}")
_BOM = b"\xef\xbb\xbf"


class Framer:
    """Cuts one stream into events, however its bytes arrive. `rest` is the event that is not yet whole."""

    __slots__ = ("_saw_cr", "rest")

    def __init__(self) -> None:
        self.rest = bytearray()
        self._saw_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the events that `data` completes, each with the blank line that ends it."""
        if b"\r" in data:
            self._saw_cr = True
        elif not self.rest and 0 <= data.find(b"\n\n") == len(data) - 2:
            return [data]  # The usual case, one whole event, needs no copy.
        buffer = self.rest
        events = []
        start = 0
        # What was there before has been searched, except for a blank line that it may have begun.
        position = max(len(buffer) - 3, 0)
        buffer += data
        end = self._next_end(position)
        while end:
            events.append(bytes(buffer[start:end]))
            start = end
            end = self._next_end(start)
        del buffer[:start]
        return events

    def _next_end(self, position: int) -> int:
        """Where the next event ends, or 0 if none does."""
        if not self._saw_cr:
            found = self.rest.find(b"\n\n", position)
            return found + 2 if found >= 0 else 0
        blank = _BLANK_LINE.search(self.rest, position)
        if blank is None:
            return 0
        # A CRLF stream that stops after a CR is about to send the LF.
        if blank.end() == len(self.rest) and blank[0] == b"\r\n\r":
            return 0
        return blank.end()


def parse(event: bytes) -> tuple[bytes, bytes]:
    """Returns the event's name and its data. A comment has neither."""
    name = b""
    data = b""
    for line in event.removeprefix(_BOM).splitlines():
        if line.startswith(b"data:"):
            data = data + b"\n" + line[5:] if data else line[5:]
        elif line.startswith(b"event:"):
            name = line[6:].strip()
    return name, data.strip()


def encode(data: dict[str, Any], named: bool = True) -> bytes:
    """Returns one event with `data` as JSON. A named event takes its name from the field `type`."""
    name = b"event: %b\n" % data["type"].encode() if named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))


def is_object(data: bytes) -> bool:
    """Whether an event's data is for a reader. Any other, such as chat's `[DONE]`, is for the meter alone."""
    return data.lstrip().startswith(b"{")
