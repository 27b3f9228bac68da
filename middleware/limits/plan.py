"""The counters that bind one kind of call, sorted by kind once so that each call runs short loops.

`sizes` are what a call holds: one for each of `metered`, which is the token buckets and then the accounts.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from middleware.limits.counters import Account, Bucket, Counter, Slots, TokenBucket


class Plan:
    __slots__ = (
        "slots",
        "calls",
        "tokens",
        "accounts",
        "metered",
        "measures",
        "rates",
        "strict",
        "by_session",
        "spec",
    )

    def __init__(self, counters: Iterable[Counter]) -> None:
        self.slots: list[Slots] = []
        self.calls: list[Bucket] = []
        self.tokens: list[TokenBucket] = []
        self.accounts: list[Account] = []
        self.strict = self.by_session = False
        rates: dict[str, list[Bucket]] = {}
        for counter in counters:
            limit = counter.limit
            self.strict |= limit.strict
            self.by_session |= limit.rule.per is not None
            if type(counter) is Slots:
                self.slots.append(counter)
            elif type(counter) is Account:
                self.accounts.append(counter)
            elif type(counter) is TokenBucket:
                self.tokens.append(counter)
            elif type(counter) is Bucket:
                self.calls.append(counter)
            if limit.kind == "rate" and not limit.rule.shadow:
                rates.setdefault(limit.unit, []).append(counter)  # type: ignore[arg-type]
        self.metered: list[Counter] = [*self.tokens, *self.accounts]
        self.measures = [counter.measure for counter in self.metered]
        self.rates = list(rates.values())
        """The buckets that can refuse, by unit."""
        self.spec: Any = None
        """For a store that keeps the real counters elsewhere."""

    def take(self, sizes: Sequence[int], now: int) -> list[Counter]:
        """Takes from each counter that has room, and returns those that have none."""
        full: list[Counter] = []
        for slots in self.slots:
            if slots.free > 0:
                slots.free -= 1
            else:
                full.append(slots)
        for calls in self.calls:
            if not calls.take_one(now):
                full.append(calls)
        each_size = iter(sizes)
        for tokens in self.tokens:
            if not tokens.take(next(each_size), now):
                full.append(tokens)
        for account in self.accounts:
            held = account.held + next(each_size)
            if account.spent + held <= account.amount:
                account.held = held
            else:
                full.append(account)
        return full

    def resize(self, sizes: Sequence[int], new_sizes: Sequence[int], taken_at: int, now: int) -> None:
        for counter, held, size in zip(self.metered, sizes, new_sizes, strict=True):
            if isinstance(counter, TokenBucket):
                counter.resize(held, size, taken_at, now)
            elif isinstance(counter, Account):
                counter.held += size - held

    def settle(self, sizes: Sequence[int], used: Sequence[int], taken_at: int, now: int) -> None:
        """`used` is by measure."""
        for slots in self.slots:
            slots.free += 1
        each_size = iter(sizes)
        for tokens in self.tokens:
            tokens.resize(next(each_size), used[tokens.measure], taken_at, now)
        for account in self.accounts:
            account.held -= next(each_size)
            account.spent += used[account.measure]

    def session_accounts(self) -> list[Account]:
        return [account for account in self.accounts if account.holder]

    def by_counter(self, sizes: Sequence[int]) -> dict[Counter, int]:
        ones: dict[Counter, int] = dict.fromkeys((*self.slots, *self.calls), 1)
        return ones | dict(zip(self.metered, sizes, strict=True))
