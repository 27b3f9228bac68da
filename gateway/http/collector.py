"""Gathers a body that comes in parts, without ever having two copies of a large one."""

import io

_SMALL = 2**20
_UNKNOWN_SIZE = 32 * 2**20
"""From this size on, malloc maps a block by itself, and can grow it without a copy."""


class Collector:
    """`expected` is the body's declared length, or 0. No memory is set aside for it until a part has come."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._buffer = io.BytesIO()

    def add(self, part: bytes) -> None:
        size = self._buffer.tell()
        if size <= _SMALL < size + len(part):
            start = self._buffer.getvalue()
            self._buffer = io.BytesIO(bytes(self._expected or _UNKNOWN_SIZE))  # pages are taken when written
            self._buffer.write(start)
        self._buffer.write(part)

    def is_blank(self) -> bool:
        """Whether only a little has come, and all of it is white space."""
        return self._buffer.tell() <= _SMALL and self._buffer.getvalue().isspace()

    def whole(self) -> bytes:
        self._buffer.truncate()
        return self._buffer.getvalue()  # it hands over its own memory

    def close(self) -> None:
        """Lets go of the parts, even if a traceback still refers to the collector."""
        self._buffer.close()
