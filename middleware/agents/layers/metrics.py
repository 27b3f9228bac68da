"""Prometheus metrics of turns and tool calls. Those of model calls are in `middleware/layers/metrics.py`.

The labels are bounded: a tool's name that a model or a caller made up never becomes one.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from prometheus_client import CollectorRegistry

from middleware.clock import Clock
from middleware.context import ToolCall, Turn
from middleware.errors import DeadlineMissed, Refusal
from middleware.histogram import CALL_BUCKETS, Histogram
from middleware.layer import Layer
from middleware.layers.metrics import OTHER
from middleware.metric_tables import Table, TableCollector, histogram_table, rows_of
from middleware.tools import NotRun, Pause

MAX_TOOLS = 1_000
"""How many tools get a label of their own."""
_OUTCOME_OF_ERROR = {
    NotRun: "invalid",
    DeadlineMissed: "timeout",
    Refusal: "refused",
    Pause: "paused",
    asyncio.CancelledError: "cancelled",
}
_UNTIMED_OUTCOMES = ("invalid", "refused", "paused")


class TurnMetrics(Layer, TableCollector):
    """Counts turns by team, agent and status."""

    name = "metrics"

    def __init__(self, registry: CollectorRegistry) -> None:
        self._turns: dict[tuple[str, ...], int] = defaultdict(int)
        registry.register(self)

    def after(self, ctx: Turn, result: Any) -> Any:
        self._turns[ctx.team, ctx.agent, result.status] += 1
        return result

    def exit(self, ctx: Turn, token: None, error: BaseException | None) -> None:
        if error is not None:
            status = "failed" if isinstance(error, Exception) else "cancelled"
            self._turns[ctx.team, ctx.agent, status] += 1

    def tables(self) -> Iterator[Table]:
        labels = ("team", "agent", "status")
        yield Table("counter", "gateway_turns", "Hosted agents' turns.", labels, rows_of(self._turns))


class _CallStart(Struct, frozen=True):
    """The label under which a tool call is counted, and when it began."""

    tool_label: str
    began_at: int


class ToolMetrics(Layer, TableCollector):
    """Counts tool calls by team, tool and outcome, and times them. An unknown tool counts as `other`."""

    name = "metrics"

    def __init__(self, registry: CollectorRegistry, clock: Clock) -> None:
        self._clock = clock
        self._calls: dict[tuple[str, ...], int] = defaultdict(int)
        self._durations: dict[tuple[str, ...], Histogram] = defaultdict(lambda: Histogram(CALL_BUCKETS))
        self._known_tools: set[str] = set()
        registry.register(self)

    def enter(self, ctx: ToolCall) -> _CallStart:
        if len(self._known_tools) < MAX_TOOLS and ctx.tool in ctx.run.tools:
            self._known_tools.add(ctx.tool)
        tool_label = ctx.tool if ctx.tool in self._known_tools else OTHER
        return _CallStart(tool_label, self._clock.now())

    def exit(self, ctx: ToolCall, token: _CallStart, error: BaseException | None) -> None:
        outcome = _outcome_of(error)
        self._calls[ctx.team, token.tool_label, outcome] += 1
        if outcome not in _UNTIMED_OUTCOMES:
            labels = (token.tool_label,)
            self._durations[labels].observe(self._clock.now() - token.began_at)

    def tables(self) -> Iterator[Table]:
        labels = ("team", "tool", "outcome")
        yield Table("counter", "gateway_tool_calls", "Tool calls.", labels, rows_of(self._calls))
        durations = dict(self._durations).items()
        yield histogram_table(
            "gateway_tool_duration_seconds", "Time in a tool.", ("tool",), durations, CALL_BUCKETS
        )


def _outcome_of(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    for kind, outcome in _OUTCOME_OF_ERROR.items():
        if isinstance(error, kind):
            return outcome
    return "error"
