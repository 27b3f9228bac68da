"""The embedded store's ledger: admits a call against all of its limits or none, and settles it once.

Nothing here awaits, which is what makes admission atomic on one event loop. The ledger notes what has
changed, and the store saves that.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from middleware.clock import Clock
from middleware.context import ModelCall
from middleware.identity import Identity
from middleware.limits.counter_set import CounterSet
from middleware.limits.counters import Account, Counter, SessionKey
from middleware.limits.daily_usage import NOTHING_USED, DailyUsage, Totals, UsageKey, measures
from middleware.limits.lookup import team_of
from middleware.limits.periods import earliest_open_day
from middleware.limits.reservation import Reservation
from middleware.limits.rules import Limit, Owner, owner_of, owners_over
from middleware.usage import Usage


class SpendRows(NamedTuple):
    """Rows of the two kinds in which spend is stored."""

    usage: dict[UsageKey, Totals]
    sessions: dict[SessionKey, int]


class Ledger(CounterSet):
    """The real counters of one process, its open reservations, and the usage that budgets start from."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self.daily_usage = DailyUsage()
        self.reservations: dict[Reservation, None] = {}
        """Those of the calls in flight, as an ordered set."""
        self._stored_sessions: dict[SessionKey, int] = {}
        """The spend that a session's account starts from when it is opened."""
        self._unsaved_sessions: dict[SessionKey, int] = {}
        """The sessions' spend that has changed since the last `take_unsaved`. Zero removes the row."""
        self._late_accounts: dict[Owner, list[Account]] = defaultdict(list)
        """Accounts that were opened while calls were in flight, and so aren't in those calls' plans."""
        self._last_late_account_at = -1

    # Admitting calls, and ending them.

    def admit(self, call: ModelCall) -> Reservation:
        """Takes from all of the call's limits, or raises `Full` and takes from none."""
        day = self.today()
        plan = self._plans.get(call.claims) or self._new_plan(call)
        now = self.clock.now()  # after the plan is made, or a new bucket would be full from a moment later
        reservation = Reservation(call, day, plan, now, self.clock)
        full = plan.take(reservation.sizes, now)
        if full:
            refusal = reservation.refusal(full, now)
            if refusal is not None:
                self._undo(reservation, full)
                try:
                    raise refusal
                finally:
                    del refusal  # its traceback refers to this frame, and that would be a cycle
        self.reservations[reservation] = None
        return reservation

    def settle(self, reservation: Reservation) -> None:
        """Replaces what the call reserved with what it used, and records that."""
        del self.reservations[reservation]
        plan = reservation.plan
        usage_key, usage, cost, estimated_cost = reservation.charge()
        used = measures(usage, cost)
        plan.settle(reservation.sizes, used, reservation.taken_at, self.clock.now())
        if reservation.taken_at <= self._last_late_account_at:
            self._charge_late_accounts(reservation, used)
        if plan.by_session:
            for account in plan.session_accounts():
                self._unsaved_sessions[account.session_key()] = account.spent
        self.daily_usage.record(usage_key, usage, cost, estimated_cost)

    def settle_rates(self, reservation: Reservation) -> None:
        """Settles a call that counts only towards rates. No usage is recorded."""
        del self.reservations[reservation]
        used = measures(reservation.call.usage, 0)
        reservation.plan.settle(reservation.sizes, used, reservation.taken_at, self.clock.now())

    def withdraw(self, reservation: Reservation) -> None:
        """Gives back all that a call took, because it never ran."""
        del self.reservations[reservation]
        reservation.plan.settle(reservation.sizes, NOTHING_USED, reservation.taken_at, self.clock.now())
        for bucket in reservation.plan.call_buckets:
            bucket.undo(1)

    def _undo(self, reservation: Reservation, full: list[Counter]) -> None:
        """Gives back what a refused call took from the counters that did have room."""
        for counter, size in reservation.plan.by_counter(reservation.sizes).items():
            if counter not in full:
                counter.undo(size)

    def _charge_late_accounts(self, reservation: Reservation, used: Sequence[int]) -> None:
        """Adds a call's usage to the budgets that cover it but were opened after it was admitted."""
        day, team, key, model = reservation.usage_key
        for owner in owners_over(Identity(team=team, key=key)):
            for account in self._late_accounts.get(owner, ()):
                covers_call = day in account.days and account.limit.covers(model)
                if covers_call and account not in reservation.plan.accounts:
                    account.spent += used[account.measure]

    # Loading, saving and importing.

    def load(self, saved: SpendRows) -> None:
        """Starts from what was saved. It must come before any call is admitted."""
        for usage_key, totals in saved.usage.items():
            self.daily_usage.load(usage_key, totals)
        self._stored_sessions.update(saved.sessions)

    def charge_by_estimate(
        self, usage_key: UsageKey, usage: Usage, cost: int, sessions: Iterable[tuple[SessionKey, int]]
    ) -> None:
        """Records a call that was in flight when the last process died. It comes right after `load`."""
        self.daily_usage.record(usage_key, usage, cost, estimated_cost=cost)
        for session_key, amount in sessions:
            spent = self._stored_sessions.get(session_key, 0) + amount
            self._stored_sessions[session_key] = spent
            self._unsaved_sessions[session_key] = spent

    @property
    def has_unsaved(self) -> bool:
        return bool(self.daily_usage.unsaved or self._unsaved_sessions)

    def take_unsaved(self) -> SpendRows:
        """Hands over the changed rows, which then count as saved. They are totals, not increments."""
        unsaved = SpendRows(self.daily_usage.take_unsaved(), self._unsaved_sessions)
        self._unsaved_sessions = {}
        return unsaved

    def restore_unsaved(self, unsaved: SpendRows) -> None:
        """Takes back rows whose save failed. A row that has changed again keeps its newer value."""
        self.daily_usage.restore_unsaved(unsaved.usage)
        self._unsaved_sessions = unsaved.sessions | self._unsaved_sessions

    def add_imported(self, added: SpendRows) -> None:
        """Adds spend that was counted elsewhere, and that has been added to the file already."""
        self._add_imported_usage(added.usage)
        for session_key, amount in added.sessions.items():
            self._add_imported_session(session_key, amount)

    def _add_imported_usage(self, usage: dict[UsageKey, Totals]) -> None:
        changed_teams = set()
        for usage_key, totals in usage.items():
            _, team, _, _ = usage_key
            if self.daily_usage.add(usage_key, totals):
                changed_teams.add(team)
        if not changed_teams:
            return
        changed_teams.add("")  # the org's rules name no team
        for counter in self._counters.values():
            if isinstance(counter, Account) and counter.limit.rule.team in changed_teams:
                counter.spent = self.daily_usage.spent(counter.limit, counter.days)

    def _add_imported_session(self, session_key: SessionKey, amount: int) -> None:
        _, partition, _ = session_key
        self._stored_sessions[session_key] = self._stored_sessions.get(session_key, 0) + amount
        for by_team in self._session_counters.values():
            copies = by_team.get(team_of(partition))
            account = copies.get(partition) if copies else None
            if isinstance(account, Account) and account.session_key() == session_key:
                account.spent += amount
                self._unsaved_sessions[session_key] = account.spent

    # The hooks of `CounterSet`.

    def _spent_so_far(self, limit: Limit, partition: str, days: range) -> int:
        if partition:
            return self._stored_sessions.get((limit.stored_name, partition, days.stop), 0)
        return self.daily_usage.spent(limit, days)

    def _on_session_evicted(self, account: Account) -> None:
        self._stored_sessions.pop(account.session_key(), None)
        self._unsaved_sessions[account.session_key()] = 0

    def _on_session_retired(self, counter: Counter) -> None:
        if isinstance(counter, Account):
            self._stored_sessions[counter.session_key()] = counter.spent

    def _new_counter(self, limit: Limit, partition: str, now: int) -> Counter:
        counter = super()._new_counter(limit, partition, now)
        if self.reservations and not partition and isinstance(counter, Account):
            self._late_accounts[owner_of(limit.rule)].append(counter)
            self._last_late_account_at = now
        return counter

    def _begin_day(self, day: int) -> None:
        super()._begin_day(day)
        for accounts in self._late_accounts.values():
            accounts[:] = [account for account in accounts if self._counters.get(account.limit) is account]
        for session_key in list(self._stored_sessions):
            _, _, end_day = session_key
            if end_day <= day:
                del self._stored_sessions[session_key]
        # A call in flight settles into the day that admitted it.
        first_needed = earliest_open_day(day)
        for reservation in self.reservations:
            admitted_on, _, _, _ = reservation.usage_key
            first_needed = min(first_needed, admitted_on)
        self.daily_usage.forget_before(first_needed)
