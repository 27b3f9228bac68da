"""Counts model calls in plain integers, which prometheus-client reads at scrape time.

The labels that a caller or a user's layer can choose, models and reasons, are capped, so that the number of
series is bounded. `enter`, `exit` and `count` run for every call, so they pass plain tuples and stay inline.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
"""The label for a model or a reason that has none of its own."""
_CLIENT_CLOSED_REQUEST = 499


class _Spend:
    """The tokens and nano-dollars that were charged."""

    __slots__ = ("input", "output", "cache_read", "cache_write", "cost")

    def __init__(self) -> None:
        self.input = 0
        self.output = 0
        self.cache_read = 0
        self.cache_write = 0
        self.cost = 0


class _Savings:
    """The tokens and nano-dollars that a cache has spared."""

    __slots__ = ("tokens", "cost")

    def __init__(self) -> None:
        self.tokens = 0
        self.cost = 0


class _Series:
    """Everything about one team's calls to one model."""

    __slots__ = ("duration", "first_token", "requests", "spend_by_provider")

    def __init__(self) -> None:
        self.requests: dict[tuple[str, int, str], int] = defaultdict(int)
        """The calls, by dialect, status and outcome."""
        self.spend_by_provider: dict[str, _Spend] = defaultdict(_Spend)
        self.duration = Histogram(CALL_BUCKETS)
        self.first_token = Histogram(CALL_BUCKETS)

    def charge(self, provider: str, usage: Usage, cost: int) -> None:
        spend = self.spend_by_provider[provider]
        spend.input += usage.input_tokens
        spend.output += usage.output_tokens
        spend.cache_read += usage.cache_read_tokens
        spend.cache_write += usage.cache_write_tokens
        spend.cost += cost


class _Stopwatch(Tap):
    """Notes when a stream's first event passes."""

    def __init__(self, inner: Sink, clock: Clock) -> None:
        super().__init__(inner)
        self.clock = clock
        self.first_event_at: int | None = None

    def write(self, event: Any) -> None:
        if self.first_event_at is None:
            self.first_event_at = self.clock.now()
        self.inner.write(event)


_Baseline = tuple[Usage, int, int]
"""The usage, cost and number of attempts that a call came with, from a layer that repeats this one."""
_Token = tuple[str, str, int, _Stopwatch | None, _Baseline]
"""The team and the model as they were asked for, when the call began, its stopwatch and its baseline."""


class Metrics(Layer):
    """Counts model calls for Prometheus: requests, tokens, cost, durations, refusals, attempts and cache use.

        registry = CollectorRegistry()
        chain = Stack().use(Metrics(registry, models=["fast"])).use(Retry()).run(call_model)
        print(generate_latest(registry).decode())

    It must be outside `RateLimit`, `Budget` and `Retry`, and is usually first.

    Args:
        registry: Where the `gateway_*` metrics are registered. For several stacks, share one `Metrics`.
        models: Names that are labels from the start. Any other name becomes one when a call to it has been
            served, up to 100 of them, and until then counts as `other`.
        clock: The source of time, for tests.
    """

    name = "metrics"
    outside_of = ("rate_limit", "budget", "retry")  # or it would miss refusals and count attempts as calls

    def __init__(
        self, registry: CollectorRegistry, *, models: Iterable[str] = (), clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._clock = clock
        self._models = {"", *models}
        self._max_models = len(self._models) + MAX_LEARNED_MODELS
        self._reasons: set[str] = set()
        # The keys of these are the values of their metrics' labels.
        self._series: dict[tuple[str, str], _Series] = defaultdict(_Series)
        self._in_flight: dict[str, int] = defaultdict(int)
        self._refusals: dict[tuple[str, str], int] = defaultdict(int)
        self._shadow_refusals: dict[tuple[str, str], int] = defaultdict(int)
        self._estimated_prices: dict[tuple[str, str], int] = defaultdict(int)
        self._attempts: dict[tuple[str, str], int] = defaultdict(int)
        self._cache_results: dict[tuple[str, str], int] = defaultdict(int)
        self._savings: dict[str, _Savings] = defaultdict(_Savings)
        self._overhead = Histogram(OVERHEAD_BUCKETS)
        registry.register(self)

    def enter(self, ctx: ModelCall) -> _Token:
        self._in_flight[ctx.team] += 1
        stopwatch = None
        if ctx.stream:  # a `tap` hook would cost unstreamed calls too
            stopwatch = _Stopwatch(ctx.sink, self._clock)
            ctx.sink = stopwatch
        baseline = (ctx.usage, ctx.cost, len(ctx.attempts))
        return ctx.team, ctx.model, self._clock.now(), stopwatch, baseline

    def after(self, ctx: ModelCall, result: Any) -> Any:
        if isinstance(result, Reply):
            ctx.status = result.status
        return result

    def exit(self, ctx: ModelCall, token: _Token, error: BaseException | None) -> None:
        team, model, began_at, stopwatch, baseline = token
        elapsed = self._clock.now() - began_at
        self._in_flight[team] -= 1
        if model not in self._models and error is None:
            self._learn_if_served(ctx, model)
        series = self.count(ctx, team, model, error, baseline)
        if not isinstance(error, Refusal):
            series.duration.observe(elapsed)
        if ctx.cache:
            self._cache_results[team, ctx.cache] += 1
            saved_tokens, saved_cost = ctx.saved
            savings = self._savings[team]
            savings.tokens += saved_tokens
            savings.cost += saved_cost
        if ctx.attempts:
            self._overhead.observe(elapsed - ctx.upstream_ns - ctx.waited_ns)
        if stopwatch is not None:
            ctx.sink = stopwatch.inner
            if stopwatch.first_event_at is not None:
                series.first_token.observe(stopwatch.first_event_at - began_at)

    def add_models(self, models: Iterable[str]) -> None:
        """Make these names labels at once, as `models` does. They don't count towards the cap."""
        new = set(models) - self._models
        self._models |= new
        self._max_models += len(new)

    def _learn_if_served(self, ctx: ModelCall, model: str) -> None:
        """Make the name a label if a provider or a cache has served it, which shows that it is real."""
        saved_tokens, _ = ctx.saved
        was_served = ctx.usage is not NO_USAGE or saved_tokens > 0
        if was_served and len(self._models) < self._max_models:
            self._models.add(model)

    def count(
        self,
        ctx: ModelCall,
        team: str,
        model: str,
        error: BaseException | None,
        baseline: _Baseline = (NO_USAGE, 0, 0),
    ) -> _Series:
        """Count a call that has ended. A host calls this for a call that it refused before any layer ran."""
        model_label = model if model in self._models else OTHER
        series = self._series[team, model_label]
        status, outcome = status_and_outcome(ctx, error)
        series.requests[ctx.dialect, status, outcome] += 1

        # A call's usage and cost are running totals. Each provider is charged what they grew by in its turn.
        counted_usage, counted_cost, counted_attempts = baseline
        for attempts, provider, usage, cost in ctx.handovers:
            if attempts > counted_attempts and usage is not counted_usage:
                series.charge(provider, usage - counted_usage, cost - counted_cost)
                counted_usage = usage
                counted_cost = cost
        usage = ctx.usage
        if usage is not counted_usage:
            if counted_usage is not NO_USAGE:  # the usual call is spared a subtraction
                usage = usage - counted_usage
            series.charge(ctx.provider, usage, ctx.cost - counted_cost)

        for attempt in ctx.attempts[counted_attempts:]:
            self._attempts[attempt] += 1
        if ctx.priced_as:
            self._count_estimated_price(model_label, ctx.priced_as)
        for limit in ctx.shadow_refusals:
            self._shadow_refusals[team, limit] += 1
        if isinstance(error, Refusal):
            if len(self._reasons) < MAX_REASONS:
                self._reasons.add(error.code)
            reason = error.code if error.code in self._reasons else OTHER
            self._refusals[team, reason] += 1
        return series

    def _count_estimated_price(self, model_label: str, priced_as: str) -> None:
        labels = (model_label, priced_as)
        if labels not in self._estimated_prices and len(self._estimated_prices) >= MAX_LEARNED_MODELS:
            labels = (OTHER, OTHER)
        self._estimated_prices[labels] += 1

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics as they stand. The registry calls this at each scrape."""
        yield self._request_metric()
        yield from self._spend_metrics()
        yield from self._duration_metrics()
        yield self._in_flight_metric()
        yield from self._savings_metrics()
        yield _counter(
            "gateway_refusals", "Calls that the gateway refused.", ("team", "reason"), self._refusals
        )
        yield _counter(
            "gateway_shadow_refusals",
            "Calls that a shadow rule would refuse.",
            ("team", "limit"),
            self._shadow_refusals,
        )
        yield _counter(
            "gateway_cache_requests", "Calls that passed a cache.", ("team", "result"), self._cache_results
        )
        yield _counter(
            "gateway_estimated_price_requests",
            "Calls that were charged at another model's price.",
            ("model", "priced_as"),
            self._estimated_prices,
        )
        yield _counter(
            "gateway_upstream_attempts", "Attempts at a provider.", ("provider", "outcome"), self._attempts
        )

    def _request_metric(self) -> Metric:
        requests = CounterMetricFamily(
            "gateway_requests",
            "Model calls, refused ones included.",
            labels=("team", "model", "dialect", "status", "outcome"),
        )
        for (team, model), series in self._series.items():
            for (dialect, status, outcome), count in series.requests.items():
                requests.add_metric((team, model, dialect, str(status), outcome), count)
        return requests

    def _spend_metrics(self) -> Iterator[Metric]:
        labels = ("team", "model", "provider")
        tokens = CounterMetricFamily("gateway_tokens", "Tokens charged.", labels=(*labels, "kind"))
        cost = CounterMetricFamily("gateway_cost_usd", "Dollars charged.", labels=labels)
        for (team, model), series in self._series.items():
            for provider, spend in series.spend_by_provider.items():
                tokens.add_metric((team, model, provider, "input"), spend.input)
                tokens.add_metric((team, model, provider, "output"), spend.output)
                tokens.add_metric((team, model, provider, "cache_read"), spend.cache_read)
                tokens.add_metric((team, model, provider, "cache_write"), spend.cache_write)
                cost.add_metric((team, model, provider), spend.cost / NANO)
        yield tokens
        yield cost

    def _duration_metrics(self) -> Iterator[Metric]:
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

    def _in_flight_metric(self) -> Metric:
        in_flight = GaugeMetricFamily("gateway_in_flight", "Calls in progress.", labels=("team",))
        for team, count in self._in_flight.items():
            in_flight.add_metric((team,), count)
        return in_flight

    def _savings_metrics(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily("gateway_cache_saved_tokens", "Tokens not bought.", labels=("team",))
        cost = CounterMetricFamily("gateway_cache_saved_usd", "Dollars not spent.", labels=("team",))
        for team, savings in self._savings.items():
            tokens.add_metric((team,), savings.tokens)
            cost.add_metric((team,), savings.cost / NANO)
        yield tokens
        yield cost


def _counter(name: str, meaning: str, labels: Sequence[str], counts: Mapping[tuple[str, str], int]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels)
    for label_values, count in counts.items():
        family.add_metric(label_values, count)
    return family


def status_and_outcome(ctx: ModelCall, error: BaseException | None) -> tuple[int, str]:
    """The HTTP status that the caller saw, and the `outcome` label for how the call ended."""
    if error is None:
        return ctx.status, "ok"
    if ctx.sink.started:
        status = 200  # the head of the stream left before the error came
    elif isinstance(error, asyncio.CancelledError):
        status = _CLIENT_CLOSED_REQUEST
    elif isinstance(error, Failure):
        status = error.status
    else:
        status = 500

    if isinstance(error, asyncio.CancelledError):
        return status, "cancelled"
    if isinstance(error, DeadlineMissed):
        return status, "timeout"
    if isinstance(error, UpstreamError):
        return status, "upstream_error"
    if isinstance(error, Failure):
        return status, "refused"
    return status, "internal_error"
