"""Checks by regular expression. RE2 doesn't backtrack, so a search is linear in the text."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import re2

from middleware.context import Context
from middleware.guardrails.json_text import Unescaped, is_json, strings_in, within_leaves
from middleware.guardrails.verdict import REDACTED, Check, Edit, Finding, Subject, edited

OFF_THE_LOOP_ABOVE = 256 * 1024
_SUSPECT_OFF_THE_LOOP_ABOVE = 8 * 1024
"""Each match begins a new search, so many matches can cost far more than one pass."""
_UNFIT_TO_JOIN = re2.compile(r"\\[AzQ]|\(\?[a-zA-Z]*-|\(\?P?<")
"""What would mean something else among other patterns, or in a text among other texts."""
_ANCHOR = re2.compile(r"(?:^|[^\[\\])\^|\$|\\[Az]")


class Kind(NamedTuple):
    """If the pattern has a group named `redact`, only that part of a match is replaced."""

    name: str
    pattern: str
    confirm: Callable[[bytes, int, int], int] | None = None
    """Given the text and a match's span, returns where it really ends, or 0 if it is none."""
    short: bool = False
    """Whether its matches are short enough to look for another that begins inside one."""


class Match(NamedTuple):
    begins: int
    """With its context, which is not replaced."""
    start: int
    end: int
    kind: str


def compile_pattern(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(errors="replace"), options)
    except re2.error:
        raise ValueError("not a valid RE2 expression, which has no lookaround or backreferences") from None


class Scanner(Check):
    def __init__(self, known: Sequence[Kind], kinds: Iterable[str] | None, replacement: str) -> None:
        names = list(dict.fromkeys(kind.name for kind in known))
        wanted = set(names if kinds is None else [kinds] if isinstance(kinds, str) else kinds)
        if not wanted or not wanted <= set(names):
            raise ValueError(f"`kinds` are one or more of: {', '.join(names)}")
        self._kinds = [(kind, compile_pattern(kind.pattern)) for kind in known if kind.name in wanted]
        self.replacement = replacement
        # One search of all the texts together clears most calls.
        joined = "|".join(f"(?m:{kind.pattern.replace('(?P<redact>', '(')})" for kind, _ in self._kinds)
        self._any = compile_pattern("" if _UNFIT_TO_JOIN.search(joined) else joined)
        self._anchored = any(_ANCHOR.search(kind.pattern) for kind, _ in self._kinds)

    async def inspect(
        self, ctx: Context, subjects: Sequence[Subject], redact: bool, seconds: float
    ) -> list[Finding]:
        deadline, size = time.monotonic() + seconds, sum([len(subject.text) for subject in subjects])
        if size <= OFF_THE_LOOP_ABOVE and not self._suspects_any(subjects):
            return []
        if size <= _SUSPECT_OFF_THE_LOOP_ABOVE:
            return self.findings(subjects, redact, deadline)
        return await asyncio.to_thread(self.findings, subjects, redact, deadline)

    def findings(self, subjects: Sequence[Subject], redact: bool, deadline: float) -> list[Finding]:
        findings = []
        for place, subject in enumerate(subjects if self._suspects_any(subjects) else ()):
            text, structured = subject.text, _is_structured(subject)
            if structured:
                parts = [(0, text), *(strings_in(text) if self._anchored else ())]
                matches = _merged(
                    each for at, part in parts for each in self._in_json(at, part, deadline, not redact)
                )
            else:
                matches = self.matches(text, 0, deadline, only_one=not redact)
            if not matches:
                continue
            edits = [Edit(match.start, match.end, self.replacement) for match in matches]
            if redact and structured:
                edits = within_leaves(text, edits)
            findings.append(Finding(place, "rewrite" if redact else "block", reason_for(matches[0]), edits))
        return findings

    def matches(self, text: str, start: int, deadline: float, only_one: bool = False) -> list[Match]:
        """In order. Those that overlap become one. The text before `start` is only context."""
        data, position = text.encode(errors="replace"), len(text[:start].encode(errors="replace"))
        if self._any.search(data, position) is None:
            return []
        found: list[Match] = []
        for kind, regex in self._kinds:
            for match in _matches_of(kind, regex, data, position, deadline):
                found.append(match)
                if only_one:
                    break
        return _merged(found) if len(data) == len(text) else _in_characters(_merged(found), data)

    def redacted(self, text: str) -> str:
        matches = self.matches(text, 0, float("inf"))
        return edited(text, [Edit(each.start, each.end, self.replacement) for each in matches])

    def undecided_from(self, text: str, start: int) -> int:
        """Of a text that goes on: where something begins that may yet turn into a match, however long."""
        return len(text)

    def _in_json(self, offset: int, escaped: str, deadline: float, only_one: bool) -> Iterator[Match]:
        if time.monotonic() > deadline:
            raise TimeoutError
        view = Unescaped(escaped)
        for begins, start, end, kind in self.matches(view.text, 0, deadline, only_one):
            begins, start, end = (offset + view.position(each) for each in (begins, start, end))
            yield Match(begins, start, end, kind)

    def _suspects_any(self, subjects: Sequence[Subject]) -> bool:
        if self._anchored and any(map(_is_structured, subjects)):
            return True
        texts = [
            Unescaped(text).text if "\\" in (text := subject.text) and _is_structured(subject) else text
            for subject in subjects
        ]
        return self._any.search("\n".join(texts).encode(errors="replace")) is not None


class Patterns(Scanner):
    """Your own expressions, in RE2's syntax."""

    name = "patterns"

    def __init__(self, patterns: Iterable[str], *, replacement: str = REDACTED) -> None:
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        if not listed:
            raise ValueError("it needs at least one pattern")
        kinds = [Kind(f"pattern {number}", parse_pattern(each)) for number, each in enumerate(listed, 1)]
        super().__init__(kinds, None, replacement)


def parse_pattern(pattern: str) -> str:
    if compile_pattern(pattern).search(b"") is not None:
        raise ValueError("this pattern matches the empty text, and so every text")
    return pattern


def reason_for(match: Match) -> str:
    return f"it has a match for `{match.kind}`"


def _is_structured(subject: Subject) -> bool:
    """A call's arguments may have been cut off, and are read as far as they go."""
    return (subject.kind == "tool_call" and subject.text.lstrip().startswith("{")) or is_json(subject.text)


def _matches_of(kind: Kind, regex: Any, data: bytes, position: int, deadline: float) -> Iterator[Match]:
    group = regex.groupindex.get(b"redact", 0)
    while position < len(data) and (found := regex.search(data, position)) is not None:
        if time.monotonic() > deadline:
            raise TimeoutError
        start, end = found.span(group if found.start(group) >= 0 else 0)
        if (confirmed := kind.confirm(data, start, end) if kind.confirm else end) > start:
            yield Match(found.start(), start, confirmed, kind.name)
            position = start + 1 if kind.short else confirmed
        else:
            position = max(start + 1, 0 if kind.short else found.end())


def _merged(matches: Iterable[Match]) -> list[Match]:
    merged: list[Match] = []
    for match in sorted(matches, key=lambda each: each.start):
        if merged and match.start < (last := merged[-1]).end:
            merged[-1] = last._replace(begins=min(last.begins, match.begins), end=max(last.end, match.end))
        else:
            merged.append(match)
    return merged


def _in_characters(matches: Sequence[Match], data: bytes) -> list[Match]:
    offsets, position, count = {}, 0, 0
    for offset in sorted({each for match in matches for each in match[:3]}):
        count += len(data[position:offset].decode(errors="ignore"))
        offsets[offset], position = count, offset
    return [
        Match(offsets[begins], offsets[start], offsets[end], kind) for begins, start, end, kind in matches
    ]
