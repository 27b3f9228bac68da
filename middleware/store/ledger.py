"""Admits a call against all of its limits or none, and settles it once.

Nothing here awaits, which is what makes admission atomic on one event loop.
"""

from collections import OrderedDict
from collections.abc import Iterable

from middleware.clock import DAY, Clock
from middleware.context import ModelCall
from middleware.errors import Refusal
from middleware.rules import CALLS, Limit
from middleware.store.books import Books, measures
from middleware.store.counters import Account, Bucket, Counter, Slots, TokenBucket
from middleware.store.hold import Hold
from middleware.store.periods import earliest_open_day, period_of
from middleware.store.plan import Plan
from middleware.usage import NO_USAGE

MAX_SESSIONS = 50_000
"""For one `per: session` limit. Beyond it, the session that was seen longest ago starts afresh."""
_MAX_PLANS = 50_000

SessionEntry = tuple[str, str, int]
"""The limit's stored name, the holder, and the first day after the period."""


class Ledger:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.books = Books()
        self.holds: dict[Hold, None] = {}
        self.loaded_sessions: dict[SessionEntry, int] = {}
        self.unsaved_sessions: dict[SessionEntry, int] = {}
        """Spend by session. Zero removes the entry."""
        self._counters: dict[Limit, Counter] = {}
        self._plans: dict[tuple[Limit, ...], Plan] = {}
        self._sessions: dict[Limit, OrderedDict[str, Counter]] = {}
        self._today = clock.wall() // DAY

    def admit(self, call: ModelCall) -> Hold:
        day, now = self.today(), self.clock.now()
        plan = self._plans.get(call.claims) or self._plan(call, now)
        hold = Hold(call, day, plan, now, self.clock)
        if full := plan.take(hold.sizes, now):
            self._refuse_unless_shadowed(hold, full, now)
        self.holds[hold] = None
        return hold

    def settle(self, hold: Hold) -> None:
        del self.holds[hold]
        call = hold.call
        usage, cost, estimated_cost = call.usage, call.cost, call.estimated_cost
        if (before := hold.before) is not None:
            usage, cost, estimated_cost = usage - before[0], cost - before[1], estimated_cost - before[2]
        hold.plan.settle(hold.sizes, measures(usage, cost), hold.taken_at, self.clock.now())
        if hold.plan.by_session:
            for account in session_accounts(hold):
                self.unsaved_sessions[session_entry(account)] = account.spent
        # A name that no provider served is the caller's invention, and gets no row.
        entry = (*hold.entry[:3], "") if usage is NO_USAGE else hold.entry
        self.books.record(entry, usage, cost, estimated_cost)

    def counters(self, limits: Iterable[Limit], holder: str = "") -> list[Counter]:
        self.today()
        now = self.clock.now()
        return [self._counters.get(limit) or self._counter(limit, holder, now) for limit in limits]

    def rates(self, call: ModelCall) -> list[list[Bucket]]:
        """The buckets that can refuse this call, by unit."""
        return (self._plans.get(call.claims) or self._plan(call, self.clock.now())).rates

    def today(self) -> int:
        day = self.clock.wall() // DAY
        # A clock that is set back doesn't reopen a period.
        if day > self._today:
            self._begin_day(day)
        return self._today

    def _refuse_unless_shadowed(self, hold: Hold, full: list[Counter], now: int) -> None:
        sizes = hold.plan.by_counter(hold.sizes)
        hold.call.shadow_refusals = tuple(each.limit.label for each in full if each.limit.rule.shadow)
        if refusals := [each.refusal(sizes[each], now) for each in full if not each.limit.rule.shadow]:
            for counter, size in sizes.items():
                if counter not in full:
                    counter.undo(size)
            raise max(refusals, key=_wait)
        # A call that a shadow rate would have refused takes nothing from it. Spend is real either way.
        for counter in full:
            if isinstance(counter, Account):
                sizes[counter] = 0
            else:
                del sizes[counter]
        hold.plan = Plan(sizes)
        hold.sizes = [sizes[counter] for counter in hold.plan.metered]

    def _plan(self, call: ModelCall, now: int) -> Plan:
        known, holder = self._counters.get, holder_of(call)
        plan = Plan([known(limit) or self._counter(limit, holder, now) for limit in call.claims])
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
                self.loaded_sessions.pop(session_entry(oldest), None)
                self.unsaved_sessions[session_entry(oldest)] = 0
        counter = copies[holder] = self._new_counter(limit, holder, now)
        return counter

    def _new_counter(self, limit: Limit, holder: str, now: int) -> Counter:
        if limit.kind == "concurrency":
            return Slots(limit)
        if limit.kind == "rate":
            return Bucket(limit, now) if limit.measure == CALLS else TokenBucket(limit, now)
        days = period_of(self._today, limit.period)
        if holder:
            spent = self.loaded_sessions.get((limit.stored_name, holder, days.stop), 0)
        else:
            spent = self.books.spent(limit, days)
        return Account(limit, days, spent, holder)

    def _begin_day(self, day: int) -> None:
        def current(counter: Counter) -> bool:
            return not isinstance(counter, Account) or day in counter.days

        self._today = day
        self._plans.clear()
        self._counters = {limit: counter for limit, counter in self._counters.items() if current(counter)}
        for limit, copies in self._sessions.items():
            self._sessions[limit] = OrderedDict(pair for pair in copies.items() if current(pair[1]))
        self.loaded_sessions = {entry: n for entry, n in self.loaded_sessions.items() if entry[2] > day}
        self.books.forget_before(min([earliest_open_day(day), *(hold.entry[0] for hold in self.holds)]))


def holder_of(call: ModelCall) -> str:
    """Whose copy of a per-session limit a call uses. The team is in it, so none can drain another's."""
    return f"{call.team} session {call.session}" if call.session else f"{call.team} key {call.key}"


def session_accounts(hold: Hold) -> list[Account]:
    return [account for account in hold.plan.accounts if account.holder]


def session_entry(account: Account) -> SessionEntry:
    return account.limit.stored_name, account.holder, account.days.stop


def _wait(refusal: Refusal) -> float:
    return float("inf") if refusal.retry_after is None else refusal.retry_after
