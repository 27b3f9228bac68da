"""The `rate_limit` layer. It only brings limits and a queue: `admission.py` applies them."""

import math
from collections.abc import Iterable, Mapping

from middleware.layers.admission import LimitLayer, Substitute
from middleware.layers.waiting.queue import FairQueue, QueueSettings
from middleware.limits.rules import Limit, LimitIndex, Rule, rate_limits
from middleware.store.base import Store
from middleware.units import parse_duration, parse_positive_count


class RateLimit(LimitLayer):
    """Limits requests and tokens over time, and calls in flight.

        RateLimit(store, [Rule(requests="600/min"), Rule(team="search", concurrency=8)], wait="30s")

    A call that finds no room gets a `Refusal` with the code `rate_limit_exceeded`. With `wait`, it first
    queues for up to that long, among at most `queue` others. Teams are then served in proportion to their
    `shares`, which are 1 unless given.

    It must have the same `store` as any `Budget` in its stack, and stand outside of `Retry`. A rule or an
    argument that can't work raises `ValueError`.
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
        limits: list[Limit] = []
        for rule in rules:
            limits += rate_limits(rule)
        model_limits = [limit for limit in limits if limit.unit != "tool_calls"]
        super().__init__(store, model_limits, _fair_queue(store, wait, queue, shares or {}))
        self.tool_limits = LimitIndex(limit for limit in limits if limit.unit == "tool_calls")
        """The limits on tool calls, which `ToolLimit` applies."""

    def waiting(self) -> dict[str, int]:
        """How many calls are in the queue, by team."""
        if self.fair_queue is None:
            return {}
        return self.fair_queue.waiting()

    def substitute_limits(self, substitute: Substitute) -> None:
        super().substitute_limits(substitute)
        self.tool_limits.replace_all(substitute(self.tool_limits.all))

    def share_queue(self, fair_queue: FairQueue) -> None:
        """Has calls wait in another layer's queue. Call it before this layer is in a stack."""
        self.fair_queue = fair_queue


def _fair_queue(store: Store, wait: str | float, size: int, shares: Mapping[str, float]) -> FairQueue | None:
    """The queue for these arguments, or None if calls don't wait. The arguments are checked either way."""
    if not all(0 < share < math.inf for share in shares.values()):
        raise ValueError("a share must be more than zero")
    places = parse_positive_count(size)
    seconds = parse_duration(wait)
    if not seconds:
        return None
    return FairQueue(store, QueueSettings(wait_seconds=seconds, places=places, shares=dict(shares)))
