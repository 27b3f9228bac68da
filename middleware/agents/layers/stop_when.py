import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from middleware import units
from middleware.clock import SECOND, Clock
from middleware.context import Step, Turn
from middleware.layer import Layer, Next
from middleware.messages import Message
from middleware.patterns import matches_any

Condition = Callable[[Turn, Step], bool]

_NO_STEP = Step(Message("assistant"))
_in_order = msgspec.json.Encoder(order="sorted").encode


class StopWhen(Layer):
    """Ends a turn after the step at which any condition holds. Under `all`, they must hold together.

    `tokens` and `usd` also bind the turn's sub-agents, and `time` cuts a step short.
    """

    name = "stop_when"

    def __init__(self, conditions: Mapping[str, Any], clock: Clock) -> None:
        self._clock = clock
        self._conditions: list[tuple[str, Condition]] = []
        for name, value in conditions.items():
            if name == "all":
                self._conditions += map(self._all_of, [value] if isinstance(value, Mapping) else value)
            else:
                self._conditions.append((name, self._condition(name, value)))
        self._on_spend = [pair for pair in self._conditions if pair[0] in ("tokens", "usd")]
        self._seconds = units.parse_positive_duration(conditions["time"]) if "time" in conditions else None

    async def __call__(self, ctx: Turn, next: Next) -> Step:
        ctx.run.spending_limit = self._overspent
        step: Step = await (next(ctx) if self._seconds is None else self._in_time(ctx, next, self._seconds))
        if not (step.final or step.pending or step.stop_reason):
            met = (name for name, holds in self._conditions if holds(ctx, step))
            step.stop_reason = _first(met) or (ctx.parent.overspent() if ctx.parent else "")
        return step

    def _overspent(self, ctx: Turn) -> str:
        return _first(name for name, holds in self._on_spend if holds(ctx, _NO_STEP))

    async def _in_time(self, ctx: Turn, next: Next, seconds: float) -> Any:
        task = asyncio.current_task()
        assert task is not None
        cancelling, late = task.cancelling(), False

        def cut_short() -> None:
            nonlocal late
            late = task.cancel()

        left = max(seconds - (self._clock.now() - ctx.run.began_at) / SECOND, 0)
        timer = self._clock.call_later(left, cut_short)
        try:
            return await next(ctx)
        except asyncio.CancelledError:
            if not late or task.cancelling() > cancelling + 1:
                raise
            return Step(_NO_STEP.message, stop_reason="time")
        finally:
            timer.cancel()
            if late:
                task.uncancel()

    def _all_of(self, conditions: Mapping[str, Any]) -> tuple[str, Condition]:
        if not (parts := [self._condition(*pair) for pair in conditions.items()]):
            raise ValueError("`all` has no condition")
        return "+".join(conditions), lambda ctx, step: all(holds(ctx, step) for holds in parts)

    def _condition(self, name: str, value: Any) -> Condition:
        match name:
            case "steps":
                steps = units.parse_positive_count(value)
                return lambda ctx, step: ctx.step >= steps
            case "tokens":
                tokens = units.parse_positive_count(value)
                return lambda ctx, step: ctx.spent.tokens >= tokens
            case "usd":
                usd = float(units.parse_price(value))
                return lambda ctx, step: ctx.spent.usd >= usd
            case "time":
                nanoseconds = units.parse_positive_duration(value) * SECOND
                return lambda ctx, step: self._clock.now() - ctx.run.began_at >= nanoseconds
            case "tool_called":
                names = [value] if isinstance(value, str) else list(value)
                return lambda ctx, step: any(
                    matches_any(names, call.name) for reply in _replies(ctx) for call in reply.calls
                )
            case "reply_matches":
                pattern = re.compile(value)
                return lambda ctx, step: pattern.search(step.message.text) is not None
            case "repeats":
                times = units.parse_positive_count(value)
                return lambda ctx, step: _all_call_alike(_replies(ctx)[-times:], times)
        raise ValueError(f"`{name}` is no condition of stop_when")


def _first(names: Any) -> str:
    return next(names, "")


def _replies(ctx: Turn) -> list[Message]:
    return [
        each
        for each in ctx.run.transcript.messages[ctx.run.transcript.turn_start :]
        if each.role == "assistant"
    ]


def _all_call_alike(replies: Sequence[Message], count: int) -> bool:
    calls = {
        frozenset((call.name, _in_order(call.parsed() or call.arguments)) for call in reply.calls)
        for reply in replies
    }
    return len(replies) == count and len(calls) == 1 and all(calls)
