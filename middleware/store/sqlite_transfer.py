"""Exports the embedded store's file, and imports into it."""

import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from middleware.store.books import Entry, Totals
from middleware.store.counters import SessionEntry
from middleware.store.periods import date_of, day_of
from middleware.store.sqlite import Database
from middleware.store.transfer import ObjectRecord, Record, SessionRecord, UsageRecord

_PAGE = 1_000
_TABLES: list[tuple[str, str, Callable[[Any], Record]]] = [
    ("usage", "day, team, key, model", lambda row: UsageRecord.of(row[:4], Totals(*row[4:]))),
    ("session_spend", "end_day, budget, holder", lambda row: SessionRecord.of(row[:3], row[3])),
    ("owners", "object, team, provider", lambda row: ObjectRecord(row[0], row[1], row[2], date_of(row[3]))),
]


def ledger_id(connection: sqlite3.Connection) -> str:
    return str(connection.execute("SELECT id FROM ledger").fetchone()[0])


async def export(database: Database) -> AsyncIterator[list[Record]]:
    """A page at a time, so that saving goes on in between."""
    for table, order, record in _TABLES:
        width, last = order.count(",") + 1, ()
        while True:
            after = f"WHERE ({order}) > ({', '.join('?' * width)})" if last else ""
            query = f"SELECT {order}, * FROM {table} {after} ORDER BY {order} LIMIT {_PAGE}"
            if not (rows := await database.run(partial(_fetch, query, last))):
                break
            last = rows[-1][:width]
            yield [record(row[width:]) for row in rows]


def take_in(
    source: str, records: Sequence[Record], connection: sqlite3.Connection
) -> tuple[dict[Entry, Totals], dict[SessionEntry, int]]:
    """Returns what was added."""
    usage: dict[Entry, Totals] = {}
    sessions: dict[SessionEntry, int] = {}
    own = source == ledger_id(connection)
    for record in records:
        if isinstance(record, ObjectRecord):
            row = (record.id, record.team, record.provider, day_of(record.day))
            connection.execute("INSERT OR IGNORE INTO owners VALUES (?, ?, ?, ?)", row)
        elif isinstance(record, UsageRecord):
            where = "(day, team, key, model) = (?, ?, ?, ?)"
            added = _add(connection, "usage", where, record, None if own else source, record.entry[0])
            usage[record.entry] = Totals.sum((usage.get(record.entry, Totals()), Totals(*added)))
        else:
            where = "(budget, holder, end_day) = (?, ?, ?)"
            added = _add(connection, "session_spend", where, record, None if own else source, record.entry[2])
            sessions[record.entry] = sessions.get(record.entry, 0) + added[0]
    return usage, sessions


def _add(
    connection: sqlite3.Connection,
    table: str,
    where: str,
    record: UsageRecord | SessionRecord,
    source: str | None,
    day: int,
) -> list[int]:
    """`source` is None for this very ledger, whose rows are then only raised to the record's."""
    entry, nothing = record.entry, [0] * len(record.amounts)
    row = connection.execute(f"SELECT * FROM {table} WHERE {where}", entry).fetchone()
    counted = present = row[len(entry) :] if row else nothing
    if source is not None:
        item = (day, source, msgspec.json.encode(entry))
        query = "SELECT amounts FROM imports WHERE (day, source, entry) = (?, ?, ?)"
        earlier = connection.execute(query, item).fetchone()
        counted = msgspec.json.decode(earlier[0]) if earlier else nothing
        most = msgspec.json.encode(list(map(max, record.amounts, counted)))
        connection.execute("INSERT OR REPLACE INTO imports VALUES (?, ?, ?, ?)", (*item, most))
    added = [max(amount - before, 0) for amount, before in zip(record.amounts, counted, strict=True)]
    values = (*entry, *(one + other for one, other in zip(present, added, strict=True)))
    connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(values))})", values)
    return added


def _fetch(query: str, parameters: Sequence[object], connection: sqlite3.Connection) -> list[Any]:
    return connection.execute(query, parameters).fetchall()
