"""Checks by regular expression. RE2 doesn't backtrack, so a search is linear in the text.

Most calls have no match, so one search for all the patterns in all the texts comes first. It may raise a
false alarm, but never misses. Only then is each pattern run on that text, and its matches confirmed.

RE2 is given UTF-8, so a `Kind` works in bytes. A `Match` that leaves this module counts characters.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import re2

from middleware.context import Context
from middleware.guardrails.json_text import Unescaped, is_json, strings_in, within_leaves
from middleware.guardrails.verdict import REDACTED, Check, Edit, Finding, Subject, edited
from middleware.offload import DECODED, in_a_thread, offload

_MAX_ALARMS = 8
"""After this many, the other texts are searched one by one, since a search of all may run to their end."""
NOT_A_MATCH = 0
"""What a `Kind.confirm` returns to reject a match."""

# What would mean something else among other patterns, or in a text among other texts: \A, \z, \Q, a flag
# that is turned off, and a named group.
_UNFIT_TO_JOIN = re2.compile(r"\\[AzQ]|\(\?[a-zA-Z]*-|\(\?P?<")
# A ^ that is not escaped and doesn't negate a class, any $, \A or \z.
_ANCHOR = re2.compile(r"(?:^|[^\[\\])\^|\$|\\[Az]")


class Kind(NamedTuple):
    """One pattern of a scanner. If it has a group named `redact`, only that part of a match is replaced."""

    name: str
    pattern: str
    confirm: Callable[[bytes, int, int], int] | None = None
    """Given the text and a match's start and end, returns where it really ends, or `NOT_A_MATCH`."""
    short: bool = False
    """Whether its matches are short enough to look for another that begins inside one."""


class Match(NamedTuple):
    """Something found, of which the part from `start` up to `end` is to be replaced."""

    context_start: int
    """Where the whole pattern began to match. That is before `start` if it has a `redact` group."""
    start: int
    end: int
    kind: str


def compile_pattern(pattern: str) -> Any:
    """Compile a pattern to search bytes with. Its `ValueError` never repeats the pattern."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(errors="replace"), options)
    except re2.error:
        raise ValueError("not a valid RE2 expression, which has no lookaround or backreferences") from None


class Scanner(Check):
    """A check that finds those of the `known` kinds that `kinds` names, or all of them for None.

    A `deadline` is by `time.monotonic`, and a search that passes it raises `TimeoutError`.
    """

    searches_raw_json = False
    """Whether it overrides `alarm_in`, which spares most of a body its parsing."""
    _confirms_at_the_end = False
    """Whether a `confirm` looks for the end of the text, as an anchor does."""

    def __init__(self, known: Sequence[Kind], kinds: Iterable[str] | None, replacement: str) -> None:
        chosen = _chosen_kinds(known, kinds)
        self.replacement = replacement
        self._kinds = [(kind, compile_pattern(kind.pattern)) for kind in chosen]
        self._any_kind = compile_pattern(_pattern_for_any(chosen))
        self._anchored = any(_ANCHOR.search(kind.pattern) for kind in chosen)

    async def inspect(
        self, ctx: Context, subjects: Sequence[Subject], redact: bool, seconds: float
    ) -> list[Finding]:
        size = sum([len(subject.text) for subject in subjects])  # a list is faster than a generator
        if not self.is_built_in:
            return await in_a_thread(ctx.team, self._findings_within, subjects, redact, seconds)
        return await offload(ctx.team, DECODED * size, self._findings_within, subjects, redact, seconds)

    def alarm_in(self, document: bytes, start: int) -> int | None:
        """Where, from `start` on, unparsed JSON first has what may be a match. It never misses one."""
        return start

    def clears(self, document: bytes) -> bool:
        return self.alarm_in(document, 0) is None

    @property
    def is_built_in(self) -> bool:
        """Whether it can be sent to another process, which a user's subclass may not survive."""
        return type(self).__module__.startswith("middleware.guardrails.")

    def _findings_within(self, subjects: Sequence[Subject], redact: bool, seconds: float) -> list[Finding]:
        return self.findings(subjects, redact, time.monotonic() + seconds)

    def findings(self, subjects: Sequence[Subject], redact: bool, deadline: float) -> list[Finding]:
        """Do what `inspect` does, in this thread."""
        findings = []
        action = "rewrite" if redact else "block"
        for index in self._suspects(subjects):
            subject = subjects[index]
            structured = _is_structured(subject)
            if structured:
                matches = self._matches_in_json(subject.text, deadline, only_one=not redact)
            else:
                matches = self.matches(subject.text, 0, deadline, only_one=not redact)
            if not matches:
                continue
            edits = [Edit(match.start, match.end, self.replacement) for match in matches]
            if redact and structured:
                edits = within_leaves(subject.text, edits)
            findings.append(Finding(index, action, reason_for(matches[0]), edits))
        return findings

    def matches(self, text: str, start: int, deadline: float, only_one: bool = False) -> list[Match]:
        """The matches in a plain text, in order. Matches that overlap become one.

        The text before `start` is only context. With `only_one`, each pattern stops at its first match.
        """
        data = text.encode(errors="replace")
        position = len(text[:start].encode(errors="replace"))
        if self._any_kind.search(data, position) is None:
            return []
        found: list[Match] = []
        for kind, regex in self._kinds:
            for match in _confirmed_matches(kind, regex, data, position, deadline):
                found.append(match)
                if only_one:
                    break
        merged = _merged(found)
        if len(data) == len(text):  # each character is one byte
            return merged
        return _in_characters(merged, data)

    def redacted(self, text: str) -> str:
        """The plain text with every match replaced. It has no deadline, so it is for short texts."""
        matches = self.matches(text, 0, deadline=math.inf)
        return edited(text, [Edit(match.start, match.end, self.replacement) for match in matches])

    def undecided_from(self, text: str, start: int) -> int:
        """In a text that goes on, where something begins that may yet turn into a match, however long.

        It is the text's length if nothing does.
        """
        return len(text)

    def _matches_in_json(self, document: str, deadline: float, only_one: bool) -> list[Match]:
        """The matches in a JSON text with its escapes read. Anchors also hold at each string value's ends."""
        parts = [(0, document)]
        if self._anchored or self._confirms_at_the_end:
            parts.extend(strings_in(document))
        found = []
        for part_start, escaped in parts:
            if time.monotonic() > deadline:
                raise TimeoutError
            view = Unescaped(escaped)
            for match in self.matches(view.text, 0, deadline, only_one):
                in_document = Match(
                    context_start=part_start + view.position(match.context_start),
                    start=part_start + view.position(match.start),
                    end=part_start + view.position(match.end),
                    kind=match.kind,
                )
                found.append(in_document)
        return _merged(found)

    def _suspects(self, subjects: Sequence[Subject]) -> Iterator[int]:
        """Yield the index of each subject that may have a match, by searching all their texts as lines."""
        if self._anchored and any(map(_is_structured, subjects)):
            yield from range(len(subjects))  # an anchor may hold inside JSON, where this search would miss it
            return
        lines = []
        for subject in subjects:
            text = subject.text
            if "\\" in text and _is_structured(subject):
                text = Unescaped(text).text
            lines.append(text.encode(errors="replace"))
        data = b"\n".join(lines)
        starts = list(accumulate([len(line) + 1 for line in lines], initial=0))
        unsearched = 0
        for _ in range(_MAX_ALARMS):
            if unsearched == len(lines):
                return
            alarm = self._any_kind.search(data, starts[unsearched])
            if alarm is None:
                return
            index = bisect_right(starts, alarm.start()) - 1
            yield index
            unsearched = index + 1
        yield from range(unsearched, len(lines))


class Patterns(Scanner):
    r"""A check for regular expressions of your own.

        Guardrail(Patterns([r"\bPROJ-\d+", r"pin: (?P<redact>\d{4})"]), action="redact")

    The syntax is RE2's, which has no lookaround or backreferences and never backtracks. In a text that is
    JSON, escapes are read before matching, `^` and `$` also match at the ends of each string value, and a
    redaction leaves valid JSON.

    Args:
        patterns: One or more expressions. If one has a group named `redact`, only that is replaced. A block
            names a pattern by its number, from 1.
        replacement: What a match becomes under `action="redact"`.

    Raises:
        ValueError: If there is no pattern, or one is not valid or matches the empty text.
    """

    name = "patterns"

    def __init__(self, patterns: Iterable[str], *, replacement: str = REDACTED) -> None:
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        if not listed:
            raise ValueError("it needs at least one pattern")
        known = []
        for number, pattern in enumerate(listed, start=1):
            known.append(Kind(f"pattern {number}", parse_pattern(pattern)))
        super().__init__(known, kinds=None, replacement=replacement)


def parse_pattern(pattern: str) -> str:
    """Return a user's pattern, or raise `ValueError` if it is of no use."""
    if compile_pattern(pattern).search(b"") is not None:
        raise ValueError("this pattern matches the empty text, and so every text")
    return pattern


def reason_for(match: Match) -> str:
    """The reason that a caller is given. It names the kind, and never quotes the match."""
    return f"it has a match for `{match.kind}`"


def _chosen_kinds(known: Sequence[Kind], names: Iterable[str] | None) -> list[Kind]:
    known_names = list(dict.fromkeys(kind.name for kind in known))
    if names is None:
        wanted = set(known_names)
    elif isinstance(names, str):
        wanted = {names}
    else:
        wanted = set(names)
    if not wanted or not wanted.issubset(known_names):
        raise ValueError(f"`kinds` are one or more of: {', '.join(known_names)}")
    return [kind for kind in known if kind.name in wanted]


def _pattern_for_any(kinds: Sequence[Kind]) -> str:
    """One pattern that matches wherever any of the kinds does, in texts that are joined as lines."""
    alternatives = []
    for kind in kinds:
        unnamed = kind.pattern.replace("(?P<redact>", "(")
        alternatives.append(f"(?m:{unnamed})")
    pattern = "|".join(alternatives)
    if _UNFIT_TO_JOIN.search(pattern):
        return ""  # it matches everywhere, so every text gets the full search
    return pattern


def _is_structured(subject: Subject) -> bool:
    """Whether the text is read as JSON. Arguments that were cut off are read as far as they go."""
    if subject.kind == "tool_call" and subject.text.lstrip().startswith("{"):
        return True
    return is_json(subject.text)


def _confirmed_matches(
    kind: Kind, regex: Any, data: bytes, position: int, deadline: float
) -> Iterator[Match]:
    """Yield one kind's matches from `position` on, counted in bytes."""
    redact_group = regex.groupindex.get(b"redact", 0)
    while position < len(data):
        found = regex.search(data, position)
        if found is None:
            return
        if time.monotonic() > deadline:
            raise TimeoutError
        start, end = found.span(redact_group)
        if start < 0:  # the group had no part in this match
            start, end = found.span()
        if kind.confirm is not None:
            end = kind.confirm(data, start, end)
        is_confirmed = end > start
        if is_confirmed:
            yield Match(found.start(), start, end, kind.name)
        if kind.short:
            position = start + 1
        elif is_confirmed:
            position = end
        else:
            position = max(start + 1, found.end())


def _merged(matches: Iterable[Match]) -> list[Match]:
    """The matches in order, with each run of overlapping ones as one, of the kind of its first."""
    merged: list[Match] = []
    for match in sorted(matches, key=attrgetter("start")):
        if not merged or match.start >= merged[-1].end:
            merged.append(match)
            continue
        last = merged[-1]
        context_start = min(last.context_start, match.context_start)
        merged[-1] = last._replace(context_start=context_start, end=max(last.end, match.end))
    return merged


def _in_characters(matches: Sequence[Match], data: bytes) -> list[Match]:
    """The matches with their byte offsets as character offsets. `data` is decoded only once."""
    byte_offsets: set[int] = set()
    for match in matches:
        byte_offsets.update((match.context_start, match.start, match.end))
    characters_before = {}
    previous = 0
    characters = 0
    for offset in sorted(byte_offsets):
        characters += len(data[previous:offset].decode(errors="ignore"))
        characters_before[offset] = characters
        previous = offset
    return [
        Match(characters_before[context_start], characters_before[start], characters_before[end], kind)
        for context_start, start, end, kind in matches
    ]
