from collections.abc import Callable, Iterable
from typing import Any

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.context import ModelCall, ToolCall
from middleware.guardrails.function import Function
from middleware.guardrails.model_calls import around_model_call
from middleware.guardrails.review import Blocked, Reviewer
from middleware.guardrails.scanner import Scanner
from middleware.guardrails.tool_calls import check_call, check_result
from middleware.guardrails.verdict import POINTS, ROLES, Check, Subject
from middleware.layer import Layer, Next
from middleware.units import parse_positive_count, parse_positive_duration

DEFAULT_WINDOW = 128


class Guardrail(Layer):
    """Applies a check to a model call or a tool call. A host also puts it where turns can pause."""

    name = "guardrail"

    def __init__(
        self,
        check: Check | Callable[..., Any],
        *,
        at: str | Iterable[str] = POINTS,
        action: str = "block",
        stream: str = "buffer",
        window: int = DEFAULT_WINDOW,
        roles: str | Iterable[str] = ROLES,
        timeout: str | float = "10s",
        on_failure: str = "block",
        name: str = "",
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        check = check if isinstance(check, Check) else Function(check)
        self.points, self._roles = _chosen("at", at, POINTS), _chosen("roles", roles, ROLES)
        _chosen("action", [action], ("block", "redact", "require_approval"))
        _chosen("stream", [stream], ("buffer", "window", "observe"))
        _chosen("on_failure", [on_failure], ("block", "allow"))
        if stream == "window" and not isinstance(check, Scanner):
            raise ValueError(
                "`stream: window` is for patterns, secrets and pii; other checks need a whole text"
            )
        self.stream, self.window = stream, parse_positive_count(window)
        seconds = parse_positive_duration(timeout)
        self.reviewer = Reviewer(check, name or check.name, action, seconds, on_failure == "allow", clock)

    @property
    def may_hold(self) -> bool:
        return self.reviewer.action == "require_approval" or not isinstance(self.reviewer.check, Scanner)

    def covers(self, point: str, subject: Subject) -> bool:
        if point == "input":
            return subject.role in self._roles or (
                subject.kind == "tool_result" and "tool_result" in self.points
            )
        return point in ("output", subject.kind)

    async def __call__(self, ctx: Any, next: Next) -> Any:
        try:
            if isinstance(ctx, ModelCall):
                return await around_model_call(self, ctx, next)
            if not isinstance(ctx, ToolCall):
                raise TypeError(
                    "a guardrail goes around model calls and tool calls, or in an agent's `guardrails`"
                )
            await check_call([self], ctx, can_pause=False)
            return (await check_result([self], ctx, await next(ctx), can_pause=False))[0]
        except Blocked:
            await self.reviewer.stored()
            raise


def _chosen(option: str, given: str | Iterable[str], choices: tuple[str, ...]) -> frozenset[str]:
    chosen = frozenset([given] if isinstance(given, str) else given)
    if not chosen or not chosen.issubset(choices):
        raise ValueError(f"`{option}` takes: {', '.join(choices)}")
    return chosen
