"""A stream's events, held back until their text has been checked. They leave in order, and unless a
rewrite touches them, byte for byte."""

import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from middleware.guardrails.scanner import Scanner, reason_for
from middleware.guardrails.text_locator import Channel, TextLocator, Texts, texts_in, with_edits
from middleware.guardrails.verdict import CheckFailed, Edit, Finding, Subject

MAX_HELD = 64 * 2**20
_EVENT_OVERHEAD = 200
_CONTEXT = 2
"""Characters before the held text, for a pattern to tell whether a word begins there."""
_LONGEST_WORD = 16 * 1024
_opens_as_json = re.compile(r'\s*(?:\{|\[\s*[\[{"])').match
_word = re.compile(r"[A-Za-z0-9_.+/=@:%~\\-]*").match


class _Event:
    __slots__ = ("edits", "event", "size", "unchecked")

    def __init__(self, event: Any, size: int) -> None:
        self.event, self.size = event, size
        self.unchecked = 0
        """Of its pieces."""
        self.edits: dict[int, list[Edit]] | None = None


class _Piece(NamedTuple):
    event: _Event
    place: int
    start: int
    end: int
    editable: bool


class Run:
    """One text of the stream. Positions count from its first character."""

    def __init__(self, first: Subject) -> None:
        self._first = first
        self._parts: list[str] = []
        self._pieces: deque[_Piece] = deque()
        self._before = ""
        self._checked = self._length = self._next_look = 0
        self.kind = first.kind
        # A call is acted on whole, and JSON's escapes and strings can only be read from its start.
        self._held_whole = first.kind == "tool_call"

    def subject(self) -> Subject:
        """What is not checked yet."""
        return Subject("".join(self._parts), self._first.role, self.kind, self._first.tool)

    def add(self, event: _Event, place: int, subject: Subject, editable: bool) -> None:
        self._parts.append(text := subject.text)
        self._pieces.append(_Piece(event, place, self._length, self._length + len(text), editable))
        self._length += len(text)
        self._first.tool = self._first.tool or subject.tool
        event.unchecked += 1

    def look(
        self, scanner: Scanner, window: int | None, redact: bool, seconds: float
    ) -> tuple[list[Finding], int]:
        """What is certain by now, and for how many characters. Without a window, the text is whole."""
        deadline, held = time.monotonic() + seconds, self._length - self._checked
        if window is None and not self._checked:
            return scanner.findings([self.subject()], redact, deadline), held
        if window is not None and (self._held_whole or held <= window or self._length < self._next_look):
            return [], 0
        self._parts = ["".join(self._parts)]
        if not self._checked and _opens_as_json(self._parts[0]):
            self._held_whole = True
            return [], 0
        text, offset = self._before + self._parts[0], len(self._before)
        matches, cut = scanner.matches(text, offset, deadline), len(text)
        if window is not None:
            cut = _outside_of_a_word(text, cut - window, offset)
            cut = min(cut, scanner.undecided_from(text, offset))
            while matches and matches[-1].end > cut:
                cut = min(cut, matches.pop().begins)
            # While much is held, it is searched ever more seldom, which keeps the whole linear.
            self._next_look = self._length + (len(text) - cut) // 8
        edits = [Edit(each.start - offset, each.end - offset, scanner.replacement) for each in matches]
        action = "rewrite" if redact else "block"
        return [Finding(0, action, reason_for(matches[0]), edits)] if matches else [], cut - offset

    def settle(self, edits: Sequence[Edit], count: int | None = None) -> None:
        """Lets go of the next `count` characters, or of all, with `edits` made to them."""
        pieces, text = self._pieces, "".join(self._parts)
        for start, end, new in edits:
            start, end = start + self._checked, end + self._checked
            while (
                len(pieces) > 1
                and pieces[0].end <= start
                and (pieces[0].end < self._length or not pieces[0].editable)
            ):
                pieces.popleft().event.unchecked -= 1
            for at, piece in enumerate(pieces):
                if at and piece.start >= end:
                    break
                if not at or piece.end > piece.start:
                    piece.event.edits = piece.event.edits or {}
                    span = max(start, piece.start) - piece.start, min(end, piece.end) - piece.start
                    piece.event.edits.setdefault(piece.place, []).append(Edit(*span, "" if at else new))
        count = len(text) if count is None else count
        self._checked += count
        self._before, self._parts = (self._before + text[:count])[-_CONTEXT:], [text[count:]]
        while pieces and pieces[0].end <= self._checked:
            pieces.popleft().event.unchecked -= 1


class HeldStream:
    def __init__(self, text_locator: TextLocator) -> None:
        self._wording = text_locator
        self._walk = text_locator.stream()
        self._events: deque[_Event] = deque()
        self._size = 0
        self.open: dict[Channel, Run] = {}

    def take(self, event: Any) -> tuple[list[Run], list[Run]]:
        """The runs that it adds to, and those that are now whole."""
        document = self._wording.document_of(event)
        texts = Texts() if document is None else texts_in(document, self._walk)
        if texts.failed:  # what is held can't be checked to its end, and the reader must hear of the failure
            self._events.clear()
            self.open.clear()
        self._events.append(held := _Event(event, len(document or "") + _EVENT_OVERHEAD))
        self._size += held.size
        if self._size > MAX_HELD:
            raise CheckFailed(f"it would have to hold more than {MAX_HELD >> 20} MiB of the stream")
        grown, whole = [], []
        for place, (subject, channel) in enumerate(zip(texts.subjects, texts.channels, strict=True)):
            if channel is None:
                whole.append(run := Run(subject))
            else:
                grown.append(run := self.open.get(channel) or self.open.setdefault(channel, Run(subject)))
            run.add(held, place, subject, texts.nodes[place] is not None)
        for stem in texts.closed:
            whole += [self.open.pop(name) for name in list(self.open) if name[: len(stem)] == stem]
        return grown, whole

    def close(self) -> list[Run]:
        runs, self.open = list(self.open.values()), {}
        return runs

    def ready(self) -> Iterator[Any]:
        while self._events and not self._events[0].unchecked:
            held = self._events.popleft()
            self._size -= held.size
            if held.edits is None:
                yield held.event
            else:
                document = self._wording.document_of(held.event) or ""
                yield self._wording.event_with(
                    held.event, with_edits(document, self._wording.stream(), held.edits)
                )


def _outside_of_a_word(text: str, cut: int, least: int) -> int:
    """So a token of any length is seen whole."""
    behind = text[max(least, cut - _LONGEST_WORD) : cut]
    found = _word(behind[::-1])
    return cut - found.end() if found and found.end() < _LONGEST_WORD else cut
