"""Metrics of the process and its store, as opposed to those of calls.

What all the replicas share is shown by one of them, the leader, so that a sum over them is right.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gateway.http.listener import Listener
from gateway.routes.admin.budgets import whole_budgets
from gateway.runtime.services import Services
from gateway.runtime.snapshot import ConfigSnapshot
from middleware.clock import SECOND
from middleware.histogram import OVERHEAD_BUCKETS, Histogram, histogram_family
from middleware.limits.counters import Counter
from middleware.store.base import StoreError

_TICK_SECONDS = 0.25
_LEAD_MILLISECONDS = 3_000
_UNSCRAPED_SECONDS = 150
"""After this, a leader makes way for a replica that is scraped."""


class Monitor:
    def __init__(
        self, services: Services, current: Callable[[], ConfigSnapshot], listeners: Sequence[Listener]
    ) -> None:
        self._services, self._current, self._listeners = services, current, listeners
        self._store, self._oversight = services.stores.ledger, services.stores.oversight
        self._accounts: list[Counter] = []
        self._lag = Histogram(OVERHEAD_BUCKETS)
        self._id, self._leads, self._scraped_at = secrets.token_hex(8), False, 0.0
        self._reloads = {"ok": 0, "refused": 0}
        self._config_is_current = True
        services.registry.register(self)

    async def tick(self) -> None:
        """Sleeps a moment, and notes how late the loop woke it."""
        due = time.monotonic_ns() + int(_TICK_SECONDS * SECOND)
        await asyncio.sleep(_TICK_SECONDS)
        self._lag.observe(max(time.monotonic_ns() - due, 0))

    def note_reload(self, taken: bool) -> None:
        self._reloads["ok" if taken else "refused"] += 1
        self._config_is_current = taken

    async def refresh(self) -> None:
        """Before a scrape. While the store is down, the leader shows things as they last stood."""
        self._scraped_at, current = time.monotonic(), self._current()
        with suppress(StoreError):
            if self._store.up:
                self._leads = await self._oversight.lead(self._id, _LEAD_MILLISECONDS)
        if self._leads:
            with suppress(StoreError):
                self._accounts = await self._store.standings(whole_budgets(current.stacks.budget.limits))
                await current.guardrail_factory.refresh()

    async def keep_the_lead(self) -> None:
        if self._leads and time.monotonic() - self._scraped_at < _UNSCRAPED_SECONDS:
            self._leads = await self._oversight.lead(self._id, _LEAD_MILLISECONDS)

    async def step_down(self) -> None:
        with suppress(StoreError):
            if self._leads and self._store.up:
                await self._oversight.lead(self._id, 0)

    def collect(self) -> Iterator[Metric]:
        current, log = self._current(), self._services.access_log
        yield histogram_family("gateway_event_loop_lag_seconds", "How late timers fire.", (), {(): self._lag})
        yield GaugeMetricFamily("gateway_store_up", "1 while spend is being saved.", int(self._store.up))
        yield CounterMetricFamily(
            "gateway_ledger_resets", "Times that the store came back without its ledger.", self._store.resets
        )
        yield CounterMetricFamily(
            "gateway_access_log_dropped", "Lines that could not be written.", log.dropped if log else 0
        )
        buffered = sum(each.buffered for each in self._listeners)
        yield GaugeMetricFamily("gateway_buffered_bytes", "Of the requests in flight.", buffered)
        yield GaugeMetricFamily(
            "gateway_config_current", "0 if the last reload was refused.", int(self._config_is_current)
        )
        reloads = CounterMetricFamily("gateway_config_reloads", "Reloads of the config.", labels=("result",))
        waiting = GaugeMetricFamily("gateway_waiting", "Calls that wait for a limit.", labels=("team",))
        resting = GaugeMetricFamily(
            "gateway_targets_resting", "Targets whose breaker has tripped.", labels=("provider",)
        )
        for family, counts in (
            (reloads, self._reloads),
            (waiting, current.stacks.rate_limit.waiting()),
            (resting, {each["name"]: len(each["resting"]) for each in current.router.health()}),
        ):
            for label, count in counts.items():
                family.add_metric((label,), count)
            yield family
        if self._leads:
            yield self._budgets()
            yield from current.guardrail_factory.collect()

    def _budgets(self) -> Metric:
        ratios: dict[tuple[str, ...], float] = {}
        for account in self._accounts:
            limit = account.limit
            labels = (limit.scope, limit.owner or "org", limit.unit, limit.period)
            ratio = account.remaining(0) / account.amount if account.amount else 0
            ratios[labels] = min(ratio, ratios.get(labels, 1))  # rules for different models share labels
        remaining = GaugeMetricFamily(
            "gateway_budget_remaining_ratio",
            "The part of a budget that is unspent.",
            labels=("scope", "name", "unit", "period"),
        )
        for labels_of_one, ratio in ratios.items():
            remaining.add_metric(labels_of_one, ratio)
        return remaining
