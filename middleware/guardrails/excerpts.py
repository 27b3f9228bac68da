"""Cuts out the parts of a request that a search of its bytes points to, so that only those are parsed.

A part is an entry of a top-level list, such as one message, or else a whole top-level field.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import msgspec

from middleware.request import Request, field_spans

_MAX_EXCERPTS = 16
"""With more, the body is taken whole, since each search may run to its end."""
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_gap_between_entries = re.compile(rb"[\s,]*").match
_end_of = itemgetter(1)

_Span = tuple[int, int]


class Excerpt(NamedTuple):
    """A body's bytes from `start` up to `end`. Between `opening` and `closing`, they are a body too."""

    start: int
    end: int
    opening: bytes = b""
    closing: bytes = b""

    def document_in(self, body: bytes) -> str:
        return (self.opening + body[self.start : self.end] + self.closing).decode(errors="replace")

    def without_frame(self, document: bytes) -> bytes:
        """What an edited document has in place of the excerpt."""
        return document[len(self.opening) : len(document) - len(self.closing)]


def excerpts_of(
    request: Request, alarm: int, next_alarm: Callable[[bytes, int], int | None]
) -> list[Excerpt]:
    """The parts of a request that have an alarm, in order. `alarm` is where the first one begins.

    The search goes on from the end of each part, so that a match that runs past it can't hide another.
    """
    body = request.body
    excerpts: list[Excerpt] = []
    for name, (start, end) in field_spans(request).items():
        if alarm >= end:
            continue
        opening = b"{%b:" % msgspec.json.encode(name)
        closing = b"}"
        parts = _entries(body, start, end)
        if parts:
            opening += b"["
            closing = b"]}"
        else:
            parts = [(start, end)]
        while alarm < _end_of(parts[-1]):
            if len(excerpts) == _MAX_EXCERPTS:
                return [Excerpt(0, len(body))]
            index = bisect_right(parts, alarm, key=_end_of)
            excerpts.append(Excerpt(*parts[index], opening, closing))
            following = next_alarm(body, excerpts[-1].end)
            if following is None:
                return excerpts
            alarm = following
    return excerpts


def _entries(body: bytes, start: int, end: int) -> list[_Span]:
    """Where each entry of a list is. There are none if the value is anything else, or hard to split."""
    try:
        entries = _split_list(memoryview(body)[start:end])
    except (msgspec.DecodeError, RecursionError):
        return []
    spans = []
    entry_end = start + 1
    for entry in entries:
        entry_start = _gap_between_entries(body, entry_end).end()  # type: ignore[union-attr]
        entry_end = entry_start + len(entry)
        spans.append((entry_start, entry_end))
    return spans
