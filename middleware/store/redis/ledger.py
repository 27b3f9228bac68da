"""This replica's side of the ledger: its reservations, and the next batch for Redis. It does no I/O.

Redis decides every admission, and the counters here only mirror what it last said. A call's spend is in
the same batch as the release of its reservation, or in an earlier one, so no budget ever misses both.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from middleware.clock import DAY, Clock
from middleware.context import ModelCall
from middleware.limits.counter_set import CounterSet
from middleware.limits.counters import Counter
from middleware.limits.daily_usage import NOTHING_USED, UsageKey, measures
from middleware.limits.plan import Plan
from middleware.limits.reservation import Reservation
from middleware.store.base import AdmissionMode, unavailable
from middleware.store.redis.changes import (
    MAX_IN_PART,
    NOTHING_EXPECTED,
    Expected,
    LeaseChanges,
    RateChanges,
    Spend,
)
from middleware.store.redis.specs import mirror, spec_of, update_amount
from middleware.usage import Usage

_NOT_TAKEN = 0
"""As `taken_at`: Redis's buckets don't have the reservation, so they are charged only what the call uses."""
_ADD = 1
_REMOVE = -1


class Verdicts(NamedTuple):
    """Redis's answer to a batch."""

    now: int
    """Redis's clock, in milliseconds."""
    full: list[list[int]]
    """For each call, the positions in its plan of the counters that had no room."""
    readings: list[list[float]]
    """For each plan, where its counters stand after the batch."""


class LeasedReservation(Reservation):
    """A reservation that is part of this replica's lease. Its `taken_at` is in Redis's milliseconds."""

    __slots__ = ("_ledger", "declared")

    def __init__(self, call: ModelCall, day: int, plan: Plan, ledger: "ReplicaLedger") -> None:
        super().__init__(call, day, plan, _NOT_TAKEN, ledger.clock)
        self._ledger = ledger
        self.declared = self._declare()
        """What Redis is told to assume of the call. The same is taken out of the lease when it ends."""

    def correct(self, prompt: Usage) -> None:
        self._ledger.correct(self, prompt)

    def redeclare(self) -> None:
        self.declared = self._declare()

    def _declare(self) -> Expected:
        if not self.call.booked:
            return NOTHING_EXPECTED
        usage, cost = self.expected()
        held_tokens, held_cost = self.held(usage, cost)
        return (
            1,
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
            cost,
            held_tokens,
            held_cost,
        )


class AdmissionRequest(Struct):
    """A call that asks to be admitted. Its future is done early if it leaves, or if Redis goes down."""

    reservation: LeasedReservation
    mode: AdmissionMode
    admission: asyncio.Future[Reservation]


class Batch:
    """What one round trip carries: the changes since the last, and the calls that ask to be admitted."""

    def __init__(self) -> None:
        self.spend = Spend()
        self.lease = LeaseChanges()
        self.rates = RateChanges()
        self.requests: list[AdmissionRequest] = []
        self.watchers: list[asyncio.Future[None]] = []
        """Each waits for this batch to be applied, or given up on."""
        self.plans: dict[tuple[Plan, UsageKey], int] = {}
        """The plans that were sent, each once, and their numbers. Lua counts from 1."""

    def encode_requests(self) -> tuple[list[object], list[object]]:
        """Drops the requests that are over, and returns the plans and the calls as the script takes them."""
        self.requests = [request for request in self.requests if not request.admission.done()]
        plans = self.plans
        calls: list[object] = []
        for request in self.requests:
            reservation = request.reservation
            plan_number = plans.setdefault((reservation.plan, reservation.usage_key), len(plans) + 1)
            calls.append((plan_number, reservation.sizes, reservation.declared, request.mode))
        return [(spec_of(plan).packed, usage_key) for plan, usage_key in plans], calls

    def release_watchers(self) -> None:
        for watcher in self.watchers:
            if not watcher.done():
                watcher.set_result(None)
        self.watchers.clear()


class ReplicaLedger(CounterSet):
    """Gathers all that happens into `batch`, and calls `on_change` when that is worth sending."""

    def __init__(self, clock: Clock, on_change: Callable[[], None]) -> None:
        super().__init__(clock)
        self.batch = Batch()
        self._reservations: dict[LeasedReservation, None] = {}
        """Those of the calls in flight, as an ordered set."""
        self._on_change = on_change

    # Admitting calls.

    def request(self, call: ModelCall, mode: AdmissionMode, admission: asyncio.Future[Reservation]) -> None:
        """Puts a call in the next batch. `admission` gets the answer."""
        day = self.today()
        plan = self._plans.get(call.claims) or self._new_plan(call)
        self.batch.requests.append(
            AdmissionRequest(LeasedReservation(call, day, plan, self), mode, admission)
        )
        self._on_change()

    def answer_unchecked(self, call: ModelCall, admission: asyncio.Future[Reservation], refuse: bool) -> None:
        """Answers a call while Redis can't be asked: refuses it, or admits it whatever its limits say."""
        if refuse:
            admission.set_exception(unavailable())
            return
        day = self.today()
        plan = self._plans.get(call.claims) or self._new_plan(call)
        reservation = LeasedReservation(call, day, plan, self)
        self._reservations[reservation] = None
        self._change_lease(reservation, _ADD)
        for bucket in spec_of(plan).call_buckets:
            self.batch.rates.resize(bucket, reserved=0, size=1, taken_at=_NOT_TAKEN)
        admission.set_result(reservation)

    def apply_verdicts(self, batch: Batch, verdicts: Verdicts) -> None:
        """Acts on Redis's answer to a batch. Redis has put the calls that it admitted in the lease."""
        now = self.clock.now()
        for (plan, _), readings in zip(batch.plans, verdicts.readings, strict=True):
            mirror(plan.spec.counters, readings, now)
        for request, full_positions in zip(batch.requests, verdicts.full, strict=True):
            reservation = request.reservation
            admission = request.admission
            if full_positions:
                counters = reservation.plan.spec.counters
                refusal = reservation.refusal([counters[position] for position in full_positions], now)
                if refusal is not None:
                    if not admission.done():
                        admission.set_exception(refusal)
                    continue
            reservation.taken_at = verdicts.now
            self._reservations[reservation] = None
            if admission.done():  # it has left, or was answered without Redis
                self.withdraw(reservation)
            else:
                admission.set_result(reservation)
        batch.release_watchers()

    # Correcting calls, and ending them.

    def correct(self, reservation: LeasedReservation, prompt: Usage) -> None:
        """Reserves the provider's count of the prompt in place of the estimate."""
        self._change_lease(reservation, _REMOVE)
        old_sizes = reservation.resize(prompt)
        reservation.redeclare()
        self._change_lease(reservation, _ADD)
        if reservation.taken_at != _NOT_TAKEN:
            buckets = reservation.plan.spec.token_buckets
            # The sizes go on with those of the accounts, which the lease has.
            for bucket, old_size, size in zip(buckets, old_sizes, reservation.sizes, strict=False):
                self.batch.rates.resize(bucket, old_size, size, reservation.taken_at)
        self._on_change()

    def settle(self, reservation: LeasedReservation) -> None:
        """Replaces what the call reserved with what it used, and records that."""
        usage_key, usage, cost, estimated_cost = reservation.charge()
        used = measures(usage, cost)
        self._end(reservation, used)
        spend = self.batch.spend
        spend.record(usage_key, usage, cost, estimated_cost)
        for session_key, measure in reservation.plan.spec.sessions.items():
            spend.record_session(session_key, used[measure])

    def settle_rates(self, reservation: LeasedReservation) -> None:
        """Settles a call that counts only towards rates. No usage is recorded."""
        self._end(reservation, measures(reservation.call.usage, 0))

    def withdraw(self, reservation: LeasedReservation) -> None:
        """Gives back all that a call took, because it never ran."""
        self._end(reservation, NOTHING_USED)
        if reservation.taken_at != _NOT_TAKEN:
            for bucket in reservation.plan.spec.call_buckets:
                self.batch.rates.resize(bucket, reserved=1, size=0, taken_at=reservation.taken_at)

    def _end(self, reservation: LeasedReservation, used: Sequence[int]) -> None:
        """Takes a reservation out of the lease, and corrects its token buckets to what it `used`."""
        del self._reservations[reservation]
        self._change_lease(reservation, _REMOVE)
        plan = reservation.plan
        rates = self.batch.rates
        taken_at = reservation.taken_at
        buckets = zip(plan.token_buckets, plan.spec.token_buckets, reservation.sizes, strict=False)
        for mirrored, bucket, reserved in buckets:
            taken = 0 if taken_at == _NOT_TAKEN else reserved
            size = used[mirrored.measure]
            rates.resize(bucket, taken, size, taken_at)
            mirrored.level += (taken - size) * DAY  # for this reply's headers
        self._on_change()

    def _change_lease(self, reservation: LeasedReservation, sign: int) -> None:
        plan = spec_of(reservation.plan)
        self.batch.lease.change(sign, reservation.usage_key, plan, reservation.sizes, reservation.declared)

    def _set_amount(self, counter: Counter, amount: int, now: int) -> None:
        super()._set_amount(counter, amount, now)
        update_amount(counter)

    # For the batcher.

    def take_batch(self) -> Batch:
        """Hands over the batch whole, so that no reservation is released before its spend is in Redis."""
        batch = self.batch
        self.batch = Batch()
        return batch

    def take_part_of_backlog(self) -> Batch | None:
        """After an outage, hands over some of the spend and the rates. None once what is left is small."""
        if len(self.batch.spend) + len(self.batch.rates) <= MAX_IN_PART:
            return None
        part = Batch()
        part.spend = self.batch.spend.take_part()
        part.rates = self.batch.rates.take_part()
        return part

    def take_back(self, batch: Batch) -> None:
        """Takes back a batch that never ran. Its lease changes are dropped, since `restate_lease` follows."""
        self.batch.spend.merge(batch.spend)
        self.batch.rates.merge(batch.rates)
        self.batch.requests[:0] = batch.requests
        self.batch.watchers += batch.watchers

    def age_backlog(self, milliseconds: int) -> None:
        """Keeps the batch small while an outage goes on for so much longer."""
        self.batch.lease = LeaseChanges()  # it will be restated
        self.batch.rates.age(milliseconds)

    def restate_lease(self) -> None:
        """Puts all the open reservations in the next batch, in place of changes to them."""
        self.batch.lease = LeaseChanges()
        for reservation in self._reservations:
            self._change_lease(reservation, _ADD)

    def forget_takes(self) -> None:
        """Notes that Redis has lost the buckets that the open reservations were taken from."""
        self.batch.rates.refunds.clear()
        for reservation in self._reservations:
            reservation.taken_at = _NOT_TAKEN
