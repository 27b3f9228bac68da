"""Counts model calls in plain integers, which prometheus-client reads at scrape time."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.context import ModelCall
from middleware.errors import DeadlineMissed, Failure, Refusal, UpstreamError
from middleware.histogram import CALL_BUCKETS, OVERHEAD_BUCKETS, Histogram, histogram_family
from middleware.layer import Layer
from middleware.reply import Reply
from middleware.sink import Sink, Tap
from middleware.usage import NANO, NO_USAGE, Usage

MAX_LEARNED_MODELS = 100
MAX_REASONS = 50
OTHER = "other"
_TOKEN_KINDS = ("input", "output", "cache_read", "cache_write")


class _Series:
    """Everything about one team's calls to one model."""

    __slots__ = ("duration", "first_token", "requests", "spend")

    def __init__(self) -> None:
        self.requests: dict[tuple[str, int, str], int] = defaultdict(int)
        self.spend: dict[str, list[int]] = defaultdict(lambda: [0] * 5)
        """By provider: the four kinds of token, then the cost."""
        self.duration = Histogram(CALL_BUCKETS)
        self.first_token = Histogram(CALL_BUCKETS)

    def charge(self, provider: str, usage: Usage, cost: int) -> None:
        spend = self.spend[provider]
        spend[0] += usage.input_tokens
        spend[1] += usage.output_tokens
        spend[2] += usage.cache_read_tokens
        spend[3] += usage.cache_write_tokens
        spend[4] += cost


class _Stopwatch(Tap):
    def __init__(self, inner: Sink, clock: Clock) -> None:
        super().__init__(inner)
        self.clock = clock
        self.first_event_at: int | None = None

    def write(self, event: Any) -> None:
        if self.first_event_at is None:
            self.first_event_at = self.clock.now()
        self.inner.write(event)


_Before = tuple[Usage, int, int]
"""The usage, cost and number of attempts that a call came with, from a layer that repeats this one."""
_Token = tuple[str, str, int, _Stopwatch | None, _Before]
"""Begins with the team and the model as they were asked for, and when."""


class Metrics(Layer):
    """A name in `models` is a label at once; any other only after it was served, up to a cap."""

    name = "metrics"
    outside_of = ("rate_limit", "budget", "retry")  # or it would miss refusals and count attempts as calls

    def __init__(
        self, registry: CollectorRegistry, *, models: Iterable[str] = (), clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._clock = clock
        self._models = {"", *models}
        self._most_models = len(self._models) + MAX_LEARNED_MODELS
        self._series: dict[tuple[str, str], _Series] = defaultdict(_Series)
        self._in_flight: dict[str, int] = defaultdict(int)
        self._reasons: set[str] = set()
        self._refusals: dict[tuple[str, str], int] = defaultdict(int)
        self._shadow_refusals: dict[tuple[str, str], int] = defaultdict(int)
        self._attempts: dict[tuple[str, str], int] = defaultdict(int)
        self._cache_results: dict[tuple[str, str], int] = defaultdict(int)
        self._saved: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._overhead = Histogram(OVERHEAD_BUCKETS)
        registry.register(self)

    def enter(self, ctx: ModelCall) -> _Token:
        self._in_flight[ctx.team] += 1
        watch = None
        if ctx.stream:
            watch = ctx.sink = _Stopwatch(ctx.sink, self._clock)
        return ctx.team, ctx.model, self._clock.now(), watch, (ctx.usage, ctx.cost, len(ctx.attempts))

    def after(self, ctx: ModelCall, result: Any) -> Any:
        if isinstance(result, Reply):
            ctx.status = result.status
        return result

    def exit(self, ctx: ModelCall, token: _Token, error: BaseException | None) -> None:
        team, model, began, watch, before = token
        elapsed = self._clock.now() - began
        self._in_flight[team] -= 1
        if model not in self._models and error is None and (ctx.usage is not NO_USAGE or ctx.saved[0]):
            self._learn(model)
        series = self.count(ctx, team, model, error, before)
        if not isinstance(error, Refusal):
            series.duration.observe(elapsed)
        if ctx.cache:
            self._cache_results[team, ctx.cache] += 1
            self._saved[team][0] += ctx.saved[0]
            self._saved[team][1] += ctx.saved[1]
        if ctx.attempts:
            self._overhead.observe(elapsed - ctx.upstream_ns - ctx.waited_ns)
        if watch is not None:
            ctx.sink = watch.inner
            if watch.first_event_at is not None:
                series.first_token.observe(watch.first_event_at - began)

    def name_models(self, models: Iterable[str]) -> None:
        new = set(models) - self._models
        self._models |= new
        self._most_models += len(new)

    def _learn(self, model: str) -> None:
        if len(self._models) < self._most_models:
            self._models.add(model)

    def count(
        self,
        ctx: ModelCall,
        team: str,
        model: str,
        error: BaseException | None,
        before: _Before = (NO_USAGE, 0, 0),
    ) -> _Series:
        """Also for a host to count a call that it refused before any layer ran."""
        series = self._series[team, model if model in self._models else OTHER]
        status, outcome = verdict(ctx, error)
        series.requests[ctx.dialect, status, outcome] += 1
        counted, paid, attempted = before
        for attempts, provider, usage, cost in ctx.handovers:
            if attempts > attempted and usage is not counted:
                series.charge(provider, usage - counted, cost - paid)
                counted, paid = usage, cost
        if (usage := ctx.usage) is not counted:
            series.charge(ctx.provider, usage if counted is NO_USAGE else usage - counted, ctx.cost - paid)
        for attempt in ctx.attempts[attempted:]:
            self._attempts[attempt] += 1
        for label in ctx.shadow_refusals:
            self._shadow_refusals[team, label] += 1
        if isinstance(error, Refusal):
            if len(self._reasons) < MAX_REASONS:
                self._reasons.add(error.code)
            self._refusals[team, error.code if error.code in self._reasons else OTHER] += 1
        return series

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "gateway_requests",
            "Model calls, refused ones included.",
            labels=("team", "model", "dialect", "status", "outcome"),
        )
        by_provider = ("team", "model", "provider")
        tokens = CounterMetricFamily("gateway_tokens", "Tokens charged.", labels=(*by_provider, "kind"))
        cost = CounterMetricFamily("gateway_cost_usd", "Dollars charged.", labels=by_provider)
        for labels, series in self._series.items():
            for (dialect, status, outcome), count in series.requests.items():
                requests.add_metric((*labels, dialect, str(status), outcome), count)
            for provider, spend in series.spend.items():
                for kind, count in zip(_TOKEN_KINDS, spend, strict=False):
                    tokens.add_metric((*labels, provider, kind), count)
                cost.add_metric((*labels, provider), spend[4] / NANO)
        yield from (requests, tokens, cost)

        yield histogram_family(
            "gateway_request_duration_seconds",
            "Time to the end of a call that was not refused.",
            ("team", "model"),
            {labels: series.duration for labels, series in self._series.items()},
        )
        yield histogram_family(
            "gateway_time_to_first_token_seconds",
            "Time to a stream's first event.",
            ("team", "model"),
            {labels: series.first_token for labels, series in self._series.items()},
        )
        yield histogram_family(
            "gateway_overhead_seconds", "Time in the layers, outside of attempts.", (), {(): self._overhead}
        )
        in_flight = GaugeMetricFamily("gateway_in_flight", "Calls in progress.", labels=("team",))
        for team, count in self._in_flight.items():
            in_flight.add_metric((team,), count)
        yield in_flight
        tokens = CounterMetricFamily("gateway_cache_saved_tokens", "Tokens not bought.", labels=("team",))
        cost = CounterMetricFamily("gateway_cache_saved_usd", "Dollars not spent.", labels=("team",))
        for team, saved in self._saved.items():
            tokens.add_metric((team,), saved[0])
            cost.add_metric((team,), saved[1] / NANO)
        yield from (tokens, cost)
        for name, meaning, names, counts in (
            ("refusals", "Calls that the gateway refused.", ("team", "reason"), self._refusals),
            (
                "shadow_refusals",
                "Calls that a shadow rule would refuse.",
                ("team", "limit"),
                self._shadow_refusals,
            ),
            ("cache_requests", "Calls that passed a cache.", ("team", "result"), self._cache_results),
            ("upstream_attempts", "Attempts at a provider.", ("provider", "outcome"), self._attempts),
        ):
            family = CounterMetricFamily(f"gateway_{name}", meaning, labels=names)
            for labels, count in counts.items():
                family.add_metric(labels, count)
            yield family


def verdict(ctx: ModelCall, error: BaseException | None) -> tuple[int, str]:
    """The status that the caller saw, and a word for how the call ended."""
    if error is None:
        return ctx.status, "ok"
    if isinstance(error, asyncio.CancelledError):
        status, outcome = 499, "cancelled"
    elif isinstance(error, DeadlineMissed):
        status, outcome = error.status, "timeout"
    elif isinstance(error, Failure):
        status, outcome = error.status, "upstream_error" if isinstance(error, UpstreamError) else "refused"
    else:
        status, outcome = 500, "internal_error"
    return 200 if ctx.sink.started else status, outcome
