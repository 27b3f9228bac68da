"""What a check is shown, and what it answers.

A user's function answers for one `Subject` with a `Verdict`. Inside the package every check is a `Check`,
which answers for many subjects at once with a `Finding` for each that it doesn't allow.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from middleware.context import Context
from middleware.messages import ToolUse

POINTS = ("input", "output", "tool_call", "tool_result")
ROLES = ("system", "user", "assistant", "tool")
REDACTED = "[REDACTED]"


class Subject(Struct, gc=False):
    """One text that a check is shown. To change it, return `Verdict.rewrite`.

    Attributes:
        text: The text. That of a tool call is its arguments, which are usually JSON.
        role: Who it is from: `system`, `user`, `assistant` or `tool`.
        kind: What it is: `text`, `reasoning`, `tool_call` or `tool_result`.
        tool: For a tool call or its result, the tool's name, where that is known.
        point: Where it is being checked: `input`, `output`, `tool_call` or `tool_result`.
    """

    text: str
    role: str
    kind: str = "text"
    tool: str = ""
    point: str = ""

    @property
    def arguments(self) -> dict[str, Any] | None:
        """A tool call's arguments. It is None for any other kind, or if they are not a JSON object."""
        if self.kind != "tool_call":
            return None
        return ToolUse("", "", self.text).parsed()

    def __repr__(self) -> str:
        # The text stays out of whatever prints a subject.
        return f"<Subject {self.kind} of {len(self.text)} characters>"


class Verdict(Struct, frozen=True):
    """What a check of your own says about one subject. Make it with one of the four class methods.

        def no_prices(ctx, subject):
            if "$" in subject.text:
                return Verdict.block("Prices come from the shop")

    A `reason` is shown to the caller and kept in the audit log, so it should not quote what was found.
    """

    action: Literal["allow", "block", "rewrite", "require_approval"]
    reason: str = ""
    text: str = ""
    """The new text of a rewrite."""

    @classmethod
    def allow(cls) -> "Verdict":
        """Let the subject pass. Returning None does the same."""
        return cls("allow")

    @classmethod
    def block(cls, reason: str = "") -> "Verdict":
        """Object to the subject. The guardrail's `action` says what follows, by default a refusal."""
        return cls("block", reason)

    @classmethod
    def rewrite(cls, new: str | Mapping[str, Any]) -> "Verdict":
        """Go on with a new text, or with new arguments for a tool call.

        Arguments that were a JSON object must stay one, or the check counts as failed.
        """
        if isinstance(new, str):
            return cls("rewrite", text=new)
        return cls("rewrite", text=msgspec.json.encode(dict(new)).decode())

    @classmethod
    def require_approval(cls, reason: str = "") -> "Verdict":
        """Wait for a person to approve the subject. Where a call can't pause for that, it is blocked."""
        return cls("require_approval", reason)


class Edit(NamedTuple):
    """Puts `text` in place of the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


class Finding(NamedTuple):
    """A verdict other than allow, on one of the subjects that a check was given."""

    subject_index: int
    action: str
    """`block`, `rewrite` or `require_approval`, or `fail` if the check itself has failed."""
    reason: str = ""
    edits: Sequence[Edit] = ()
    """The edits of a rewrite. They are in order, and don't overlap."""


class Check(ABC):
    """What a guardrail applies: a scanner, a user's function, a judge or a webhook."""

    name: str

    def clears(self, document: bytes) -> bool:
        """Whether it can tell, without parsing this JSON, that it would allow every text in it."""
        return False

    @abstractmethod
    async def inspect(
        self, ctx: Context, subjects: Sequence[Subject], redact: bool, seconds: float
    ) -> list[Finding]:
        """Return a finding for each subject that is not allowed, in order.

        With `redact`, it rewrites what it would block. It is cancelled after `seconds`, so only work that
        can't be cancelled needs to watch the time.
        """


class CheckFailed(Exception):
    """A check could not give a verdict. The message is ours, and so may be shown.

    If it is raised from the `Refusal` of a limit, the caller gets that refusal.
    """


def finding_of(verdict: Verdict, index: int, subject: Subject, redact: bool) -> Finding | None:
    """The finding for a verdict on the subject at `index`, or None if it leaves the subject as it is."""
    if verdict.action == "allow":
        return None
    if verdict.action == "rewrite":
        if verdict.text == subject.text:
            return None
        return Finding(index, "rewrite", verdict.reason, [_difference(subject.text, verdict.text)])
    # A tool call is blocked all the same, since it can't run with its arguments replaced whole.
    if verdict.action == "block" and redact and subject.kind != "tool_call":
        return Finding(index, "rewrite", verdict.reason, [Edit(0, len(subject.text), REDACTED)])
    return Finding(index, verdict.action, verdict.reason)


def edited(text: str, edits: Sequence[Edit]) -> str:
    """The text with the edits made. They must be in order, and not overlap."""
    parts = []
    position = 0
    for edit in edits:
        parts.append(text[position : edit.start])
        parts.append(edit.text)
        position = edit.end
    parts.append(text[position:])
    return "".join(parts)


def _difference(old: str, new: str) -> Edit:
    """The smallest single edit that turns `old` into `new`."""
    prefix = _common_prefix_length(old, new)
    suffix = _common_prefix_length(old[prefix:][::-1], new[prefix:][::-1])
    return Edit(prefix, len(old) - suffix, new[prefix : len(new) - suffix])


def _common_prefix_length(one: str, other: str) -> int:
    # It bisects for the first length at which they differ, since a loop over characters is slow in Python.
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))
