"""The store that replicas share, on Redis or Valkey."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

import msgspec

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.context import ModelCall
from middleware.limits.counters import Counter
from middleware.limits.daily_usage import Entry, Totals, measures
from middleware.limits.periods import date_of, day_of, earliest_kept_day, period_of
from middleware.limits.reservation import Reservation
from middleware.limits.rules import Limit
from middleware.store.base import AdmissionMode, Ownership, Payer, Report, Store, StoreError
from middleware.store.redis.address import RedisAddress, parse_redis_url
from middleware.store.redis.batcher import Batcher
from middleware.store.redis.changes import MAX_UNSENT
from middleware.store.redis.client import PATIENCE, TICK_SECONDS, RedisClient, Unfit
from middleware.store.redis.durability import risks
from middleware.store.redis.ledger import ReplicaLedger
from middleware.store.redis.specs import scope_of, show, specs_of
from middleware.store.transfer import ObjectRecord, Record, SessionRecord, UsageRecord, shares_of
from middleware.units import parse_positive_duration
from middleware.usage import format_usd

_CLOSING_SECONDS = 5
_MASTER_CHECK_SECONDS = 0.5
_LAST_DAY = 10**6

log = logging.getLogger("scallion.store")
Item = TypeVar("Item")


class RedisStore(Store):
    """Use it as `async with RedisStore(url) as store`. If Redis can't be reached yet, it keeps trying."""

    ledger: ReplicaLedger
    shared = True

    def __init__(
        self,
        url: str | RedisAddress,
        *,
        lease: str | float = "60s",
        refuse_when_down: bool = True,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        address = parse_redis_url(url) if isinstance(url, str) else url
        self._link = RedisClient(address, f"{{{address.prefix}}}:")
        self._batcher = Batcher(self._link, parse_positive_duration(lease), refuse_when_down, clock)
        self.ledger = self._batcher.ledger
        self.owners = self
        self.refuse_when_down = refuse_when_down

    @property
    def up(self) -> bool:  # type: ignore[override]
        return self._batcher.up

    @property
    def resets(self) -> int:  # type: ignore[override]
        return self._batcher.resets

    async def __aenter__(self) -> Self:
        batcher = self._batcher
        self._tasks = [asyncio.create_task(batcher.run())]
        try:
            await batcher.tried.wait()
            if isinstance(batcher.fault, Unfit):
                raise batcher.fault
            if batcher.up:
                await self._warn_of_risks()
            else:
                log.error("the store is down, and will be used once it answers: %s", batcher.fault)
                self._tasks.append(asyncio.create_task(self._warn_of_risks()))
        except BaseException:
            await self._stop()
            raise
        if self._link.address.kind == "sentinel":
            self._tasks.append(asyncio.create_task(self._follow_the_master()))
        return self

    async def __aexit__(self, *_: object) -> None:
        batcher = self._batcher
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await self._catch_up()
                    while batcher.unsent:
                        await asyncio.sleep(TICK_SECONDS)
        finally:
            await self._stop(leave=batcher.up and not batcher.unsent)
        lost = Totals.sum(totals for spend in batcher.unsent for totals in spend.usage.values())
        if lost.requests:
            cost = format_usd(lost.cost)
            log.error("the store is down at exit, so %d calls (%s) are not booked", lost.requests, cost)

    def request(self, call: ModelCall, mode: AdmissionMode) -> asyncio.Future[Reservation]:
        admission: asyncio.Future[Reservation] = asyncio.get_running_loop().create_future()
        if self._batcher.up:
            self.ledger.request(call, mode, admission)
        else:
            self.ledger.answer_unchecked(call, admission, self.refuse_when_down)
        return admission

    def settle(self, hold: Any) -> asyncio.Future[None] | None:
        self.ledger.settle(hold)
        # The caller's next call may go to another replica, and need the slot or the stored response.
        needed = hold.plan.slots or self.ledger.batch.spend.owners
        return self._batcher.watch() if needed and self._batcher.up else None

    def withdraw(self, hold: Any) -> None:
        self.ledger.withdraw(hold)

    def let_go(self, hold: Any) -> None:
        self.ledger.end(hold, measures(hold.call.usage, 0))

    def record(self, objects: Iterable[str], team: str, provider: str) -> None:
        if len(owners := self.ledger.batch.spend.owners) < MAX_UNSENT:
            owners.update((name, team, provider) for name in objects)

    async def of(self, objects: Collection[str]) -> set[Ownership]:
        recent = {each for spend in self._batcher.unsent for each in spend.owners if each[0] in objects}
        for some in _in_parts(list(objects), 500):
            recent.update(map(tuple, await self._ask("owners", some)))
        return recent

    async def standings(self, limits: Sequence[Limit], holder: str = "") -> list[Counter]:
        await self._catch_up()
        counters = self.ledger.counters(limits, holder)
        specs_of(counters)
        for some in _in_parts(counters, 100):
            show(some, await self._ask("standings", specs_of(some)), self.ledger.clock.now())
        return counters

    async def teams(self) -> list[str]:
        await self._catch_up()
        month = period_of(self.ledger.today(), "month")
        pages = [page async for some in self._scan("pages", month[0], month[-1], "team") for page in some]
        names = sorted({page.split("\n", 2)[2] for page in pages})
        reports = await self.month_to_date([(name, None) for name in names])
        return [name for name, report in zip(names, reports, strict=True) if report.totals.requests]

    async def month_to_date(self, payers: Sequence[Payer]) -> list[Report]:
        await self._catch_up()
        month = period_of(self.ledger.today(), "month")
        held: dict[Payer, list[int]] = defaultdict(lambda: [0, 0])
        for team, key, tokens, cost in await self._ask("held"):
            for payer in ((team, key), (team, None)):
                held[payer][0] += int(tokens)
                held[payer][1] += int(cost)
        reports = []
        for some in _in_parts(payers, 50):
            rows = await self._ask("totals", [scope_of(*payer) for payer in some], month.start, month.stop)
            reports += [Report(_totals(row), *held[payer]) for payer, row in zip(some, rows, strict=True)]
        return reports

    async def usage(self, days: range) -> AsyncIterator[list[tuple[Entry, Totals]]]:
        await self._catch_up()
        pages = {
            page async for some in self._scan("pages", days.start, days.stop - 1, "key") for page in some
        }
        for some in _in_parts(sorted(pages), 50):
            yield [
                (tuple(row[0]), _totals(row[1])) for row in await self._ask("rows", some) if row[0][0] in days
            ]

    async def ledger_id(self) -> str:
        await self._catch_up()
        self._require_up()
        return self._batcher.ledger_id

    async def export(self) -> AsyncIterator[list[Record]]:
        ledger_id, today = await self.ledger_id(), self.ledger.today()
        first = earliest_kept_day(today)
        pages = {page async for some in self._scan("pages", first, _LAST_DAY, "key") for page in some}
        for some in _in_parts(sorted(pages), 50):
            yield [
                UsageRecord.of(tuple(entry), _totals(totals), imported or {})
                for entry, totals, imported in sorted(await self._ask("rows", some))
                if entry[0] >= first
            ]
        async for rows in self._scan("scan", "session_spend"):
            yield [
                SessionRecord.of(tuple(entry), int(spent), imported or {})
                for entry, spent, imported in rows
                if entry[2] > today
            ]
        async for rows in self._scan("scan", "owners"):
            yield [
                ObjectRecord(name, team, provider, date_of(day))
                for name, owners in rows
                for team, provider, day in owners
            ]
        if await self.ledger_id() != ledger_id:
            raise StoreError(f"{self._link.address} lost its ledger during the export")

    async def take_in(self, source: str, records: Sequence[Record]) -> None:
        await self._catch_up()
        for some in _in_parts(records, 200):
            usage, sessions = (
                [
                    (each.entry, shares_of(each.amounts, each.imported, source))
                    for each in some
                    if isinstance(each, kind)
                ]
                for kind in (UsageRecord, SessionRecord)
            )
            owners = [
                (each.id, each.team, each.provider, day_of(each.day))
                for each in some
                if isinstance(each, ObjectRecord)
            ]
            if not await self._ask("take_in", usage, sessions, owners):
                raise StoreError(f"{self._link.address} has just lost its ledger; import again")

    async def _catch_up(self) -> None:
        """So that what is read includes what this replica has done."""
        if self._batcher.up:
            await self._batcher.watch()

    def _require_up(self) -> None:
        if not self._batcher.up:
            raise StoreError(str(self._batcher.fault or "the store is not open"))

    async def _ask(self, operation: str, *arguments: object) -> Any:
        self._require_up()
        return msgspec.msgpack.decode(
            await self._link.in_time(lambda: self._batcher.ask(operation, *arguments))
        )

    async def _scan(self, operation: str, *arguments: object) -> AsyncIterator[list[Any]]:
        cursor, found = await self._ask(operation, *arguments, "0")
        yield found
        while cursor != "0":
            cursor, found = await self._ask(operation, *arguments, cursor)
            yield found

    async def _warn_of_risks(self) -> None:
        while not self._batcher.up:
            await asyncio.sleep(_MASTER_CHECK_SECONDS)
        for risk in risks(await self._link.settings()):
            log.warning("%s could lose the ledger: %s", self._link.address, risk)

    async def _follow_the_master(self) -> None:
        while True:
            await asyncio.sleep(_MASTER_CHECK_SECONDS)
            if await self._link.has_moved():
                self._batcher.interrupt()

    async def _stop(self, leave: bool = False) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        with suppress(TimeoutError, StoreError):
            async with asyncio.timeout(PATIENCE * TICK_SECONDS):
                if leave:
                    await self._batcher.leave()
        await self._link.close()


def _in_parts(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    """A script holds up every replica while it runs."""
    return (items[start : start + size] for start in range(0, len(items), size))


def _totals(row: Sequence[float]) -> Totals:
    return Totals(*map(int, row))
