"""The store for one process: counters in memory, saved to SQLite four times a second."""

import asyncio
import logging
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import astuple

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.context import ModelCall
from middleware.errors import Refusal
from middleware.limits.counters import Counter, SessionEntry
from middleware.limits.daily_usage import Entry, Totals, measures
from middleware.limits.ledger import Ledger
from middleware.limits.periods import earliest_kept_day, earliest_open_day, period_of
from middleware.limits.reservation import Reservation
from middleware.limits.rules import Limit
from middleware.store.base import AdmissionMode, Payer, Report, Store, unavailable
from middleware.store.sqlite import transfer as sqlite_transfer
from middleware.store.sqlite.database import Database
from middleware.store.sqlite.owners import FileOwners, save_owners
from middleware.store.transfer import Record
from middleware.usage import Usage

_SAVE_EVERY_SECONDS = 0.25

log = logging.getLogger("scallion.store")


class _OpenCall(msgspec.Struct):
    """What to charge for a call in flight if the process dies. Part of the stored format."""

    entry: Entry
    usage: Usage
    cost: int
    sessions: list[tuple[SessionEntry, int]]


class EmbeddedStore(Store):
    """Without a path it keeps nothing. With one, use it as `async with EmbeddedStore(path) as store`."""

    ledger: Ledger
    owners: FileOwners
    shared = False

    def __init__(
        self,
        path: str | PathLike[str] | None = None,
        *,
        refuse_when_down: bool = True,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.database = Database(None if path is None else Path(path))
        self.ledger = Ledger(clock)
        self.owners = FileOwners(self.database)
        self.up = path is None
        self.refuse_when_down = refuse_when_down
        self._saved_holds: dict[tuple[Reservation, Usage | None], int] = {}
        """With its prompt, since a hold that is corrected must be saved again."""
        self._hold_ids = count()
        self._closing = asyncio.Event()
        self._saving = asyncio.Lock()

    async def __aenter__(self) -> Self:
        try:
            await self.database.run(self._load)
        except BaseException:
            await self.database.close()
            raise
        self.up = True
        self._saver = asyncio.create_task(self._save_until_closed())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set()
        try:
            await self._saver
            await self._save()
        finally:
            self.up = False
            await self.database.close()

    def request(self, call: ModelCall, mode: AdmissionMode) -> asyncio.Future[Reservation]:
        admission: asyncio.Future[Reservation] = asyncio.get_running_loop().create_future()
        try:
            if not self.up and self.refuse_when_down:
                raise unavailable()
            admission.set_result(self.ledger.admit(call))
        except Refusal as refusal:
            admission.set_exception(refusal.with_traceback(None))
        return admission

    def settle(self, hold: Reservation) -> None:
        self.ledger.settle(hold)

    def withdraw(self, hold: Reservation) -> None:
        self.ledger.withdraw(hold)

    def let_go(self, hold: Reservation) -> None:
        del self.ledger.holds[hold]
        hold.plan.settle(hold.sizes, measures(hold.call.usage, 0), hold.taken_at, self.ledger.clock.now())

    async def standings(self, limits: Sequence[Limit], holder: str = "") -> list[Counter]:
        return self.ledger.counters(limits, holder)

    async def teams(self) -> list[str]:
        return self.ledger.books.teams()

    async def month_to_date(self, payers: Sequence[Payer]) -> list[Report]:
        month, holds = period_of(self.ledger.today(), "month"), defaultdict(list)
        for hold in self.ledger.holds:
            holds[hold.entry[1]].append(hold)
        reports = []
        for team, key in payers:
            held = [hold.held(*hold.expected()) for hold in holds[team] if key in (None, hold.entry[2])]
            totals = self.ledger.books.totals(month, team, key)
            reports.append(Report(totals, sum(each[0] for each in held), sum(each[1] for each in held)))
        return reports

    async def usage(self, days: range) -> AsyncIterator[list[tuple[Entry, Totals]]]:
        def read(day: int, connection: sqlite3.Connection) -> list[tuple[Entry, Totals]]:
            return [
                (row[:4], Totals(*row[4:]))
                for row in connection.execute("SELECT * FROM usage WHERE day = ?", (day,))
            ]

        await asyncio.shield(self._save())
        for day in days:
            yield await self.database.run(partial(read, day))

    async def ledger_id(self) -> str:
        return await self.database.run(sqlite_transfer.ledger_id)

    async def export(self) -> AsyncIterator[list[Record]]:
        await asyncio.shield(self._save())
        async for page in sqlite_transfer.export(self.database):
            yield page

    async def take_in(self, source: str, records: Sequence[Record]) -> None:
        async def in_file_and_in_memory() -> None:
            async with self._saving:
                await self._write_changes()
                added = await self.database.run(partial(sqlite_transfer.take_in, source, records))
                self.ledger.take_in(*added)

        self.ledger.today()
        await asyncio.shield(in_file_and_in_memory())

    def _load(self, connection: sqlite3.Connection) -> None:
        """Runs on the store's thread, before any call is admitted."""
        ledger, today = self.ledger, self.ledger.today()
        stored = connection.execute("SELECT expected FROM open_calls").fetchall()
        cut_off = [msgspec.json.decode(expected, type=_OpenCall) for (expected,) in stored]
        first_day = min([earliest_open_day(today), *(call.entry[0] for call in cut_off)])
        for row in connection.execute("SELECT * FROM usage WHERE day >= ?", (first_day,)):
            ledger.books.load(row[:4], Totals(*row[4:]))
        for row in connection.execute("SELECT * FROM session_spend WHERE end_day > ?", (today,)):
            ledger.loaded_sessions[row[:3]] = row[3]
        for call in cut_off:
            ledger.books.record(call.entry, call.usage, call.cost, call.cost)
            for session, amount in call.sessions:
                ledger.loaded_sessions[session] = ledger.loaded_sessions.get(session, 0) + amount
                ledger.unsaved_sessions[session] = ledger.loaded_sessions[session]
        _save_spend(connection, _usage_rows(ledger.books.unsaved), ledger.unsaved_sessions, today)
        connection.execute("DELETE FROM open_calls")
        if cut_off:
            log.warning("%d calls were in flight at the last stop, and are charged by estimate", len(cut_off))

    async def _save_until_closed(self) -> None:
        while not self._closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _SAVE_EVERY_SECONDS)
            try:
                await self._save()
            except Exception as error:
                if self.up:
                    log.error("spend can't be saved, and is kept in memory until it can: %s", error)
                self.up = False
            else:
                if not self.up:
                    log.warning("spend is being saved again")
                self.up = True

    async def _save(self) -> None:
        async with self._saving:
            await self._write_changes()

    async def _write_changes(self) -> None:
        ledger, books, owners = self.ledger, self.ledger.books, self.owners
        live = {(hold, hold.prompt) for hold in ledger.holds if hold.call.booked}
        began = {hold: next(self._hold_ids) for hold in live if hold not in self._saved_holds}
        ended = {hold: number for hold, number in self._saved_holds.items() if hold not in live}
        if self.up and not (books.unsaved or ledger.unsaved_sessions or owners.unsaved or began or ended):
            return
        usage, books.unsaved = books.unsaved, {}
        sessions, ledger.unsaved_sessions = ledger.unsaved_sessions, {}
        objects, owners.unsaved = owners.unsaved, {}
        usage_rows, today = _usage_rows(usage), ledger.today()
        open_rows = [(number, _describe(hold)) for (hold, _), number in began.items()]

        def write(connection: sqlite3.Connection) -> None:
            _save_spend(connection, usage_rows, sessions, today)
            save_owners(connection, objects.values(), today)
            connection.executemany("INSERT INTO open_calls VALUES (?, ?)", open_rows)
            connection.executemany("DELETE FROM open_calls WHERE id = ?", [(n,) for n in ended.values()])

        try:
            await self.database.run(write)
        except Exception:
            books.unsaved = usage | books.unsaved
            ledger.unsaved_sessions = sessions | ledger.unsaved_sessions
            for name, ownerships in objects.items():
                owners.unsaved.setdefault(name, set()).update(ownerships)
            raise
        self._saved_holds.update(began)
        for hold in ended:
            del self._saved_holds[hold]


def _describe(hold: Reservation) -> bytes:
    usage, cost = hold.expected()
    used = measures(usage, cost)
    sessions = {account.session_entry(): used[account.measure] for account in hold.plan.session_accounts()}
    return msgspec.json.encode(_OpenCall(hold.entry, usage, cost, list(sessions.items())))


def _usage_rows(usage: dict[Entry, Totals]) -> list[tuple[object, ...]]:
    return [(*entry, *astuple(totals)) for entry, totals in usage.items()]


def _save_spend(
    connection: sqlite3.Connection,
    usage_rows: list[tuple[object, ...]],
    sessions: dict[SessionEntry, int],
    today: int,
) -> None:
    """Rows hold totals, not increments, so writing one twice does no harm."""
    connection.executemany(
        "INSERT OR REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", usage_rows
    )
    connection.executemany(
        "INSERT OR REPLACE INTO session_spend VALUES (?, ?, ?, ?)",
        [(*entry, spent) for entry, spent in sessions.items() if spent],
    )
    connection.executemany(
        "DELETE FROM session_spend WHERE budget = ? AND holder = ? AND end_day = ?",
        [entry for entry, spent in sessions.items() if not spent],
    )
    connection.execute("DELETE FROM session_spend WHERE end_day <= ?", (today,))
    for table in ("usage", "imports"):
        connection.execute(f"DELETE FROM {table} WHERE day < ?", (earliest_kept_day(today),))
