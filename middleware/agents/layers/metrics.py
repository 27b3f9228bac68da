"""Counts turns and tool calls, as `metrics.py` does model calls."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily

from middleware.clock import Clock
from middleware.context import ToolCall, Turn
from middleware.errors import DeadlineMissed, Refusal
from middleware.histogram import CALL_BUCKETS, Histogram, histogram_family
from middleware.layer import Layer
from middleware.layers.metrics import OTHER
from middleware.tools import NotRun, Pause

MAX_TOOLS = 1_000
_OUTCOMES = (
    (NotRun, "invalid"),
    (DeadlineMissed, "timeout"),
    (Refusal, "refused"),
    (Pause, "paused"),
    (asyncio.CancelledError, "cancelled"),
    (BaseException, "error"),
)


class TurnMetrics(Layer):
    name = "metrics"

    def __init__(self, registry: CollectorRegistry) -> None:
        self._turns: dict[tuple[str, str, str], int] = defaultdict(int)
        registry.register(self)

    def after(self, ctx: Turn, result: Any) -> Any:
        self._turns[ctx.team, ctx.agent, result.status] += 1
        return result

    def exit(self, ctx: Turn, token: None, error: BaseException | None) -> None:
        if error is not None:
            self._turns[ctx.team, ctx.agent, "failed" if isinstance(error, Exception) else "cancelled"] += 1

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "gateway_turns", "Hosted agents' turns.", labels=("team", "agent", "status")
        )
        for labels, count in self._turns.items():
            family.add_metric(labels, count)
        yield family


class ToolMetrics(Layer):
    """A name that the model made up is counted as `other`."""

    name = "metrics"

    def __init__(self, registry: CollectorRegistry, clock: Clock) -> None:
        self._clock = clock
        self._calls: dict[tuple[str, str, str], int] = defaultdict(int)
        self._durations: dict[tuple[str, ...], Histogram] = defaultdict(lambda: Histogram(CALL_BUCKETS))
        self._names: set[str] = set()
        registry.register(self)

    def enter(self, ctx: ToolCall) -> tuple[str, int]:
        if len(self._names) < MAX_TOOLS and ctx.tool in ctx.run.tools:
            self._names.add(ctx.tool)
        return ctx.tool if ctx.tool in self._names else OTHER, self._clock.now()

    def exit(self, ctx: ToolCall, token: tuple[str, int], error: BaseException | None) -> None:
        outcome = "ok" if error is None else next(word for kind, word in _OUTCOMES if isinstance(error, kind))
        self._calls[ctx.team, token[0], outcome] += 1
        if outcome not in ("invalid", "refused", "paused"):
            self._durations[token[:1]].observe(self._clock.now() - token[1])

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily("gateway_tool_calls", "Tool calls.", labels=("team", "tool", "outcome"))
        for labels, count in self._calls.items():
            family.add_metric(labels, count)
        yield family
        yield histogram_family("gateway_tool_duration_seconds", "Time in a tool.", ("tool",), self._durations)
