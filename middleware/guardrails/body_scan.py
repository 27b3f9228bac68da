"""The work of checking a request's or a reply's body, as plain functions that may run in another process.

A scanner's whole job is one function, so that the texts of a large body never reach the event loop.
"""

import time
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from middleware.guardrails.excerpts import Excerpt, excerpts_of
from middleware.guardrails.review import covers, require_valid_arguments
from middleware.guardrails.scanner import Scanner
from middleware.guardrails.text_locator import Walk, texts_in, to_bytes, with_edits
from middleware.guardrails.verdict import Edit, Finding, Subject
from middleware.request import Request


class Selection(NamedTuple):
    """Which texts of a body are to be checked: those that a guardrail covers, less the exempt ones."""

    walk: Walk
    point: str
    points: frozenset[str]
    roles: frozenset[str]
    exempt_kinds: Set[str] = frozenset()
    exempt_roles: Set[str] = frozenset()
    exempt_texts: Set[str] = frozenset()

    def among(self, subjects: Sequence[Subject]) -> tuple[list[Subject], list[int]]:
        """The subjects that are selected, and the index of each."""
        indexes = [index for index, subject in enumerate(subjects) if self._takes(subject)]
        return [subjects[index] for index in indexes], indexes

    def _takes(self, subject: Subject) -> bool:
        if subject.kind in self.exempt_kinds or subject.role in self.exempt_roles:
            return False
        if self.exempt_texts and subject.text in self.exempt_texts:
            return False
        return covers(self.points, self.roles, self.point, subject)


class Scan(NamedTuple):
    """What a scanner made of a body. Each finding's index is into `subjects`."""

    findings: Sequence[Finding] = ()
    subjects: Sequence[Subject] = ()
    rewritten: bytes | None = None
    failure: Exception | None = None
    """Why the scanner gave no verdict, if it didn't."""


def selected_texts(body: bytes, selection: Selection) -> tuple[list[Subject], list[int]]:
    """The texts to check, and the index of each among all the body's texts."""
    return selection.among(texts_in(body.decode(errors="replace"), selection.walk).subjects)


def rewritten_body(body: bytes, walk: Walk, edits: Mapping[int, Sequence[Edit]]) -> bytes:
    return to_bytes(with_edits(body.decode(errors="replace"), walk, edits))


def scan(
    source: bytes | Request, selection: Selection, scanner: Scanner, action: str, seconds: float
) -> Scan:
    """Scan a body, and rewrite it if `action` is `redact`. Only findings that are acted on are returned.

    Of a `Request`, only the parts that may have a match are parsed, and the walk is given each alone.
    """
    body = source.body if isinstance(source, Request) else source
    alarm = scanner.alarm_in(body, 0)
    if alarm is None:
        return Scan()
    if isinstance(source, Request) and scanner.searches_raw_json:
        excerpts = excerpts_of(source, alarm, scanner.alarm_in)
    else:
        excerpts = [Excerpt(0, len(body))]
    parts = [_Part(excerpt, body, selection) for excerpt in excerpts]
    deadline = time.monotonic() + seconds
    try:
        for part in parts:
            part.findings = scanner.findings(part.subjects, action == "redact", deadline)
            require_valid_arguments(part.subjects, part.findings)
    except Exception as failure:
        return Scan(failure=failure)
    findings = [finding for part in parts for finding in part.findings]
    if not findings:
        return Scan()
    if action == "redact":
        return Scan([Finding(0, "rewrite", findings[-1].reason)], rewritten=_redacted(body, parts))
    if action == "block":
        return Scan([Finding(0, "block", findings[0].reason)])
    held = [Finding(index, finding.action, finding.reason) for index, finding in enumerate(findings)]
    return Scan(held, [part.subjects[finding.subject_index] for part in parts for finding in part.findings])


class _Part:
    """An excerpt, parsed, with its texts to check and then with what was found in them."""

    def __init__(self, excerpt: Excerpt, body: bytes, selection: Selection) -> None:
        self.excerpt = excerpt
        self._walk = selection.walk
        self._document = excerpt.document_in(body)
        self._texts = texts_in(self._document, selection.walk)
        self.subjects, self._indexes = selection.among(self._texts.subjects)
        self.findings: Sequence[Finding] = ()

    def rewritten(self) -> bytes:
        edits = {self._indexes[finding.subject_index]: finding.edits for finding in self.findings}
        document = with_edits(self._document, self._walk, edits, self._texts)
        return self.excerpt.without_frame(to_bytes(document))


def _redacted(body: bytes, parts: Sequence[_Part]) -> bytes:
    view = memoryview(body)
    pieces: list[bytes | memoryview] = []
    position = 0
    for part in parts:
        if part.findings:
            pieces += (view[position : part.excerpt.start], part.rewritten())
            position = part.excerpt.end
    return b"".join([*pieces, view[position:]])
