"""Adds the workers' metrics up. A counter never goes back, though the worker that counted it has died."""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric

from gateway.telemetry.scrape import Family, Snapshot

_CUMULATIVE_KINDS = ("counter", "histogram")
_MINIMUM_OVER_WORKERS = (
    "gateway_store_up",
    "gateway_config_current",
    "gateway_budget_remaining_ratio",
    "gateway_approvals_pending",
    "process_start_time_seconds",
    "process_max_fds",
)
"""The gauges whose sum would mean nothing. The lowest of the workers' values is shown."""


class Totals:
    """A Prometheus collector of the metrics of all workers, living and dead."""

    def __init__(self) -> None:
        self._of_dead_workers: Snapshot = {}
        self._current: Snapshot = {}

    def retire(self, last: Snapshot) -> None:
        """Keeps the counters and histograms in a dead worker's last snapshot. Its gauges end with it."""
        _merge(self._of_dead_workers, _cumulative_part(last))

    def update(self, living: Iterable[Snapshot]) -> None:
        """Computes what `collect` yields, from the latest snapshots of the living workers."""
        totals: Snapshot = {}
        _merge(totals, self._of_dead_workers)
        for snapshot in living:
            _merge(totals, snapshot)
        # Floats that are added in another order can come out a hair lower, which would look like a reset.
        for family, previous_samples in _cumulative_part(self._current).items():
            for series, previous_value in previous_samples.items():
                samples = totals.setdefault(family, {})
                samples[series] = max(samples.get(series, 0), previous_value)
        self._current = totals

    def collect(self) -> Iterator[Metric]:
        for family, samples in self._current.items():
            metric = Metric(*family)
            for (name, labels), value in samples.items():
                metric.add_sample(name, dict(labels), value)
            yield metric


def own_metrics(serving: int, restarts: int) -> Snapshot:
    """Returns the supervisor's own metrics, in the form of a worker's snapshot."""
    workers_family = Family("gateway_workers", "Workers that are serving.", "gauge")
    restarts_family = Family("gateway_worker_restarts", "Workers that exited and were replaced.", "counter")
    return {
        workers_family: {("gateway_workers", ()): serving},
        restarts_family: {("gateway_worker_restarts_total", ()): restarts},
    }


def _cumulative_part(snapshot: Snapshot) -> Snapshot:
    return {family: samples for family, samples in snapshot.items() if family.kind in _CUMULATIVE_KINDS}


def _merge(totals: Snapshot, snapshot: Snapshot) -> None:
    """Adds `snapshot` to `totals`, in place."""
    for family, samples in snapshot.items():
        merged = totals.setdefault(family, {})
        takes_minimum = family.name in _MINIMUM_OVER_WORKERS
        for series, value in samples.items():
            if takes_minimum:
                merged[series] = min(merged.get(series, value), value)
            else:
                merged[series] = merged.get(series, 0) + value
