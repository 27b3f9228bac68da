"""What Redis has yet to be told, kept as sums. So an outage of any length takes bounded memory.

Each struct is sent as an array, so the order of its fields is that of the arguments of its `apply_`
function in `lua/operations.lua`.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from operator import add, sub
from typing import Any

from msgspec import Struct, field

from middleware.limits.counters import SessionKey
from middleware.limits.daily_usage import ANY_MODEL, Totals, UsageKey, measures
from middleware.store.base import Ownership
from middleware.store.redis.specs import BucketRef, PlanSpec
from middleware.usage import Usage

MAX_UNSENT = 200_000
"""Of each kind of change. Beyond it, usage loses its model's name, and the other kinds are dropped."""
MAX_IN_PART = 500
"""Of each kind in one part of a backlog, so that catching up doesn't keep Redis from the other replicas."""

Expected = tuple[int, ...]
"""What to assume of calls in flight. It is a plain tuple, because it is summed for every call.

The first six are what to record if they are never heard of again, as in `Totals`: the calls, the four
counts of tokens, and the cost. The last two are the tokens and the cost to report as held.
"""
NOTHING_EXPECTED: Expected = (0,) * 8
_EXPECTED_TOTALS = slice(0, 6)


class Spend(Struct, array_like=True):
    """The changes that must not be lost."""

    usage: dict[UsageKey, Totals] = field(default_factory=dict)
    sessions: dict[SessionKey, int] = field(default_factory=dict)
    owners: set[Ownership] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.usage) + len(self.sessions) + len(self.owners)

    def record(self, usage_key: UsageKey, usage: Usage, cost: int, estimated_cost: int) -> None:
        """Adds one call's usage."""
        totals = self.usage.get(usage_key)
        if totals is None:
            if len(self.usage) >= MAX_UNSENT:
                day, team, key, _ = usage_key
                usage_key = (day, team, key, ANY_MODEL)
            totals = self.usage.setdefault(usage_key, Totals())
        totals.count(usage, cost, estimated_cost)

    def record_session(self, session_key: SessionKey, amount: int) -> None:
        if amount and (len(self.sessions) < MAX_UNSENT or session_key in self.sessions):
            self.sessions[session_key] = self.sessions.get(session_key, 0) + amount

    def merge(self, other: "Spend") -> None:
        for usage_key, totals in other.usage.items():
            if usage_key in self.usage:
                self.usage[usage_key] = Totals.sum((self.usage[usage_key], totals))
            else:
                self.usage[usage_key] = totals
        for session_key, amount in other.sessions.items():
            self.record_session(session_key, amount)
        self.owners |= other.owners

    def take_part(self) -> "Spend":
        """Removes up to `MAX_IN_PART` changes of each kind, and returns them."""
        owner_count = min(len(self.owners), MAX_IN_PART)
        owners = {self.owners.pop() for _ in range(owner_count)}
        return Spend(_take_part(self.usage), _take_part(self.sessions), owners)


class LeaseChanges(Struct, array_like=True):
    """Changes to the sums of what this replica has reserved, all of which are under its one lease."""

    reserved: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    """Of concurrency limits and budgets, by the counter's name."""
    expected: dict[UsageKey, Expected] = field(default_factory=dict)
    expected_sessions: dict[SessionKey, int] = field(default_factory=lambda: defaultdict(int))

    def change(
        self, sign: int, usage_key: UsageKey, plan: PlanSpec, sizes: Sequence[int], expected: Expected
    ) -> None:
        """Adds one reservation to the sums, or with a `sign` of -1 takes it out."""
        reserved = self.reserved
        for name in plan.slots:
            reserved[name] += sign
        for index, name in enumerate(plan.accounts, start=len(plan.token_buckets)):
            reserved[name] += sign * sizes[index]
        combine = add if sign > 0 else sub
        so_far = self.expected.get(usage_key, NOTHING_EXPECTED)
        self.expected[usage_key] = tuple(map(combine, so_far, expected))
        for session_key, measure in plan.sessions.items():
            totals = Totals(*expected[_EXPECTED_TOTALS])
            self.expected_sessions[session_key] += sign * measures(totals, totals.cost)[measure]


class RateChanges(Struct, array_like=True):
    """Changes to buckets, each in its own scale. They are floats, because they can pass 64 bits."""

    refunds: dict[tuple[BucketRef, int], float] = field(default_factory=lambda: defaultdict(float))
    """By the bucket, and the time at which the reservation was taken from it."""
    takes: dict[BucketRef, float] = field(default_factory=lambda: defaultdict(float))

    def __len__(self) -> int:
        return len(self.refunds) + len(self.takes)

    def resize(self, bucket: BucketRef, reserved: int, size: int, taken_at: int) -> None:
        """Corrects what a call took from a bucket, from `reserved` to `size`."""
        if size < reserved:
            self.refunds[bucket, taken_at] += (reserved - size) * bucket.scale
        elif size > reserved and len(self.takes) < MAX_UNSENT:
            self.takes[bucket] += (size - reserved) * bucket.scale

    def merge(self, other: "RateChanges") -> None:
        for refund, amount in other.refunds.items():
            self.refunds[refund] += amount
        for bucket, amount in other.takes.items():
            self.takes[bucket] += amount

    def take_part(self) -> "RateChanges":
        """Removes up to `MAX_IN_PART` changes of each kind, and returns them."""
        return RateChanges(_take_part(self.refunds), _take_part(self.takes))

    def age(self, milliseconds: int) -> None:
        """Lets the takes be paid off by so much refill, and caps each at one full bucket.

        Buckets refill during an outage, and what it let through must not become a second outage.
        """
        for bucket, amount in list(self.takes.items()):
            refill = milliseconds * bucket.amount
            left = min(amount - refill, bucket.amount * bucket.scale)
            if left > 0:
                self.takes[bucket] = left
            else:
                del self.takes[bucket]


def _take_part(sums: dict[Any, Any]) -> dict[Any, Any]:
    keys = list(islice(sums, MAX_IN_PART))
    return {key: sums.pop(key) for key in keys}
