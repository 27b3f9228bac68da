"""What a check is shown, and what it answers."""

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
    """One text. That of a tool call is its arguments, which are usually JSON."""

    text: str
    role: str
    kind: str = "text"
    """`text`, `reasoning`, `tool_call` or `tool_result`."""
    tool: str = ""
    point: str = ""

    @property
    def arguments(self) -> dict[str, Any] | None:
        """Of a tool call, if they are a JSON object."""
        return ToolUse("", "", self.text).parsed() if self.kind == "tool_call" else None

    def __repr__(self) -> str:
        return f"<Subject {self.kind} of {len(self.text)} characters>"


class Verdict(Struct, frozen=True):
    """A `reason` is shown to the caller, so it should not quote what was found."""

    action: Literal["allow", "block", "rewrite", "require_approval"]
    reason: str = ""
    text: str = ""

    @classmethod
    def allow(cls) -> "Verdict":
        return cls("allow")

    @classmethod
    def block(cls, reason: str = "") -> "Verdict":
        return cls("block", reason)

    @classmethod
    def rewrite(cls, new: str | Mapping[str, Any]) -> "Verdict":
        """The new text, or a tool call's new arguments."""
        return cls("rewrite", text=new if isinstance(new, str) else msgspec.json.encode(dict(new)).decode())

    @classmethod
    def require_approval(cls, reason: str = "") -> "Verdict":
        return cls("require_approval", reason)


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Finding(NamedTuple):
    """A verdict other than allow, on the subject at `place`."""

    place: int
    action: str
    reason: str = ""
    edits: Sequence[Edit] = ()
    """In order, and apart."""


class Check(ABC):
    name: str

    def clears(self, document: bytes) -> bool:
        """Whether it can tell, without parsing this JSON, that it would allow every text in it."""
        return False

    @abstractmethod
    async def inspect(
        self, ctx: Context, subjects: Sequence[Subject], redact: bool, seconds: float
    ) -> list[Finding]:
        """With `redact`, what it would block it rewrites. `seconds` is for work that can't be cancelled."""


class CheckFailed(Exception):
    """Its message is ours, and so may be shown. If a limit caused it, the caller gets that refusal."""


def finding_of(verdict: Verdict, place: int, subject: Subject, redact: bool) -> Finding | None:
    if verdict.action == "block" and redact and subject.kind != "tool_call":
        return Finding(place, "rewrite", verdict.reason, [Edit(0, len(subject.text), REDACTED)])
    if verdict.action == "rewrite" and verdict.text != subject.text:
        return Finding(place, "rewrite", verdict.reason, [_difference(subject.text, verdict.text)])
    return None if verdict.action in ("allow", "rewrite") else Finding(place, verdict.action, verdict.reason)


def edited(text: str, edits: Sequence[Edit]) -> str:
    parts, position = list[str](), 0
    for start, end, new in edits:
        parts += (text[position:start], new)
        position = end
    return "".join([*parts, text[position:]])


def _difference(old: str, new: str) -> Edit:
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    return Edit(head, len(old) - tail, new[head : len(new) - tail])


def _shared(one: str, other: str) -> int:
    """How many characters they begin with alike."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))
