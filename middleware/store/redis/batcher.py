"""Carries one replica's batches to Redis, one at a time and each exactly once, and rides out faults.

Batches are numbered, and Redis applies only the one that it expects next. After any fault the replica
joins again, which tells it the last batch that Redis has. It sends again the spend of those after that,
even of ones that a master acknowledged before it failed over, and restates all of its holds.
"""

import asyncio
import logging
import secrets
from collections import deque
from itertools import count
from typing import Any, NamedTuple

import msgspec

from middleware.clock import SECOND, SYSTEM_CLOCK, Clock
from middleware.limits.periods import earliest_kept_day
from middleware.store.base import StoreError
from middleware.store.redis.changes import Holdings, Spend
from middleware.store.redis.client import LEDGER, PATIENCE, TICK_SECONDS, RedisClient, script_of
from middleware.store.redis.ledger import Batch, ReplicaLedger, Verdicts
from middleware.store.redis.specs import pack

# In ticks.
_WATCHER_PATIENCE = 3
_REJOIN_PATIENCE = 100
_HEARTBEAT = 10
_RETRY_SECONDS = 0.2
_JOURNAL_SECONDS, _JOURNAL_BATCHES = 60, 50_000
_MILLISECOND = SECOND // 1000

log = logging.getLogger("scallion.store")
_verdicts = msgspec.msgpack.Decoder(Verdicts | bool)


class _Joined(NamedTuple):
    now: int
    ledger_id: str
    applied: int
    verdicts: Any


class Batcher:
    def __init__(self, link: RedisClient, lease: float, refuse_when_down: bool, clock: Clock) -> None:
        self.ledger = ReplicaLedger(clock, self._want)
        self.up = False
        self.fault: Exception | None = None
        self.tried = asyncio.Event()
        """Set once the first attempt to join has ended, either way."""
        self.ledger_id = ""
        self.resets = 0
        self._link = link
        self._script = script_of(*LEDGER)
        self._clock = clock
        self._lease = max(round(lease * 1000), 1)
        self._heartbeat = max(1, min(_HEARTBEAT, int(lease / 4 / TICK_SECONDS)))
        self._refuse = refuse_when_down
        self._replica = secrets.token_hex(8)
        self._numbers = count(1)
        self._sent: tuple[int, Batch] | None = None
        self._journal: deque[tuple[int, int, bytes]] = deque()
        """Of batches that were acknowledged: the number, the tick and the packed spend."""
        self._unjournalled = 0
        """The last batch with spend that has left the journal."""
        self._wanted = asyncio.Event()
        self._ticks = 0
        self._wanted_at: int | None = None
        self._sent_at: int | None = None
        """When the first thing in the exchange under way began to wait."""
        self._deadline: asyncio.Timeout | None = None
        self._sweep_due = True
        self._sweep_from = 0
        self._aged_at = clock.now() // _MILLISECOND

    async def ask(self, operation: str, *arguments: object) -> bytes:
        now = "" if self._clock is SYSTEM_CLOCK else self._clock.wall() // _MILLISECOND
        answer: bytes = await self._link.run(self._script, operation, now, pack(arguments))
        return answer

    def watch(self) -> asyncio.Future[None]:
        """Done when all that has happened so far is in Redis, or when that takes too long."""
        watcher = asyncio.get_running_loop().create_future()
        self.ledger.batch.watchers.append(watcher)
        self._want()
        return watcher

    @property
    def unsent(self) -> list[Spend]:
        parts = [self.ledger.batch.spend, *([self._sent[1].spend] if self._sent else [])]
        return [spend for spend in parts if spend]

    async def run(self) -> None:
        self._tick()
        try:
            while True:
                served = await self._serve_until_fault()
                self._sent_at = self._sent_at if self.up else None
                await self._link.disconnect()
                # A connection that was closed while idle is no outage, so a first fault gets a second try.
                if not (self.up and served):
                    self._go_down()
                    await self._wait_out()
        finally:
            self._ticker.cancel()
            self.up = False
            self._answer_unchecked()

    def interrupt(self) -> None:
        """Gives up on the connection, and joins again."""
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def leave(self) -> None:
        """Never retried, and only when all is acknowledged: Redis forgets which batches it has seen."""
        await self.ask("leave", self._replica)

    async def _serve_until_fault(self) -> bool:
        """Whether it got as far as serving."""
        served = False
        try:
            async with asyncio.timeout(None) as self._deadline:
                await self._join()
                while (part := self.ledger.part_of_backlog()) is not None:
                    await self._exchange(part)
                self.ledger.restate()
                await self._exchange(self.ledger.next_batch(), restate=True)
                while not self.up:
                    began = self._ticks
                    await self._exchange(self.ledger.next_batch())
                    if self._ticks - began > PATIENCE // 2:
                        await asyncio.sleep(_RETRY_SECONDS)
                        self.fault = self.fault or StoreError(f"{self._link.address} is too slow")
                        self.tried.set()
                    else:
                        self._come_up()
                served = True
                while True:
                    await self._wanted.wait()
                    await self._exchange(self.ledger.next_batch())
        except TimeoutError:
            self.fault = StoreError(f"{self._link.address} doesn't answer in time")
        except Exception as error:
            self.fault = error
        finally:
            self._deadline = None
        return served

    async def _join(self) -> None:
        self._sent_at = self._ticks if self._sent_at is None else self._sent_at
        new_id = secrets.token_hex(16)
        answer = await self.ask("join", self._replica, next(self._numbers), self._lease, new_id)
        joined = msgspec.msgpack.decode(answer, type=_Joined)
        self._set_clock(joined.now)
        if self._sent is not None:
            (number, batch), self._sent = self._sent, None
            if number == joined.applied:
                self._acknowledge(
                    number, batch, pack(batch.spend), msgspec.convert(joined.verdicts, Verdicts)
                )
            else:
                self.ledger.take_back(batch)
        if not self.ledger_id:
            if joined.ledger_id == new_id:
                log.warning("%s had no ledger, so one was begun: all budgets are unspent", self._link.address)
        elif joined.ledger_id != self.ledger_id:
            self._report_loss("came back EMPTY")
            self._journal.clear()
            self.ledger.forget_takes()
        elif joined.applied < self._unjournalled:
            self._report_loss("came back with an OLD copy of the ledger")
        self.ledger_id = joined.ledger_id
        self._unjournalled = min(self._unjournalled, joined.applied)
        while self._journal and self._journal[-1][0] > joined.applied:
            self.ledger.batch.spend.merge(msgspec.msgpack.decode(self._journal.pop()[2], type=Spend))

    async def _exchange(self, batch: Batch, restate: bool = False) -> None:
        self._sent = (number := next(self._numbers)), batch
        if self._sent_at is None:
            self._sent_at = self._wanted_at if self.up and self._wanted_at is not None else self._ticks
        self._wanted.clear()
        self._wanted_at = None
        sweep: int | bool = False
        if self._sweep_due and self.up and self._clock.now() >= self._sweep_from:
            sweep, self._sweep_due = earliest_kept_day(self.ledger.today()), False
        spend = pack(batch.spend)
        head = (self._replica, number, self._lease, restate, sweep)
        answer = await self.ask(
            "exchange", *head, msgspec.Raw(spend), batch.holdings, batch.rates, *batch.admissions()
        )
        if isinstance(verdicts := _verdicts.decode(answer), bool):
            raise StoreError(f"{self._link.address} has lost track of this replica")
        self._sent = self._sent_at = None
        if sweep:
            self._set_clock(verdicts.now)
        self._acknowledge(number, batch, spend, verdicts)

    def _acknowledge(self, number: int, batch: Batch, spend: bytes, verdicts: Verdicts) -> None:
        if batch.spend:
            journal, oldest = self._journal, self._ticks - _JOURNAL_SECONDS / TICK_SECONDS
            journal.append((number, self._ticks, spend))
            while len(journal) > _JOURNAL_BATCHES or journal[0][1] < oldest:
                self._unjournalled = journal.popleft()[0]
        self.ledger.hear(batch, verdicts)

    def _want(self) -> None:
        if self._wanted_at is None:
            self._wanted_at = self._ticks
            self._wanted.set()

    def _tick(self) -> None:
        self._ticker = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        self._ticks += 1
        if self._ticks % self._heartbeat == 0:
            self._sweep_due = True
            self._want()
        waited = 0 if self._sent_at is None else self._ticks - self._sent_at
        if waited > _WATCHER_PATIENCE:
            for batch in self._batches():
                batch.release_watchers()
        if waited >= (PATIENCE if self.up else _REJOIN_PATIENCE):
            self.fault = StoreError(f"{self._link.address} doesn't answer in time")
            self._go_down()
            self.interrupt()

    def _batches(self) -> list[Batch]:
        return [self._sent[1], self.ledger.batch] if self._sent else [self.ledger.batch]

    def _come_up(self) -> None:
        if self.tried.is_set():
            log.warning("%s is back, and the usage from its absence is being settled", self._link.address)
        # The other replicas' leases may have run on while none could renew them.
        grace = 3 * SECOND if self.tried.is_set() else SECOND
        self._sweep_from = self._clock.now() + min(self._lease * _MILLISECOND, grace)
        self.up, self.fault = True, None
        self.tried.set()

    def _go_down(self) -> None:
        if self.up:
            policy = "refused" if self._refuse else "let through unchecked"
            log.error("the store is down, and calls are %s until it is back: %s", policy, self.fault)
            self._aged_at = self._clock.now() // _MILLISECOND
        self.up, self._sent_at = False, None
        self.tried.set()
        self._answer_unchecked()

    def _answer_unchecked(self) -> None:
        for batch in self._batches():
            batch.release_watchers()
            for hold, _, admission in batch.calls:
                if not admission.done():
                    self.ledger.answer_unchecked(hold.call, admission, self._refuse)

    async def _wait_out(self) -> None:
        await asyncio.sleep(_RETRY_SECONDS)
        now = self._clock.now() // _MILLISECOND
        self.ledger.batch.holdings = Holdings()  # they will be restated
        self.ledger.batch.rates.age(now - self._aged_at)
        self._aged_at = now

    def _set_clock(self, redis_milliseconds: int) -> None:
        if self._clock is SYSTEM_CLOCK:
            self.ledger.clock_error = redis_milliseconds * _MILLISECOND - self._clock.wall()

    def _report_loss(self, what: str) -> None:
        self.resets += 1
        log.critical(
            "%s %s: budgets have FORGOTTEN spend. Restore it with `scallion usage --import`",
            self._link.address,
            what,
        )
