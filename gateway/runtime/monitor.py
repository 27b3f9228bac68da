"""Metrics of the process and its store, as opposed to those of calls.

What all the replicas share is shown by one of them, the leader, so that a sum over the replicas is right.
A replica becomes the leader by being scraped while no other holds the lease.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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

_LAG_PROBE_SECONDS = 0.25
_LEASE_MILLISECONDS = 3_000
_UNSCRAPED_SECONDS = 150
"""A leader that has not been scraped for this long makes way for a replica that is."""


class Monitor:
    """A Prometheus collector. Await `refresh` before each scrape, since `collect` can't read the store."""

    def __init__(
        self,
        *,
        services: Services,
        current_snapshot: Callable[[], ConfigSnapshot],
        listeners: Callable[[], Sequence[Listener]],
    ) -> None:
        self._ledger = services.stores.ledger
        self._oversight = services.stores.oversight
        self._access_log = services.access_log
        self._current_snapshot = current_snapshot
        self._listeners = listeners

        self._replica_id = secrets.token_hex(8)
        self._is_leader = False
        self._scraped_at = 0.0
        self._budget_counters: list[Counter] = []
        self._loop_lag = Histogram(OVERHEAD_BUCKETS)
        self._reloads = {"ok": 0, "refused": 0}
        self._config_is_current = True

    async def measure_loop_lag(self) -> None:
        """Sleeps a moment, and notes how late the event loop woke it."""
        due = time.monotonic_ns() + int(_LAG_PROBE_SECONDS * SECOND)
        await asyncio.sleep(_LAG_PROBE_SECONDS)
        self._loop_lag.observe(max(time.monotonic_ns() - due, 0))

    def note_reload(self, *, accepted: bool) -> None:
        result = "ok" if accepted else "refused"
        self._reloads[result] += 1
        self._config_is_current = accepted

    async def refresh(self) -> None:
        """Reads what the replicas share, if this one leads. While the store is down, the last values stay."""
        self._scraped_at = time.monotonic()
        snapshot = self._current_snapshot()
        if self._ledger.up:
            with suppress(StoreError):
                await self._request_lease()
        if self._is_leader:
            with suppress(StoreError):
                budgets = whole_budgets(snapshot.stacks.budget.limits)
                self._budget_counters = await self._ledger.read_counters(budgets)
                await snapshot.pending_approvals.refresh()

    async def renew_lease(self) -> None:
        """Keeps a leader leading between scrapes. Raises `StoreError`."""
        if self._is_leader and time.monotonic() - self._scraped_at < _UNSCRAPED_SECONDS:
            await self._request_lease()

    async def release_lease(self) -> None:
        """Lets another replica lead at once, when this one stops."""
        if self._is_leader and self._ledger.up:
            with suppress(StoreError):
                await self._oversight.lead(self._replica_id, 0)

    def collect(self) -> Iterator[Metric]:
        snapshot = self._current_snapshot()
        yield from self._process_metrics()
        yield from self._config_metrics(snapshot)
        if self._is_leader:
            yield self._remaining_budgets()
            yield _gauge_by(
                "team",
                name="gateway_approvals_pending",
                description="Requests that wait for a person.",
                values=snapshot.pending_approvals.by_team(),
            )

    async def _request_lease(self) -> None:
        self._is_leader = await self._oversight.lead(self._replica_id, _LEASE_MILLISECONDS)

    def _process_metrics(self) -> Iterator[Metric]:
        lag_by_labels: dict[tuple[str, ...], Histogram] = {(): self._loop_lag}
        yield histogram_family("gateway_event_loop_lag_seconds", "How late timers fire.", (), lag_by_labels)
        yield GaugeMetricFamily("gateway_store_up", "1 while spend is being saved.", int(self._ledger.up))
        yield CounterMetricFamily(
            "gateway_ledger_resets", "Times that the store came back without its ledger.", self._ledger.resets
        )
        dropped = 0 if self._access_log is None else self._access_log.dropped
        yield CounterMetricFamily("gateway_access_log_dropped", "Lines that could not be written.", dropped)
        buffered = sum(listener.buffered for listener in self._listeners())
        yield GaugeMetricFamily("gateway_buffered_bytes", "Of the requests in flight.", buffered)

    def _config_metrics(self, snapshot: ConfigSnapshot) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "gateway_config_current", "0 if the last reload was refused.", int(self._config_is_current)
        )
        reloads = CounterMetricFamily("gateway_config_reloads", "Reloads of the config.", labels=["result"])
        for result, count in self._reloads.items():
            reloads.add_metric([result], count)
        yield reloads
        yield _gauge_by(
            "team",
            name="gateway_waiting",
            description="Calls that wait for a limit.",
            values=snapshot.stacks.rate_limit.waiting(),
        )
        open_circuits = {provider["name"]: len(provider["resting"]) for provider in snapshot.router.health()}
        yield _gauge_by(
            "provider",
            name="gateway_targets_resting",
            description="Targets whose breaker has tripped.",
            values=open_circuits,
        )

    def _remaining_budgets(self) -> Metric:
        ratios: dict[tuple[str, ...], float] = {}
        for counter in self._budget_counters:
            limit = counter.limit
            labels = (limit.scope, limit.owner or "org", limit.unit, limit.period)
            ratio = counter.remaining(0) / counter.amount if counter.amount else 0
            # Rules for different models have the same labels, and the one that is nearest its end is shown.
            ratios[labels] = min(ratio, ratios.get(labels, 1))
        gauge = GaugeMetricFamily(
            "gateway_budget_remaining_ratio",
            "The part of a budget that is unspent.",
            labels=["scope", "name", "unit", "period"],
        )
        for label_values, ratio in ratios.items():
            gauge.add_metric(label_values, ratio)
        return gauge


def _gauge_by(label: str, *, name: str, description: str, values: Mapping[str, int]) -> Metric:
    """A gauge with one label, whose values are the keys of `values`."""
    gauge = GaugeMetricFamily(name, description, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge
