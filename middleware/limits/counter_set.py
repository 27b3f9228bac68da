"""Finds the counter of each limit: for this period, and for this session if it has a copy for each."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from middleware.clock import DAY, Clock
from middleware.context import ModelCall
from middleware.limits.counters import Account, Bucket, Counter, Slots, TokenBucket
from middleware.limits.periods import period_of
from middleware.limits.plan import Plan
from middleware.limits.reservation import Reservation
from middleware.limits.rules import CALLS, Limit

MAX_SESSIONS = 50_000
"""For one `per: session` limit. Beyond it, the session that was seen longest ago starts afresh."""
_MAX_PLANS = 50_000


class CounterSet:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.clock_error = 0
        """What to add to the wall clock to get the store's."""
        self._counters: dict[Limit, Counter] = {}
        self._plans: dict[tuple[Limit, ...], Plan] = {}
        self._sessions: dict[Limit, OrderedDict[str, Counter]] = {}
        self._today = 0
        self._grants: Mapping[tuple[str, int], int] = {}

    def counters(self, limits: Iterable[Limit], holder: str = "") -> list[Counter]:
        self.today()
        now = self.clock.now()
        return [self._counters.get(limit) or self._counter(limit, holder, now) for limit in limits]

    def rates(self, call: ModelCall) -> list[list[Bucket]]:
        """The buckets that can refuse this call, by unit."""
        return (self._plans.get(call.claims) or self._plan(call)).rates

    def refuse_if_spent(self, call: ModelCall) -> None:
        """As far as this process knows, and taking nothing."""
        day, now = self.today(), self.clock.now()
        if (plan := self._plans.get(call.claims) or self._plan(call)).accounts:
            sizes = plan.by_counter(Reservation(call, day, plan, now, self.clock).sizes)
            for account in plan.accounts:
                if account.spent + sizes[account] > account.amount and not account.limit.rule.shadow:
                    raise account.refusal(sizes[account], now)

    def retune(self, limits: Iterable[Limit]) -> None:
        """For limits whose amounts have been edited in place."""
        now = self.clock.now()
        for limit in limits:
            own = [self._counters[limit]] if limit in self._counters else []
            for counter in (*own, *self._sessions.get(limit, {}).values()):
                self._set_amount(counter, limit.amount + self._granted(counter), now)
        self._plans.clear()

    def grant(self, grants: Mapping[tuple[str, int], int]) -> None:
        """All the top-ups, by one of a budget's `grant_names` and the first day after the period."""
        if grants != self._grants:
            self._grants = grants
            self.retune([limit for limit in self._counters if limit.kind == "budget"])

    def retire(self, limits: Iterable[Limit]) -> None:
        """No call will claim these again."""
        for limit in limits:
            self._counters.pop(limit, None)
            for counter in self._sessions.pop(limit, {}).values():
                self._put_aside(counter)
        self._plans.clear()

    def today(self) -> int:
        day = (self.clock.wall() + self.clock_error) // DAY
        # A clock that is set back doesn't reopen a period.
        if day > self._today:
            self._begin_day(day)
        return self._today

    def _spent(self, limit: Limit, holder: str, days: range) -> int:
        """What a new account starts from."""
        return 0

    def _forget(self, account: Account) -> None:
        """A session's account has made way for a newer one."""

    def _put_aside(self, counter: Counter) -> None:
        """A session's counter, whose limit has gone and may come back."""

    def _set_amount(self, counter: Counter, amount: int, now: int) -> None:
        counter.retune(amount, now)

    def _granted(self, counter: Counter) -> int:
        limit = counter.limit
        if not isinstance(counter, Account) or limit.rule.per or limit.rule.shadow:
            return 0
        return sum(self._grants.get((name, counter.days.stop), 0) for name in grant_names(limit))

    def _plan(self, call: ModelCall) -> Plan:
        plan = Plan(self.counters(call.claims, holder_of(call)))
        if not plan.by_session:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[call.claims] = plan
        return plan

    def _counter(self, limit: Limit, holder: str, now: int) -> Counter:
        if limit.rule.per is None:
            counter = self._counters[limit] = self._new_counter(limit, "", now)
            return counter
        copies = self._sessions.setdefault(limit, OrderedDict())
        if holder in copies:
            copies.move_to_end(holder)
            return copies[holder]
        if len(copies) >= MAX_SESSIONS:
            _, oldest = copies.popitem(last=False)
            if isinstance(oldest, Account):
                self._forget(oldest)
        counter = copies[holder] = self._new_counter(limit, holder, now)
        return counter

    def _new_counter(self, limit: Limit, holder: str, now: int) -> Counter:
        if limit.kind == "concurrency":
            return Slots(limit, holder)
        if limit.kind == "rate":
            return (Bucket if limit.measure == CALLS else TokenBucket)(limit, holder, now)
        days = period_of(self._today, limit.period)
        account = Account(limit, holder, days, self._spent(limit, holder, days))
        account.amount += self._granted(account)
        return account

    def _begin_day(self, day: int) -> None:
        def current(counter: Counter) -> bool:
            return not isinstance(counter, Account) or day in counter.days

        self._today = day
        self._plans.clear()
        self._counters = {limit: counter for limit, counter in self._counters.items() if current(counter)}
        for limit, copies in self._sessions.items():
            self._sessions[limit] = OrderedDict(pair for pair in copies.items() if current(pair[1]))


def holder_of(call: ModelCall) -> str:
    """Whose copy of a per-session limit a call uses. The team is in it, so none can drain another's."""
    return f"{call.team} session {call.session}" if call.session else f"{call.team} key {call.key}"


def grant_names(limit: Limit) -> tuple[str, str]:
    """For all the budgets that count the same spend, and for this one alone."""
    return limit.stored_name, f"{limit.stored_name}\n{limit.rule.name}"
