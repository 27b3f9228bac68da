"""Adds the workers' metrics up. A counter never goes back, though the worker that counted it has died."""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric

from gateway.telemetry.scrape import Family, Snapshot

_CUMULATIVE = ("counter", "histogram")
_LOWEST_OF_ALL = (
    "gateway_store_up",
    "gateway_config_current",
    "gateway_budget_remaining_ratio",
    "gateway_approvals_pending",
    "process_start_time_seconds",
    "process_max_fds",
)


class Totals:
    def __init__(self) -> None:
        self._retired: Snapshot = {}
        self._shown: Snapshot = {}

    def retire(self, last: Snapshot) -> None:
        _add(self._retired, {family: last[family] for family in last if family.kind in _CUMULATIVE})

    def update(self, living: Iterable[Snapshot]) -> None:
        totals: Snapshot = {}
        for snapshot in (self._retired, *living):
            _add(totals, snapshot)
        for family, shown in self._shown.items():
            # Floats that are added in another order can come out a hair lower.
            for series, value in shown.items() if family.kind in _CUMULATIVE else ():
                samples = totals.setdefault(family, {})
                samples[series] = max(samples.get(series, 0), value)
        self._shown = totals

    def collect(self) -> Iterator[Metric]:
        for family, samples in self._shown.items():
            metric = Metric(*family)
            for (name, labels), value in samples.items():
                metric.add_sample(name, dict(labels), value)
            yield metric


def own_metrics(serving: int, restarts: int) -> Snapshot:
    return {
        Family("gateway_workers", "Workers that are serving.", "gauge"): {("gateway_workers", ()): serving},
        Family("gateway_worker_restarts", "Workers that exited and were replaced.", "counter"): {
            ("gateway_worker_restarts_total", ()): restarts
        },
    }


def _add(totals: Snapshot, snapshot: Snapshot) -> None:
    for family, samples in snapshot.items():
        sums, lowest = totals.setdefault(family, {}), family.name in _LOWEST_OF_ALL
        for series, value in samples.items():
            sums[series] = min(sums.get(series, value), value) if lowest else sums.get(series, 0) + value
