"""What Redis has yet to be told, as sums. So an outage of any length takes bounded memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from operator import add, sub
from typing import Any

from msgspec import Struct, field

from middleware.limits.counters import SessionEntry
from middleware.limits.daily_usage import ANY_MODEL, Entry, Totals, measures
from middleware.store.base import Ownership
from middleware.store.redis.specs import BucketSpec, PlanSpec
from middleware.usage import Usage

MAX_UNSENT = 200_000
"""Of each kind. Beyond it, usage loses its model's name, and the other kinds are dropped."""
MOST_A_PART = 500
"""Of each kind, so that catching up doesn't hold Redis from the other replicas."""

Expected = tuple[int, ...]
"""Calls, the four counts of tokens and the cost if they are never heard of; then tokens and cost held."""
NONE_EXPECTED = (0,) * 8


class Spend(Struct, array_like=True):
    """The part that must not be lost."""

    usage: dict[Entry, Totals] = field(default_factory=dict)
    sessions: dict[SessionEntry, int] = field(default_factory=dict)
    owners: set[Ownership] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.usage) + len(self.sessions) + len(self.owners)

    def record(self, entry: Entry, usage: Usage, cost: int, estimated_cost: int) -> None:
        if (totals := self.usage.get(entry)) is None:
            entry = entry if len(self.usage) < MAX_UNSENT else (*entry[:3], ANY_MODEL)
            totals = self.usage.setdefault(entry, Totals())
        totals.count(usage, cost, estimated_cost)

    def record_session(self, session: SessionEntry, amount: int) -> None:
        if amount and (len(self.sessions) < MAX_UNSENT or session in self.sessions):
            self.sessions[session] = self.sessions.get(session, 0) + amount

    def merge(self, other: "Spend") -> None:
        for entry, totals in other.usage.items():
            self.usage[entry] = Totals.sum((self.usage[entry], totals)) if entry in self.usage else totals
        for session, amount in other.sessions.items():
            self.record_session(session, amount)
        self.owners |= other.owners

    def take_part(self) -> "Spend":
        owners = {self.owners.pop() for _ in range(min(len(self.owners), MOST_A_PART))}
        return Spend(_take_part(self.usage), _take_part(self.sessions), owners)


class Holdings(Struct, array_like=True):
    """Changes to what this replica's lease covers."""

    held: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    expected: dict[Entry, Expected] = field(default_factory=dict)
    owed: dict[SessionEntry, int] = field(default_factory=lambda: defaultdict(int))

    def change(
        self, sign: int, entry: Entry, plan: PlanSpec, sizes: Sequence[int], expected: Expected
    ) -> None:
        held = self.held
        for name in plan.slots:
            held[name] += sign
        for index, name in enumerate(plan.accounts, len(plan.tokens)):
            held[name] += sign * sizes[index]
        so_far = self.expected.get(entry, NONE_EXPECTED)
        self.expected[entry] = tuple(map(add if sign > 0 else sub, so_far, expected))
        for session, measure in plan.sessions.items():
            self.owed[session] += sign * measures(Totals(*expected[:6]), expected[5])[measure]


class Rates(Struct, array_like=True):
    """Changes to buckets, in their own scale. Floats, since those can pass 64 bits."""

    refunds: dict[tuple[BucketSpec, int], float] = field(default_factory=lambda: defaultdict(float))
    """By the time at which the hold was taken."""
    takes: dict[BucketSpec, float] = field(default_factory=lambda: defaultdict(float))

    def resize(self, bucket: BucketSpec, held: int, size: int, taken_at: int) -> None:
        if size < held:
            self.refunds[bucket, taken_at] += (held - size) * bucket.scale
        elif size > held and len(self.takes) < MAX_UNSENT:
            self.takes[bucket] += (size - held) * bucket.scale

    def merge(self, other: "Rates") -> None:
        for hold, amount in other.refunds.items():
            self.refunds[hold] += amount
        for bucket, amount in other.takes.items():
            self.takes[bucket] += amount

    def __len__(self) -> int:
        return len(self.refunds) + len(self.takes)

    def take_part(self) -> "Rates":
        return Rates(_take_part(self.refunds), _take_part(self.takes))

    def age(self, milliseconds: int) -> None:
        """Buckets refill during an outage, and what it let through must not become a second outage."""
        for bucket, amount in list(self.takes.items()):
            self.takes[bucket] = left = min(
                amount - milliseconds * bucket.amount, bucket.amount * bucket.scale
            )
            if left <= 0:
                del self.takes[bucket]


def _take_part(sums: dict[Any, Any]) -> dict[Any, Any]:
    return {key: sums.pop(key) for key in list(islice(sums, MOST_A_PART))}
