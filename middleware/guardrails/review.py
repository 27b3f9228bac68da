"""One check, applied: its deadline, what its failure means, and the record of what it decided."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from middleware.clock import Clock, deadline_after
from middleware.context import Context
from middleware.errors import Refusal
from middleware.governance.audit import Audit
from middleware.guardrails.json_text import is_json
from middleware.guardrails.secrets import Secrets
from middleware.guardrails.verdict import Check, CheckFailed, Edit, Finding, Subject, edited
from middleware.messages import ToolUse, plain

_MAX_REASON = 500
_WHAT = {"input": "input", "output": "reply", "tool_call": "tool call", "tool_result": "tool's result"}

log = logging.getLogger("scallion.guardrails")


class Blocked(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(message, code="guardrail_blocked")


class Ruling(NamedTuple):
    """On subjects that were not blocked."""

    edits: dict[int, Sequence[Edit]]
    held: list[Finding]
    """Those that need a person's approval."""


class Reviewer:
    audit: Audit | None = None

    def __init__(
        self, check: Check, name: str, action: str, seconds: float, fail_open: bool, clock: Clock
    ) -> None:
        self.check, self.name, self.action, self.seconds, self.clock = check, name, action, seconds, clock
        self._fail_open = fail_open

    async def review(self, ctx: Context, point: str, subjects: Sequence[Subject]) -> Ruling:
        """Raises `Blocked`."""
        return self.rule(ctx, point, await self.inspect(ctx, point, subjects))

    async def inspect(self, ctx: Context, point: str, subjects: Sequence[Subject]) -> list[Finding]:
        if not subjects:
            return []
        for subject in subjects:
            subject.point = point
        try:
            async with deadline_after(self.clock, self.seconds):
                findings = await self.check.inspect(ctx, subjects, self.action == "redact", self.seconds)
            for finding in findings:
                if finding.action == "rewrite":
                    _require_still_arguments(subjects[finding.place], finding.edits)
        except Exception as error:
            return self.failed(ctx, point, error)
        return findings

    def failed(self, ctx: Context, point: str, error: Exception) -> list[Finding]:
        if isinstance(error, TimeoutError):
            cause = f"it timed out (its `timeout` is {self.seconds:g} s)"
        elif isinstance(error, CheckFailed):
            cause = f"it failed: {error}"
        else:
            log.error("%s: the guardrail `%s` failed", ctx.request_id, self.name, exc_info=error)
            cause = f"it failed, and the gateway's log has the cause, under {ctx.request_id}"
        if not self._fail_open:
            if isinstance(error, CheckFailed) and isinstance(limit := error.__cause__, Refusal):
                raise limit
            return [Finding(0, "fail", cause)]
        self.note(ctx, point, "failed", cause)
        return []

    def rule(self, ctx: Context, point: str, findings: Iterable[Finding]) -> Ruling:
        ruling, rewrite = Ruling({}, []), None
        for finding in findings:
            if finding.action == "rewrite":
                ruling.edits[finding.place], rewrite = finding.edits, finding
            elif finding.action != "fail" and "require_approval" in (finding.action, self.action):
                ruling.held.append(finding)
            else:
                raise self.block(ctx, point, finding.reason)
        if rewrite is not None:
            self.note(ctx, point, "rewritten", rewrite.reason)
        return ruling

    def block(self, ctx: Context, point: str, reason: str) -> Blocked:
        self.note(ctx, point, "blocked", reason)
        return Blocked(self._sentence(f"blocked the {_WHAT[point]}", reason))

    def block_for_want_of_a_pause(self, ctx: Context, point: str, ruling: Ruling, why: str) -> Blocked:
        reason = (ruling.held[0].reason or "it found something").rstrip(".")
        return self.block(ctx, point, f"{reason}. That needs approval, and {why}")

    def request_for_approval(self, point: str, ruling: Ruling) -> str:
        return self._sentence(f"wants the {_WHAT[point]} approved", ruling.held[0].reason)

    def note(self, ctx: Context, point: str, verdict: str, reason: str) -> None:
        if self.audit is not None:
            self.audit.verdict(ctx, self.name, point, verdict, _fit_to_show(reason))

    async def stored(self) -> None:
        """A block is on record before its caller hears of it."""
        if self.audit is not None:
            await self.audit.flush()

    def _sentence(self, did: str, reason: str) -> str:
        return f"The guardrail `{self.name}` {did}: {_fit_to_show(reason)}".rstrip(".: ") + "."


_SECRETS = Secrets()


def _fit_to_show(reason: str) -> str:
    """A user's check may quote what it found."""
    return _SECRETS.redacted(plain(str(reason))[: 4 * _MAX_REASON])[:_MAX_REASON]


def _require_still_arguments(subject: Subject, edits: Sequence[Edit]) -> None:
    was_json = subject.kind == "tool_call" and is_json(subject.text) and subject.arguments is not None
    if was_json and not (
        (new := edited(subject.text, edits)).strip() and ToolUse("", "", plain(new)).parsed() is not None
    ):
        raise CheckFailed("it rewrote a call's arguments into something other than a JSON object")
