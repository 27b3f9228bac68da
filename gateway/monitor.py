"""Metrics of the process and its store, as opposed to those of calls."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gateway.http.access_log import AccessLog
from gateway.upstream.router import Router
from middleware.clock import SECOND
from middleware.histogram import OVERHEAD_BUCKETS, Histogram, histogram_family
from middleware.layers import RateLimit
from middleware.rules import Limit
from middleware.store.base import Store, StoreError
from middleware.store.counters import Counter

_TICK_SECONDS = 0.25


class Monitor:
    def __init__(
        self,
        store: Store,
        router: Router,
        rate_limit: RateLimit,
        budgets: Sequence[Limit],
        access_log: AccessLog | None,
    ) -> None:
        self._rate_limit = rate_limit
        self._accounts: list[Counter] = []
        self._store, self._router = store, router
        self._budgets = [limit for limit in budgets if not limit.rule.per and not limit.rule.shadow]
        self._access_log = access_log
        self._lag = Histogram(OVERHEAD_BUCKETS)

    async def tick(self) -> None:
        """Sleeps a moment, and notes how late the loop woke it."""
        due = time.monotonic_ns() + int(_TICK_SECONDS * SECOND)
        await asyncio.sleep(_TICK_SECONDS)
        self._lag.observe(max(time.monotonic_ns() - due, 0))

    async def refresh(self) -> None:
        """Before a scrape. While the store is down, budgets show as they last stood."""
        with suppress(StoreError):
            self._accounts = await self._store.standings(self._budgets)

    def collect(self) -> Iterator[Metric]:
        yield histogram_family("gateway_event_loop_lag_seconds", "How late timers fire.", (), {(): self._lag})
        yield GaugeMetricFamily(
            "gateway_store_up", "1 while spend is being saved.", value=int(self._store.up)
        )
        yield CounterMetricFamily(
            "gateway_ledger_resets", "Times that the store came back without its ledger.", self._store.resets
        )
        waiting = GaugeMetricFamily("gateway_waiting", "Calls that wait for a limit.", labels=("team",))
        for team, count in self._rate_limit.waiting().items():
            waiting.add_metric((team,), count)
        yield waiting
        resting = GaugeMetricFamily(
            "gateway_targets_resting", "Targets whose breaker has tripped.", labels=("provider",)
        )
        for provider, count in self._router.resting().items():
            resting.add_metric((provider,), count)
        yield resting
        dropped = self._access_log.dropped if self._access_log else 0
        yield CounterMetricFamily(
            "gateway_access_log_dropped", "Lines that could not be written.", value=dropped
        )

        ratios: dict[tuple[str, ...], float] = {}
        for account in self._accounts:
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
