"""How a log's chunks are stored: whole if they are short, and otherwise in pieces, so that no write is long.

This is a stored format. A whole chunk begins with the `{` of its first line. A piece begins with a mark
that says whether it is the first, a middle one or the last. A chunk whose last piece was never stored, as
after a crash, was never acknowledged, and is passed over.
"""

from collections.abc import Iterator

MAX_PIECE_BYTES = 256 * 1024

_FIRST = b"<"
_MIDDLE = b"+"
_LAST = b">"


def is_long(chunk: bytes) -> bool:
    """Whether a chunk is stored in several pieces."""
    return len(chunk) > MAX_PIECE_BYTES


def pieces_of(chunk: bytes) -> Iterator[bytes]:
    """Yields what is stored for a chunk, which is at least one piece."""
    if not is_long(chunk):
        yield chunk
        return
    for start in range(0, len(chunk), MAX_PIECE_BYTES):
        end = start + MAX_PIECE_BYTES
        mark = _MIDDLE
        if start == 0:
            mark = _FIRST
        elif end >= len(chunk):
            mark = _LAST
        yield mark + chunk[start:end]


def begins_a_chunk(piece: bytes) -> bool:
    return not piece.startswith((_MIDDLE, _LAST))


def ends_a_chunk(piece: bytes) -> bool:
    return not piece.startswith((_FIRST, _MIDDLE))


class ChunkJoiner:
    """Puts chunks together again from the pieces of a log, which it is given in order."""

    def __init__(self) -> None:
        self._joined = bytearray()

    def add(self, piece: bytes) -> bytes | bytearray | None:
        """Returns the chunk that this piece ends, if it ends one."""
        if begins_a_chunk(piece):
            self._joined = bytearray()
            if ends_a_chunk(piece):
                return piece
        self._joined += memoryview(piece)[1:]
        if not ends_a_chunk(piece):
            return None
        chunk = self._joined
        self._joined = bytearray()
        return chunk
