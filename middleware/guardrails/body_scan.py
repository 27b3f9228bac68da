"""The work of checking a request's or a reply's body, as plain functions that may run in another process.

A scanner's whole job is one function, so that the texts of a large body never reach the event loop.
"""

import time
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from middleware.guardrails.review import covers, require_valid_arguments
from middleware.guardrails.scanner import Scanner
from middleware.guardrails.text_locator import Walk, texts_in, to_bytes, with_edits
from middleware.guardrails.verdict import Edit, Finding, Subject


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


def scan(body: bytes, selection: Selection, scanner: Scanner, action: str, seconds: float) -> Scan:
    """Scan a body, and rewrite it if `action` is `redact`. Only findings that are acted on are returned."""
    if scanner.clears(body):
        return Scan()
    document = body.decode(errors="replace")
    found = texts_in(document, selection.walk)
    subjects, indexes = selection.among(found.subjects)
    try:
        findings = scanner.findings(subjects, action == "redact", time.monotonic() + seconds)
        require_valid_arguments(subjects, findings)
    except Exception as failure:
        return Scan(failure=failure)
    if not findings:
        return Scan()
    if action == "redact":
        edits = {indexes[finding.subject_index]: finding.edits for finding in findings}
        on_record = Finding(0, "rewrite", findings[-1].reason)
        return Scan([on_record], rewritten=to_bytes(with_edits(document, selection.walk, edits, found)))
    if action == "block":
        return Scan([Finding(0, "block", findings[0].reason)])
    held = [Finding(index, finding.action, finding.reason) for index, finding in enumerate(findings)]
    return Scan(held, [subjects[finding.subject_index] for finding in findings])
