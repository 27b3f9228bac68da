"""This replica's side of the ledger: its holds, and the next batch for Redis. It does no I/O."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from middleware.clock import DAY, Clock
from middleware.context import ModelCall
from middleware.limits.counter_set import CounterSet
from middleware.limits.counters import Counter
from middleware.limits.daily_usage import Entry, measures
from middleware.limits.plan import Plan
from middleware.limits.reservation import Reservation
from middleware.store.base import AdmissionMode, unavailable
from middleware.store.redis.changes import MOST_A_PART, NONE_EXPECTED, Expected, Holdings, Rates, Spend
from middleware.store.redis.specs import show, spec_of
from middleware.usage import Usage

_NEVER = 0
"""As `taken_at`: the hold is not in Redis's buckets, so they are charged only what the call uses."""


class Verdicts(NamedTuple):
    now: int
    """Redis's clock, in milliseconds."""
    full: list[list[int]]
    """For each call, the places in its plan of the counters that had no room."""
    standings: list[list[float]]


class LeasedReservation(Reservation):
    __slots__ = ("ledger", "declared")
    ledger: "ReplicaLedger"
    declared: Expected

    def correct(self, prompt: Usage) -> None:
        self.ledger.correct(self, prompt)

    def declare(self) -> None:
        if not self.call.booked:
            self.declared = NONE_EXPECTED
            return
        usage, cost = self.expected()
        self.declared = (
            1,
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
            cost,
            *self.held(usage, cost),
        )


class Batch:
    def __init__(self) -> None:
        self.spend = Spend()
        self.holdings = Holdings()
        self.rates = Rates()
        self.calls: list[tuple[LeasedReservation, AdmissionMode, asyncio.Future[Reservation]]] = []
        self.watchers: list[asyncio.Future[None]] = []
        """Each waits for this batch to be applied, or given up on."""
        self.plans: dict[tuple[Plan, Entry], int] = {}

    def admissions(self) -> tuple[list[object], list[object]]:
        """The plans and the calls, as the script takes them."""
        self.calls = [each for each in self.calls if not each[2].done()]
        plans = self.plans
        calls: list[object] = [
            (plans.setdefault((hold.plan, hold.entry), len(plans) + 1), hold.sizes, hold.declared, mode)
            for hold, mode, _ in self.calls
        ]
        return [(spec_of(plan).packed, entry) for plan, entry in plans], calls

    def release_watchers(self) -> None:
        for watcher in self.watchers:
            if not watcher.done():
                watcher.set_result(None)
        self.watchers.clear()


class ReplicaLedger(CounterSet):
    def __init__(self, clock: Clock, on_change: Callable[[], None]) -> None:
        super().__init__(clock)
        self.batch = Batch()
        self._holds: dict[LeasedReservation, None] = {}
        self._on_change = on_change

    def request(self, call: ModelCall, mode: AdmissionMode, admission: asyncio.Future[Reservation]) -> None:
        self.batch.calls.append((self._new_hold(call), mode, admission))
        self._on_change()

    def answer_unchecked(self, call: ModelCall, admission: asyncio.Future[Reservation], refuse: bool) -> None:
        """Redis can't be asked."""
        if refuse:
            admission.set_exception(unavailable())
            return
        hold = self._new_hold(call)
        self._holds[hold] = None
        self._lease(hold, 1)
        for bucket in spec_of(hold.plan).calls:
            self.batch.rates.resize(bucket, 0, 1, _NEVER)
        admission.set_result(hold)

    def hear(self, batch: Batch, verdicts: Verdicts) -> None:
        now = self.clock.now()
        for (plan, _), numbers in zip(batch.plans, verdicts.standings, strict=True):
            show(plan.spec.counters, numbers, now)
        for (hold, _, admission), places in zip(batch.calls, verdicts.full, strict=True):
            if places and (refusal := hold.refusal([hold.plan.spec.counters[at] for at in places], now)):
                if not admission.done():
                    admission.set_exception(refusal)
                continue
            hold.taken_at = verdicts.now
            self._holds[hold] = None
            if admission.done():
                self.withdraw(hold)
            else:
                admission.set_result(hold)
        batch.release_watchers()

    def correct(self, hold: LeasedReservation, prompt: Usage) -> None:
        self._lease(hold, -1)
        held = hold.resize(prompt)
        hold.declare()
        self._lease(hold, 1)
        if hold.taken_at != _NEVER:
            for bucket, before, size in zip(hold.plan.spec.tokens, held, hold.sizes, strict=False):
                self.batch.rates.resize(bucket, before, size, hold.taken_at)
        self._on_change()

    def settle(self, hold: LeasedReservation) -> None:
        entry, usage, cost, estimated_cost = hold.charge()
        used, spend = measures(usage, cost), self.batch.spend
        self.end(hold, used)
        spend.record(entry, usage, cost, estimated_cost)
        for session, measure in hold.plan.spec.sessions.items():
            spend.record_session(session, used[measure])

    def withdraw(self, hold: LeasedReservation) -> None:
        self.end(hold, (0,) * 6)
        if hold.taken_at != _NEVER:
            for bucket in hold.plan.spec.calls:
                self.batch.rates.resize(bucket, 1, 0, hold.taken_at)

    def next_batch(self) -> Batch:
        """Whole, since spend must reach Redis no later than the release of the holds that covered it."""
        batch, self.batch = self.batch, Batch()
        return batch

    def part_of_backlog(self) -> Batch | None:
        """After an outage: some of the spend and the rates, unless what is left is small."""
        if len(self.batch.spend) + len(self.batch.rates) <= MOST_A_PART:
            return None
        part = Batch()
        part.spend, part.rates = self.batch.spend.take_part(), self.batch.rates.take_part()
        return part

    def take_back(self, batch: Batch) -> None:
        """It never ran. Its holdings are left out, since they are about to be restated."""
        self.batch.spend.merge(batch.spend)
        self.batch.rates.merge(batch.rates)
        self.batch.calls[:0] = batch.calls
        self.batch.watchers += batch.watchers

    def restate(self) -> None:
        """Puts all the live holds in the next batch, in place of changes to them."""
        self.batch.holdings = Holdings()
        for hold in self._holds:
            self._lease(hold, 1)

    def forget_takes(self) -> None:
        """The buckets that the live holds were taken from are gone."""
        self.batch.rates.refunds.clear()
        for hold in self._holds:
            hold.taken_at = _NEVER

    def _set_amount(self, counter: Counter, amount: int, now: int) -> None:
        super()._set_amount(counter, amount, now)
        if counter.spec is not None:
            counter.spec = (*counter.spec[:2], float(amount), *counter.spec[3:])

    def _new_hold(self, call: ModelCall) -> LeasedReservation:
        day = self.today()
        hold = LeasedReservation(
            call, day, self._plans.get(call.claims) or self._plan(call), _NEVER, self.clock
        )
        hold.ledger = self
        hold.declare()
        return hold

    def _lease(self, hold: LeasedReservation, sign: int) -> None:
        self.batch.holdings.change(sign, hold.entry, spec_of(hold.plan), hold.sizes, hold.declared)

    def end(self, hold: LeasedReservation, used: Sequence[int]) -> None:
        del self._holds[hold]
        self._lease(hold, -1)
        plan, rates, taken_at = hold.plan, self.batch.rates, hold.taken_at
        for shown, bucket, held in zip(plan.tokens, plan.spec.tokens, hold.sizes, strict=False):
            held, size = 0 if taken_at == _NEVER else held, used[shown.measure]
            rates.resize(bucket, held, size, taken_at)
            shown.level += (held - size) * DAY  # for this reply's headers
        self._on_change()
