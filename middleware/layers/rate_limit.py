from collections.abc import Iterable, Mapping

from middleware.layers.admission import LimitLayer
from middleware.layers.waiting import FairQueue
from middleware.limits.rules import LimitIndex, Rule, rate_limits
from middleware.store.base import Store
from middleware.units import parse_duration, parse_positive_count


class RateLimit(LimitLayer):
    """Limits requests and tokens over time, and calls in flight.

    With `wait`, a call that finds no room queues for up to that long, among at most `queue` others.
    Teams are served in proportion to their `shares`, which are 1 unless given.
    """

    name = "rate_limit"

    def __init__(
        self,
        store: Store,
        rules: Iterable[Rule],
        *,
        wait: str | float = 0,
        queue: int = 10_000,
        shares: Mapping[str, float] | None = None,
    ) -> None:
        limits = [limit for rule in rules for limit in rate_limits(rule)]
        super().__init__(store, (limit for limit in limits if limit.unit != "tool_calls"))
        self.tool_limits = LimitIndex(limit for limit in limits if limit.unit == "tool_calls")
        if not all(0 < share < float("inf") for share in (shares or {}).values()):
            raise ValueError("a share must be more than zero")
        size = parse_positive_count(queue)
        if seconds := parse_duration(wait):
            self._queue = FairQueue(store, seconds, size, shares or {})

    def waiting(self) -> dict[str, int]:
        """Calls in the queue, by team."""
        return self._queue.waiting() if self._queue else {}
