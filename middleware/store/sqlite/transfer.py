"""Exports the embedded store's file, and imports into it."""

import sqlite3
from collections.abc import AsyncIterator, Sequence
from functools import partial
from operator import add
from typing import Any

import msgspec

from middleware.limits.counters import SessionEntry
from middleware.limits.daily_usage import Entry, Totals
from middleware.limits.periods import date_of, day_of
from middleware.store.sqlite.database import Database
from middleware.store.transfer import ObjectRecord, Record, SessionRecord, Shares, UsageRecord, shares_of

_PAGE = 1_000
_encode = msgspec.json.encode
_ORDERS = {
    "usage": "day, team, key, model",
    "session_spend": "end_day, budget, holder",
    "owners": "object, team, provider",
}


def ledger_id(connection: sqlite3.Connection) -> str:
    return str(connection.execute("SELECT id FROM ledger").fetchone()[0])


async def export(database: Database) -> AsyncIterator[list[Record]]:
    """A page at a time, so that saving goes on in between."""
    for table in _ORDERS:
        records, last = await database.run(partial(_page, table, ()))
        while records:
            yield records
            records, last = await database.run(partial(_page, table, last))


def take_in(
    source: str, records: Sequence[Record], connection: sqlite3.Connection
) -> tuple[dict[Entry, Totals], dict[SessionEntry, int]]:
    """Returns what was added."""
    usage: dict[Entry, Totals] = {}
    sessions: dict[SessionEntry, int] = {}
    own = ledger_id(connection)
    for record in records:
        if isinstance(record, ObjectRecord):
            row = (record.id, record.team, record.provider, day_of(record.day))
            connection.execute("INSERT OR IGNORE INTO owners VALUES (?, ?, ?, ?)", row)
        elif isinstance(record, UsageRecord):
            added = Totals(*_add(connection, record, source, own))
            usage[record.entry] = Totals.sum((usage.get(record.entry, Totals()), added))
        else:
            sessions[record.entry] = sessions.get(record.entry, 0) + _add(connection, record, source, own)[0]
    return usage, sessions


def _add(
    connection: sqlite3.Connection, record: UsageRecord | SessionRecord, source: str, own: str
) -> list[int]:
    entry, nothing = record.entry, [0] * len(record.amounts)
    table, where = "usage", "(day, team, key, model) = (?, ?, ?, ?)"
    if isinstance(record, SessionRecord):
        table, where = "session_spend", "(budget, holder, end_day) = (?, ?, ?)"
    row = connection.execute(f"SELECT * FROM {table} WHERE {where}", entry).fetchone()
    present = row[len(entry) :] if row else nothing
    shares, added = shares_of(present, _imported(connection, entry), own), nothing
    for origin, amounts in shares_of(record.amounts, record.imported, source).items():
        before = shares.get(origin, nothing)
        shares[origin] = list(map(max, amounts, before))
        added = [sum_ + now - was for sum_, now, was in zip(added, shares[origin], before, strict=True)]
    del shares[own]
    if shares:
        connection.execute("INSERT OR REPLACE INTO imports VALUES (?, ?, ?)", (*_key(entry), _encode(shares)))
    values = (*entry, *map(add, present, added))
    connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(values))})", values)
    return added


def _page(
    table: str, after: Sequence[Any], connection: sqlite3.Connection
) -> tuple[list[Record], Sequence[Any]]:
    """Some records, and the key of the last."""
    order = _ORDERS[table]
    width = order.count(",") + 1
    where = f"WHERE ({order}) > ({', '.join('?' * width)})" if after else ""
    query = f"SELECT {order}, * FROM {table} {where} ORDER BY {order} LIMIT {_PAGE}"
    rows = connection.execute(query, after).fetchall()
    return [_record(table, row[width:], connection) for row in rows], rows[-1][:width] if rows else ()


def _record(table: str, row: Any, connection: sqlite3.Connection) -> Record:
    if table == "usage":
        return UsageRecord.of(row[:4], Totals(*row[4:]), _imported(connection, row[:4]))
    if table == "session_spend":
        return SessionRecord.of(row[:3], row[3], _imported(connection, row[:3]))
    return ObjectRecord(row[0], row[1], row[2], date_of(row[3]))


def _imported(connection: sqlite3.Connection, entry: Entry | SessionEntry) -> Shares:
    row = connection.execute("SELECT shares FROM imports WHERE (day, entry) = (?, ?)", _key(entry)).fetchone()
    return msgspec.json.decode(row[0], type=Shares) if row else {}


def _key(entry: Entry | SessionEntry) -> tuple[int, bytes]:
    return next(part for part in entry if isinstance(part, int)), _encode(entry)
