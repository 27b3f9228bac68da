"""Metrics of the process and its store, as opposed to those of calls."""

import asyncio
import time
from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gateway.http.access_log import AccessLog
from middleware.clock import SECOND
from middleware.histogram import OVERHEAD_BUCKETS, Histogram, histogram_family
from middleware.rules import Limit
from middleware.store import EmbeddedStore

_TICK_SECONDS = 0.25


class Monitor:
    def __init__(self, store: EmbeddedStore, budgets: Sequence[Limit], access_log: AccessLog | None) -> None:
        self._store = store
        self._budgets = [limit for limit in budgets if not limit.rule.per and not limit.rule.shadow]
        self._access_log = access_log
        self._lag = Histogram(OVERHEAD_BUCKETS)

    async def tick(self) -> None:
        """Sleeps a moment, and notes how late the loop woke it."""
        due = time.monotonic_ns() + int(_TICK_SECONDS * SECOND)
        await asyncio.sleep(_TICK_SECONDS)
        self._lag.observe(max(time.monotonic_ns() - due, 0))

    def collect(self) -> Iterator[Metric]:
        yield histogram_family("gateway_event_loop_lag_seconds", "How late timers fire.", (), {(): self._lag})
        yield GaugeMetricFamily(
            "gateway_store_up", "1 while spend is being saved.", value=int(self._store.up)
        )
        dropped = self._access_log.dropped if self._access_log else 0
        yield CounterMetricFamily(
            "gateway_access_log_dropped", "Lines that could not be written.", value=dropped
        )

        ratios: dict[tuple[str, ...], float] = {}
        for account in self._store.ledger.counters(self._budgets):
            limit = account.limit
            labels = (limit.scope, limit.owner or "org", limit.unit, limit.period)
            ratio = account.remaining(0) / limit.amount if limit.amount else 0
            ratios[labels] = min(ratio, ratios.get(labels, 1))  # rules for different models share labels
        remaining = GaugeMetricFamily(
            "gateway_budget_remaining_ratio",
            "The part of a budget that is unspent.",
            labels=("scope", "name", "unit", "period"),
        )
        for labels_of_one, ratio in ratios.items():
            remaining.add_metric(labels_of_one, ratio)
        yield remaining
