"""The running state of one limit. All arithmetic is on integers, and instants are nanoseconds."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from typing import Any

from middleware.clock import DAY, SECOND
from middleware.errors import Refusal
from middleware.limits.periods import midnight
from middleware.limits.rules import USD, Limit
from middleware.units import SECONDS_IN
from middleware.usage import format_usd

_BUSY_RETRY_SECONDS = 1.0
"""A guess: nobody knows when the calls in the way will end."""

SessionEntry = tuple[str, str, int]
"""A budget's stored name, the holder, and the first day after the period."""


class Full(Refusal):
    """Limits had no room. The message is of the one that will take longest."""

    limits: tuple[Limit, ...] = ()


class Counter(ABC):
    __slots__ = ("amount", "limit", "measure", "holder", "spec")

    def __init__(self, limit: Limit, holder: str) -> None:
        self.limit = limit
        self.holder = holder
        """The session whose copy this is, if the limit has one for each."""
        self.spec: Any = None
        """For a store that keeps the real counter elsewhere: how it is known there."""
        self.amount = limit.amount
        self.measure = limit.measure

    def retune(self, amount: int, now: int) -> None:
        """What was taken stays taken."""
        self.amount = amount

    @abstractmethod
    def undo(self, size: int) -> None:
        """Give back what was taken at this very instant, because another limit refused."""

    @abstractmethod
    def remaining(self, now: int) -> int: ...

    @abstractmethod
    def refusal(self, size: int, now: int) -> Full: ...

    def _try_later(self, reason: str, seconds: float) -> Full:
        return Full(reason, code="rate_limit_exceeded", retry_after=seconds, limit=self.limit.label)

    def _title(self) -> str:
        return self.limit.label + (" for this session" if self.limit.rule.per else "")


class Slots(Counter):
    __slots__ = ("free",)

    def __init__(self, limit: Limit, holder: str) -> None:
        super().__init__(limit, holder)
        self.free = limit.amount

    def retune(self, amount: int, now: int) -> None:
        self.free += amount - self.amount
        self.amount = amount

    def undo(self, size: int) -> None:
        self.free += 1

    def remaining(self, now: int) -> int:
        return max(self.free, 0)

    def refusal(self, size: int, now: int) -> Full:
        reason = f"The gateway's limit {self._title()} allows {self.amount:,} calls at once."
        return self._try_later(reason, _BUSY_RETRY_SECONDS)


class Bucket(Counter):
    """A token bucket. Its level is scaled by the nanoseconds in a day, so that any rate is a whole number."""

    __slots__ = ("capacity", "level", "rate", "refilled_at")

    def __init__(self, limit: Limit, holder: str, now: int) -> None:
        super().__init__(limit, holder)
        self.rate = limit.amount * (SECONDS_IN["day"] // SECONDS_IN[limit.period])
        self.level = self.capacity = limit.amount * DAY
        self.refilled_at = now

    def retune(self, amount: int, now: int) -> None:
        self._refill(now)
        self.level += (amount - self.amount) * DAY
        if amount < self.amount and self.level < 0:  # or a lower rate would begin with hours of debt
            self._forgive(-self.level)
        self.amount, self.capacity = amount, amount * DAY
        self.rate = amount * (SECONDS_IN["day"] // SECONDS_IN[self.limit.period])

    def _refill(self, now: int) -> None:
        self.level, self.refilled_at = (
            min(self.level + (now - self.refilled_at) * self.rate, self.capacity),
            now,
        )

    def _forgive(self, debt: int) -> None:
        self.level += debt

    def take_one(self, now: int) -> bool:
        level = self.level + (now - self.refilled_at) * self.rate
        if level < DAY:
            return False
        self.level = (level if level < self.capacity else self.capacity) - DAY
        self.refilled_at = now
        return True

    def undo(self, size: int) -> None:
        self.level += DAY

    def standing(self, now: int) -> tuple[int, int]:
        """What remains, and the milliseconds until it is full."""
        level = self.level + (now - self.refilled_at) * self.rate
        if level >= self.capacity:
            return self.amount, 0
        return level // DAY if level > 0 else 0, -((level - self.capacity) // (self.rate * 1_000_000))

    def remaining(self, now: int) -> int:
        return self.standing(now)[0]

    def refusal(self, size: int, now: int) -> Full:
        missing = min(size * DAY, self.capacity) - self.level
        seconds = max(self.refilled_at - missing // -self.rate - now, 0) / SECOND
        reason = (
            f"The gateway's limit {self._title()} ({self.amount:,}) has {self.remaining(now):,} left, "
            f"and this call needs {size:,}. Try again in {seconds:.3f} s."
        )
        return self._try_later(reason, seconds)


class TokenBucket(Bucket):
    """A bucket for holds that are estimates. Its level can be below zero.

    Returning all of an unused hold would be too generous: if the bucket refilled while the call ran,
    that part has come back already. So what is missing from it is kept in dated layers. Refill pays off
    the newest, and a refund can cancel only layers as old as its hold. The bucket then stands exactly
    where it would if the call had taken the right amount at the start.
    """

    __slots__ = ("dates", "layers")
    _MAX_LAYERS = 16_384

    def __init__(self, limit: Limit, holder: str, now: int) -> None:
        super().__init__(limit, holder, now)
        self.dates: list[int] = []
        self.layers: list[int] = []

    def take(self, size: int, now: int, regardless: bool = False) -> bool:
        credit, size = (now - self.refilled_at) * self.rate, size * DAY
        self.refilled_at = now
        # A full bucket admits anything, or a call larger than the bucket would be refused for ever.
        if self.level + credit >= self.capacity:
            self.level, self.dates, self.layers = self.capacity - size, [now], [size]
            return True
        self._cancel(credit, len(self.layers))
        if size > self.level and not regardless:
            return False
        self.level -= size
        self.dates.append(now)
        self.layers.append(size)
        if len(self.layers) > self._MAX_LAYERS:
            half = self._MAX_LAYERS // 2
            self.layers[:half] = [sum(self.layers[:half])]
            del self.dates[1:half]
        return True

    def undo(self, size: int) -> None:
        self._cancel(size * DAY, len(self.layers))

    def _refill(self, now: int) -> None:
        self.take(0, now, regardless=True)

    def _forgive(self, debt: int) -> None:
        self._cancel(debt, len(self.layers))

    def resize(self, held: int, size: int, taken_at: int, now: int) -> None:
        if size > held:
            self.take(size - held, now, regardless=True)
        elif self.level + (now - self.refilled_at) * self.rate < self.capacity:
            # The refill that is due can wait: it pays off the same layers after a refund as before.
            self._cancel((held - size) * DAY, bisect_right(self.dates, taken_at))

    def _cancel(self, credit: int, below: int) -> None:
        layers, index, left = self.layers, below, credit
        while index and layers[index - 1] <= left:
            index -= 1
            left -= layers[index]
        if index:
            layers[index - 1] -= left
            left = 0
        del layers[index:below], self.dates[index:below]
        self.level += credit - left


class Account(Counter):
    """One period of a budget. Holds point at the account that admitted them, and settle into it."""

    __slots__ = ("days", "held", "spent")

    def __init__(self, limit: Limit, holder: str, days: range, spent: int) -> None:
        super().__init__(limit, holder)
        self.days = days
        self.spent = spent
        self.held = 0

    def session_entry(self) -> SessionEntry:
        return self.limit.stored_name, self.holder, self.days.stop

    def undo(self, size: int) -> None:
        self.held -= size

    def remaining(self, now: int) -> int:
        return max(self.amount - self.spent, 0)

    def refusal(self, size: int, now: int) -> Full:
        show = format_usd if self.measure == USD else "{:,} tokens".format
        state = (
            f"The gateway's budget {self._title()} has {show(self.remaining(now))} remaining "
            f"of {show(self.amount)}, and this call needs {show(size)}."
        )
        if self.spent + size <= self.amount:
            return self._try_later(f"{state} Calls in flight hold {show(self.held)}.", _BUSY_RETRY_SECONDS)
        reason = f"{state} It resets at {midnight(self.days.stop)}."
        return Full(reason, code="insufficient_quota", limit=self.limit.label)
