"""The embedded store's ledger: admits a call against all of its limits or none, and settles it once.

Nothing here awaits, which is what makes admission atomic on one event loop.
"""

from collections import defaultdict
from collections.abc import Sequence

from middleware.clock import Clock
from middleware.context import ModelCall
from middleware.limits.counter_set import CounterSet
from middleware.limits.counters import Account, Counter, SessionEntry
from middleware.limits.daily_usage import DailyUsage, Entry, Totals, measures
from middleware.limits.periods import earliest_open_day
from middleware.limits.reservation import Reservation
from middleware.limits.rules import Limit
from middleware.usage import NO_USAGE

_NOTHING = measures(NO_USAGE, 0)


class Ledger(CounterSet):
    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self.books = DailyUsage()
        self.holds: dict[Reservation, None] = {}
        self.loaded_sessions: dict[SessionEntry, int] = {}
        self.unsaved_sessions: dict[SessionEntry, int] = {}
        """Spend by session. Zero removes the entry."""
        self._opened_late: dict[tuple[str, str], list[Account]] = defaultdict(list)
        """By owner: accounts that began while calls were in flight, and that those calls don't hold."""
        self._last_opened_at = -1

    def admit(self, call: ModelCall) -> Reservation:
        day = self.today()
        plan = self._plans.get(call.claims) or self._plan(call)
        now = self.clock.now()  # only now, or a new bucket would be full from a moment later
        hold = Reservation(call, day, plan, now, self.clock)
        if (full := plan.take(hold.sizes, now)) and (refusal := hold.refusal(full, now)):
            self._undo(hold, full)
            try:
                raise refusal
            finally:
                del refusal  # its traceback refers to this frame
        self.holds[hold] = None
        return hold

    def settle(self, hold: Reservation) -> None:
        del self.holds[hold]
        entry, usage, cost, estimated_cost = hold.charge()
        hold.plan.settle(hold.sizes, used := measures(usage, cost), hold.taken_at, self.clock.now())
        if hold.taken_at <= self._last_opened_at:
            self._tell_late_accounts(hold, used)
        if hold.plan.by_session:
            for account in hold.plan.session_accounts():
                self.unsaved_sessions[account.session_entry()] = account.spent
        self.books.record(entry, usage, cost, estimated_cost)

    def withdraw(self, hold: Reservation) -> None:
        del self.holds[hold]
        hold.plan.settle(hold.sizes, _NOTHING, hold.taken_at, self.clock.now())
        for bucket in hold.plan.calls:
            bucket.undo(1)

    def take_in(self, usage: dict[Entry, Totals], sessions: dict[SessionEntry, int]) -> None:
        """Spend that was counted elsewhere, and has been added to the file already."""
        teams = {"", *(entry[1] for entry in usage if self.books.add(entry, usage[entry]))}
        for counter in self._counters.values() if len(teams) > 1 else ():
            if isinstance(counter, Account) and counter.limit.rule.team in teams:
                counter.spent = self.books.spent(counter.limit, counter.days)
        for entry, amount in sessions.items():
            self.loaded_sessions[entry] = self.loaded_sessions.get(entry, 0) + amount
            for copies in self._sessions.values():
                if isinstance(account := copies.get(entry[1]), Account) and account.session_entry() == entry:
                    account.spent += amount
                    self.unsaved_sessions[entry] = account.spent

    def _new_counter(self, limit: Limit, holder: str, now: int) -> Counter:
        counter = super()._new_counter(limit, holder, now)
        if self.holds and not holder and isinstance(counter, Account):
            self._opened_late[limit.rule.team, limit.rule.key].append(counter)
            self._last_opened_at = now
        return counter

    def _tell_late_accounts(self, hold: Reservation, used: Sequence[int]) -> None:
        day, team, key, model = hold.entry
        for owner in {("", ""), (team, ""), (team, key)}:
            for account in self._opened_late.get(owner, ()):
                if day in account.days and account.limit.covers(model) and account not in hold.plan.accounts:
                    account.spent += used[account.measure]

    def _put_aside(self, counter: Counter) -> None:
        if isinstance(counter, Account):
            self.loaded_sessions[counter.session_entry()] = counter.spent

    def _undo(self, hold: Reservation, full: list[Counter]) -> None:
        for counter, size in hold.plan.by_counter(hold.sizes).items():
            if counter not in full:
                counter.undo(size)

    def _spent(self, limit: Limit, holder: str, days: range) -> int:
        if holder:
            return self.loaded_sessions.get((limit.stored_name, holder, days.stop), 0)
        return self.books.spent(limit, days)

    def _forget(self, account: Account) -> None:
        self.loaded_sessions.pop(account.session_entry(), None)
        self.unsaved_sessions[account.session_entry()] = 0

    def _begin_day(self, day: int) -> None:
        super()._begin_day(day)
        for accounts in self._opened_late.values():
            accounts[:] = [each for each in accounts if self._counters.get(each.limit) is each]
        self.loaded_sessions = {entry: n for entry, n in self.loaded_sessions.items() if entry[2] > day}
        self.books.forget_before(min([earliest_open_day(day), *(hold.entry[0] for hold in self.holds)]))
