"""A histogram of nanoseconds that costs one bisection to update.

Each observation is counted in one bucket. Prometheus's cumulative buckets in seconds are made at a scrape.
"""

from bisect import bisect_left
from collections.abc import Sequence

from middleware.clock import SECOND


def _nanoseconds(*bounds: float) -> tuple[int, ...]:
    return tuple(round(seconds * SECOND) for seconds in bounds)


CALL_BUCKETS = _nanoseconds(0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
OVERHEAD_BUCKETS = _nanoseconds(0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 5)


class Histogram:
    """Counts durations by the first of the ascending `bounds` that they don't exceed."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[int]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is for what exceeds every bound
        self.total = 0

    def observe(self, nanoseconds: int) -> None:
        self.counts[bisect_left(self.bounds, nanoseconds)] += 1
        self.total += nanoseconds
