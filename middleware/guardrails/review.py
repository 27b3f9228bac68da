"""One check, applied: what it covers, its deadline, what its failure means, and the record of its verdicts.

Every verdict other than allow is recorded or handed on for approval. A reason is cut short and cleared of
secrets before anyone sees it.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from middleware.clock import Clock, deadline_after
from middleware.context import Context
from middleware.errors import Refusal
from middleware.guardrails.json_text import is_json
from middleware.guardrails.scanner import Scanner
from middleware.guardrails.secrets import Secrets
from middleware.guardrails.verdict import Check, CheckFailed, Edit, Finding, Subject, edited
from middleware.messages import ToolUse, plain
from middleware.offload import NotDone

NO_PAUSE = "only a hosted agent's own turn, in a session, can pause for it"
_MAX_REASON = 500
_MAX_REASON_SCANNED = 4 * _MAX_REASON
"""More is scanned than is shown, so that a secret that the cut would split is still found."""
_NOUN_AT = {"input": "input", "output": "reply", "tool_call": "tool call", "tool_result": "tool's result"}
_SECRETS = Secrets()

log = logging.getLogger("scallion.guardrails")


class AuditLog(Protocol):
    """What a guardrail needs of an audit log."""

    def verdict(self, ctx: Context, guardrail: str, point: str, verdict: str, reason: str) -> None:
        """Record that a guardrail has `blocked`, `rewritten`, `observed` or `failed`."""

    async def flush(self) -> None:
        """Return once all that was recorded is stored, or the store has failed."""


class Blocked(Refusal):
    """The refusal of a call by a guardrail."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="guardrail_blocked")


class Ruling(NamedTuple):
    """What must be done about subjects of which none was blocked."""

    edits: dict[int, Sequence[Edit]]
    """The rewrites, by the index of their subject."""
    held: list[Finding]
    """The findings that need a person's approval."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Reviewer:
    """A guardrail's check with its options. It keeps no state, and knows nothing of where texts come from."""

    check: Check
    name: str
    points: frozenset[str]
    roles: frozenset[str]
    action: str
    timeout: float
    fail_open: bool
    clock: Clock
    audit: AuditLog | None = None

    def covers(self, point: str, subject: Subject) -> bool:
        """Whether a subject that is found at this point is to be checked."""
        return covers(self.points, self.roles, point, subject)

    async def review(self, ctx: Context, point: str, subjects: Sequence[Subject]) -> Ruling:
        """Run the check and act on its findings. Raises `Blocked`."""
        findings = await self.inspect(ctx, point, subjects)
        return self.decide(ctx, point, findings)

    async def inspect(self, ctx: Context, point: str, subjects: Sequence[Subject]) -> list[Finding]:
        """Run the check within its timeout, and return its findings without acting on them."""
        if not subjects:
            return []
        for subject in subjects:
            subject.point = point
        redact = self.action == "redact"
        try:
            if isinstance(self.check, Scanner) and self.check.is_built_in:
                # It keeps its own time, from when its turn comes. Or a team could queue up enough work
                # to get past a guardrail that fails open.
                findings = await self.check.inspect(ctx, subjects, redact, self.timeout)
            else:
                async with deadline_after(self.clock, self.timeout):
                    findings = await self.check.inspect(ctx, subjects, redact, self.timeout)
            require_valid_arguments(subjects, findings)
        except NotDone:
            raise
        except Exception as error:
            return self.handle_failure(ctx, point, error)
        return findings

    def handle_failure(self, ctx: Context, point: str, error: Exception) -> list[Finding]:
        """The findings that stand for a check that has failed: one that blocks, or none if it fails open."""
        if isinstance(error, TimeoutError):
            cause = f"it timed out (its `timeout` is {self.timeout:g} s)"
        elif isinstance(error, CheckFailed):
            cause = f"it failed: {error}"
        else:
            log.error("%s: the guardrail `%s` failed", ctx.request_id, self.name, exc_info=error)
            cause = f"it failed, and the gateway's log has the cause, under {ctx.request_id}"
        if self.fail_open:
            self.record(ctx, point, "failed", cause)
            return []
        if isinstance(error, CheckFailed) and isinstance(error.__cause__, Refusal):
            raise error.__cause__  # a limit has refused a judge's call
        return [Finding(0, "fail", cause)]

    def decide(self, ctx: Context, point: str, findings: Iterable[Finding]) -> Ruling:
        """Raise `Blocked` for the first finding that blocks, or else say what to rewrite and what to hold."""
        edits = {}
        held = []
        last_rewrite = None
        for finding in findings:
            if finding.action == "rewrite":
                edits[finding.subject_index] = finding.edits
                last_rewrite = finding
            elif self._needs_approval(finding):
                held.append(finding)
            else:
                raise self.block(ctx, point, finding.reason)
        if last_rewrite is not None:
            self.record(ctx, point, "rewritten", last_rewrite.reason)
        return Ruling(edits, held)

    def block(self, ctx: Context, point: str, reason: str) -> Blocked:
        """Record a block, and return the refusal to raise."""
        self.record(ctx, point, "blocked", reason)
        return Blocked(self._sentence(f"blocked the {_NOUN_AT[point]}", reason))

    def block_unapproved(self, ctx: Context, point: str, ruling: Ruling, why: str = NO_PAUSE) -> Blocked:
        """Block what needs approval where nothing can wait for it. `why` tells the caller why not."""
        reason = ruling.held[0].reason or "it found something"
        return self.block(ctx, point, f"{reason.rstrip('.')}. That needs approval, and {why}")

    def approval_reason(self, point: str, finding: Finding) -> str:
        """The sentence that tells an approver why they are asked."""
        return self._sentence(f"wants the {_NOUN_AT[point]} approved", finding.reason)

    def record(self, ctx: Context, point: str, verdict: str, reason: str) -> None:
        """Put a verdict in the audit log, if there is one."""
        if self.audit is not None:
            self.audit.verdict(ctx, self.name, point, verdict, _safe_to_show(reason))

    async def flush_audit(self) -> None:
        """Wait for the audit log, so that a block is on record before its caller hears of it."""
        if self.audit is not None:
            await self.audit.flush()

    def _needs_approval(self, finding: Finding) -> bool:
        if finding.action == "fail":
            return False
        return finding.action == "require_approval" or self.action == "require_approval"

    def _sentence(self, predicate: str, reason: str) -> str:
        sentence = f"The guardrail `{self.name}` {predicate}: {_safe_to_show(reason)}"
        return sentence.rstrip(".: ") + "."  # the reason may be empty, or have a full stop of its own


def covers(points: frozenset[str], roles: frozenset[str], point: str, subject: Subject) -> bool:
    """Whether a guardrail with these `points` and `roles` checks a subject that is found at `point`."""
    if point == "output":
        return True
    if point == "input":
        if subject.kind == "tool_result" and "tool_result" in points:
            return True
        return subject.role in roles
    return subject.kind == point


def _safe_to_show(reason: str) -> str:
    """The reason, cut short and without secrets, since a user's check may quote what it found."""
    text = plain(str(reason))[:_MAX_REASON_SCANNED]
    return _SECRETS.redacted(text)[:_MAX_REASON]


def require_valid_arguments(subjects: Sequence[Subject], findings: Iterable[Finding]) -> None:
    """Raise `CheckFailed` if a rewrite turns a tool call's JSON object into anything else."""
    for finding in findings:
        subject = subjects[finding.subject_index]
        if finding.action != "rewrite" or subject.kind != "tool_call":
            continue
        if not is_json(subject.text) or subject.arguments is None:
            continue
        new_text = edited(subject.text, finding.edits)
        if not new_text.strip() or ToolUse("", "", plain(new_text)).parsed() is None:
            raise CheckFailed("it rewrote a call's arguments into something other than a JSON object")
