"""Metrics as rows that are made one at a time, so that a large scrape can be written a little at a time.

prometheus-client wants a whole metric at once, and an object for each sample.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from middleware.clock import SECOND
from middleware.histogram import Histogram

Row = tuple[tuple[str, ...], Sequence[float]]
"""The values of the labels, and the numbers: one, or for a histogram each cumulative count and the sum."""


class Table(NamedTuple):
    """One metric. Its `rows` can be read once, and what they count may change meanwhile."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    meaning: str
    labels: tuple[str, ...]
    rows: Iterable[Row]
    bounds: tuple[str, ...] = ()
    """A histogram's `le` labels."""

    def as_metric(self) -> Metric:
        if self.kind == "histogram":
            histograms = HistogramMetricFamily(self.name, self.meaning, labels=self.labels)
            for labels, (*counts, total) in self.rows:
                histograms.add_metric(labels, list(zip(self.bounds, counts, strict=True)), total)
            return histograms
        kind = CounterMetricFamily if self.kind == "counter" else GaugeMetricFamily
        family = kind(self.name, self.meaning, labels=self.labels)
        for labels, (value,) in self.rows:
            family.add_metric(labels, value)
        return family


class TableCollector:
    """A Prometheus collector whose metrics can have many rows."""

    def tables(self) -> Iterator[Table | Metric]:
        """Yield the metrics as they stand. A small one may be prometheus-client's own."""
        raise NotImplementedError

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics as they stand. The registry calls this at each scrape."""
        for table in self.tables():
            yield table.as_metric() if isinstance(table, Table) else table


def rows_of(values: Mapping[tuple[str, ...], float] | Mapping[tuple[str, str], float]) -> Iterator[Row]:
    """A row for each of the values, which are keyed by their labels."""
    for labels, value in dict(values).items():
        yield labels, (value,)


def rows_by_name(values: Mapping[str, float]) -> Iterator[Row]:
    """Likewise, for a metric with one label."""
    for label, value in dict(values).items():
        yield (label,), (value,)


def histogram_table(
    name: str,
    meaning: str,
    labels: tuple[str, ...],
    histograms: Iterable[tuple[tuple[str, ...], Histogram]],
    bounds: Sequence[int],
) -> Table:
    """The metric for `histograms`, each with its label values. Empty labelled ones are left out."""
    rows = (
        (label_values, [*accumulate(histogram.counts), histogram.total / SECOND])
        for label_values, histogram in histograms
        if not labels or any(histogram.counts)
    )
    return Table(
        "histogram", name, meaning, labels, rows, (*(str(bound / SECOND) for bound in bounds), "+Inf")
    )
