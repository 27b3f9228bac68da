"""The running state of one limit. All arithmetic is on integers, and instants are nanoseconds."""

from abc import ABC, abstractmethod
from bisect import bisect_right

from middleware.clock import SECOND
from middleware.errors import Refusal
from middleware.rules import USD, Limit
from middleware.store.periods import midnight
from middleware.units import SECONDS_IN
from middleware.usage import format_usd

_BUSY_RETRY_SECONDS = 1.0
"""A guess: nobody knows when the calls in the way will end."""


class Counter(ABC):
    __slots__ = ("amount", "limit", "measure")

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.amount = limit.amount
        self.measure = limit.measure

    @abstractmethod
    def take(self, size: int, now: int) -> bool:
        """Take `size` if it fits, and say whether it did."""

    @abstractmethod
    def undo(self, size: int) -> None:
        """Give back what was taken at this very instant, because another limit refused."""

    def resize(self, held: int, size: int, taken_at: int, now: int, /) -> None:  # noqa: B027
        """A call in flight turns out to need `size`."""

    def settle(self, held: int, used: int, taken_at: int, now: int, /) -> None:  # noqa: B027
        """A call has ended."""

    @abstractmethod
    def remaining(self, now: int) -> int: ...

    @abstractmethod
    def refusal(self, size: int, now: int) -> Refusal: ...

    def _try_later(self, reason: str, seconds: float) -> Refusal:
        return Refusal(reason, code="rate_limit_exceeded", retry_after=seconds, limit=self.limit.label)

    def _title(self) -> str:
        return self.limit.label + (" for this session" if self.limit.rule.per else "")


class Slots(Counter):
    __slots__ = ("taken",)

    def __init__(self, limit: Limit) -> None:
        super().__init__(limit)
        self.taken = 0

    def take(self, size: int, now: int) -> bool:
        if self.taken >= self.amount:
            return False
        self.taken += 1
        return True

    def undo(self, size: int) -> None:
        self.taken -= 1

    def settle(self, held: int, used: int, taken_at: int, now: int, /) -> None:
        self.taken -= 1

    def remaining(self, now: int) -> int:
        return self.amount - self.taken

    def refusal(self, size: int, now: int) -> Refusal:
        reason = f"The gateway's limit {self._title()} allows {self.amount:,} calls at once."
        return self._try_later(reason, _BUSY_RETRY_SECONDS)


class Bucket(Counter):
    """A token bucket, kept as its debt: how far it is from full.

    Debt is scaled by the period's length, so that each nanosecond pays off exactly `amount`.
    """

    __slots__ = ("capacity", "debt", "period", "refilled_at")

    def __init__(self, limit: Limit, now: int) -> None:
        super().__init__(limit)
        self.period = SECONDS_IN[limit.period] * SECOND
        self.capacity = limit.amount * self.period
        self.debt = 0
        self.refilled_at = now

    def take(self, size: int, now: int) -> bool:
        self.refill(now)
        debt = self.debt + size * self.period
        # A full bucket admits anything, or a call larger than the bucket would be refused for ever.
        if self.debt and debt > self.capacity:
            return False
        self.debt = debt
        return True

    def undo(self, size: int) -> None:
        self.debt -= size * self.period

    def refill(self, now: int) -> None:
        debt = self.debt - (now - self.refilled_at) * self.amount
        self.debt = debt if debt > 0 else 0
        self.refilled_at = now

    def remaining(self, now: int) -> int:
        self.refill(now)
        return max(self.capacity - self.debt, 0) // self.period

    def milliseconds_until_full(self) -> int:
        return -(-self.debt // (self.amount * 1_000_000))

    def refusal(self, size: int, now: int) -> Refusal:
        excess = min(self.debt, self.debt + size * self.period - self.capacity)
        seconds = -(-excess // self.amount) / SECOND
        reason = (
            f"The gateway's limit {self._title()} ({self.amount:,}) has {self.remaining(now):,} left, "
            f"and this call needs {size:,}. Try again in {seconds:.3f} s."
        )
        return self._try_later(reason, seconds)


class RefundingBucket(Bucket):
    """A bucket for holds that are estimates.

    Returning all of an unused hold would be too generous: if the bucket refilled while the call ran,
    that part has come back already. So debt is kept in dated layers. Refill pays off the newest, and
    a refund can cancel only layers as old as its hold. The bucket then stands exactly where it would
    if the call had taken the right amount at the start.
    """

    __slots__ = ("dates", "layers")
    _MAX_LAYERS = 16_384

    def __init__(self, limit: Limit, now: int) -> None:
        super().__init__(limit, now)
        self.dates: list[int] = []
        self.layers: list[int] = []

    def take(self, size: int, now: int) -> bool:
        self.refill(now)
        debt = size * self.period
        if self.debt and self.debt + debt > self.capacity:
            return False
        self._add(debt, now)
        return True

    def undo(self, size: int) -> None:
        self._cancel(size * self.period, len(self.layers))

    def refill(self, now: int) -> None:
        if self.debt:
            credit = (now - self.refilled_at) * self.amount
            if credit >= self.debt:
                self.debt, self.dates, self.layers = 0, [], []
            else:
                self._cancel(credit, len(self.layers))
        self.refilled_at = now

    def resize(self, held: int, size: int, taken_at: int, now: int, /) -> None:
        self.refill(now)
        if size > held:
            self._add((size - held) * self.period, now)
        elif self.debt:
            self._cancel((held - size) * self.period, bisect_right(self.dates, taken_at))

    settle = resize

    def _add(self, debt: int, now: int) -> None:
        self.debt += debt
        self.dates.append(now)
        self.layers.append(debt)
        if len(self.layers) > self._MAX_LAYERS:
            half = self._MAX_LAYERS // 2
            self.layers[:half] = [sum(self.layers[:half])]
            del self.dates[1:half]

    def _cancel(self, credit: int, below: int) -> None:
        layers, index, left = self.layers, below, credit
        while index and layers[index - 1] <= left:
            index -= 1
            left -= layers[index]
        if index:
            layers[index - 1] -= left
            left = 0
        del layers[index:below], self.dates[index:below]
        self.debt -= credit - left


class Account(Counter):
    """One period of a budget. Holds point at the account that admitted them, and settle into it."""

    __slots__ = ("days", "held", "holder", "spent")

    def __init__(self, limit: Limit, days: range, spent: int, holder: str) -> None:
        super().__init__(limit)
        self.days = days
        self.spent = spent
        self.holder = holder
        self.held = 0

    def take(self, size: int, now: int) -> bool:
        if self.spent + self.held + size > self.amount:
            return False
        self.held += size
        return True

    def undo(self, size: int) -> None:
        self.held -= size

    def resize(self, held: int, size: int, taken_at: int, now: int, /) -> None:
        self.held += size - held

    def settle(self, held: int, used: int, taken_at: int, now: int, /) -> None:
        self.held -= held
        self.spent += used

    def remaining(self, now: int) -> int:
        return max(self.amount - self.spent, 0)

    def refusal(self, size: int, now: int) -> Refusal:
        show = format_usd if self.measure == USD else "{:,} tokens".format
        state = (
            f"The gateway's budget {self._title()} has {show(self.remaining(now))} remaining "
            f"of {show(self.amount)}, and this call needs {show(size)}."
        )
        if self.spent + size <= self.amount:
            return self._try_later(f"{state} Calls in flight hold {show(self.held)}.", _BUSY_RETRY_SECONDS)
        reason = f"{state} It resets at {midnight(self.days.stop)}."
        return Refusal(reason, code="insufficient_quota", limit=self.limit.label)
