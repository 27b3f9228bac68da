"""A histogram of nanoseconds that costs one bisection to update."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

from middleware.clock import SECOND


def _nanoseconds(*seconds: float) -> tuple[int, ...]:
    return tuple(round(each * SECOND) for each in seconds)


CALL_BUCKETS = _nanoseconds(0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
OVERHEAD_BUCKETS = _nanoseconds(0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 5)


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[int]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0

    def observe(self, nanoseconds: int) -> None:
        self.counts[bisect_left(self.bounds, nanoseconds)] += 1
        self.total += nanoseconds


def histogram_family(
    name: str, meaning: str, labels: Sequence[str], histograms: Mapping[tuple[str, ...], Histogram]
) -> HistogramMetricFamily:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for values, histogram in histograms.items():
        if any(histogram.counts) or not labels:
            bounds = [*(str(bound / SECOND) for bound in histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric(values, buckets, histogram.total / SECOND)
    return family
