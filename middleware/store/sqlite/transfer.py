"""Exports the embedded store's ledger, and imports into it.

The table `imports` has, for each row of spend, how much of it came from which other ledger. An import
raises each origin's part to what the record says and never lowers it, so it can be repeated.
"""

import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from middleware.limits.counters import SessionKey
from middleware.limits.daily_usage import Totals, UsageKey
from middleware.limits.ledger import SpendRows
from middleware.limits.periods import date_of, day_of
from middleware.store.sqlite.database import Database
from middleware.store.sqlite.spend import parse_usage_row
from middleware.store.transfer import ByOrigin, ObjectRecord, Record, SessionRecord, UsageRecord, by_origin

_PAGE_ROWS = 1_000


def read_ledger_id(connection: sqlite3.Connection) -> str:
    (ledger_id,) = connection.execute("SELECT id FROM ledger").fetchone()
    return str(ledger_id)


# Export.


def _usage_record(row: Any, connection: sqlite3.Connection) -> Record:
    usage_key, totals = parse_usage_row(row)
    return UsageRecord.of(usage_key, totals, _read_imported(connection, usage_key))


def _session_record(row: Any, connection: sqlite3.Connection) -> Record:
    budget, partition, end_day, spent = row
    session_key = (budget, partition, end_day)
    return SessionRecord.of(session_key, spent, _read_imported(connection, session_key))


def _object_record(row: Any, connection: sqlite3.Connection) -> Record:
    name, team, provider, day = row
    return ObjectRecord(id=name, team=team, provider=provider, day=date_of(day))


class _Table(NamedTuple):
    name: str
    order: tuple[str, ...]
    """The columns of a unique index, by which it is paged."""
    to_record: Callable[[Any, sqlite3.Connection], Record]


_EXPORTED = (
    _Table("usage", ("day", "team", "key", "model"), _usage_record),
    _Table("session_spend", ("end_day", "budget", "holder"), _session_record),
    _Table("owners", ("object", "team", "provider"), _object_record),
)


async def export_records(database: Database) -> AsyncIterator[list[Record]]:
    """Yields every record. Each page is a transaction of its own, so that saving goes on in between."""
    for table in _EXPORTED:
        position: Sequence[Any] = ()
        while True:
            records, position = await database.run(partial(_read_page, table, position))
            if not records:
                break
            yield records


def _read_page(
    table: _Table, after: Sequence[Any], connection: sqlite3.Connection
) -> tuple[list[Record], Sequence[Any]]:
    """The records that come after a position in the table's order, and the position of the last of them."""
    order = ", ".join(table.order)
    width = len(table.order)
    where = f"WHERE ({order}) > ({_placeholders(width)})" if after else ""
    query = f"SELECT {order}, * FROM {table.name} {where} ORDER BY {order} LIMIT {_PAGE_ROWS}"
    records = []
    position = after
    for row in connection.execute(query, after).fetchall():
        position = row[:width]
        records.append(table.to_record(row[width:], connection))
    return records, position


# Import.


def import_records(source: str, records: Sequence[Record], connection: sqlite3.Connection) -> SpendRows:
    """Adds what the file lacks of records from the ledger `source`, and returns the spend that it added."""
    added = SpendRows(usage={}, sessions={})
    own_id = read_ledger_id(connection)
    for record in records:
        if isinstance(record, ObjectRecord):
            row = (record.id, record.team, record.provider, day_of(record.day))
            connection.execute("INSERT OR IGNORE INTO owners VALUES (?, ?, ?, ?)", row)
        elif isinstance(record, UsageRecord):
            totals = Totals(*_merge_row(connection, record, source, own_id))
            added.usage[record.row_key] = Totals.sum((added.usage.get(record.row_key, Totals()), totals))
        else:
            (spent,) = _merge_row(connection, record, source, own_id)
            added.sessions[record.row_key] = added.sessions.get(record.row_key, 0) + spent
    return added


def _merge_row(
    connection: sqlite3.Connection, record: UsageRecord | SessionRecord, source: str, own_id: str
) -> list[int]:
    """Adds to a row what is new in the record, and returns those amounts."""
    if isinstance(record, UsageRecord):
        table = "usage"
        where = "(day, team, key, model) = (?, ?, ?, ?)"
    else:
        table = "session_spend"
        where = "(budget, holder, end_day) = (?, ?, ?)"
    row_key = record.row_key
    zeros = [0] * len(record.amounts)
    row = connection.execute(f"SELECT * FROM {table} WHERE {where}", row_key).fetchone()
    present = row[len(row_key) :] if row else zeros

    counted = by_origin(present, _read_imported(connection, row_key), own_id)
    added = zeros.copy()
    for origin, offered in by_origin(record.amounts, record.imported, source).items():
        before = counted.get(origin, zeros)
        counted[origin] = list(map(max, offered, before))
        for column, amount in enumerate(counted[origin]):
            added[column] += amount - before[column]

    del counted[own_id]  # this ledger's own part is whatever isn't imported
    if counted:
        imports_row = (*_imports_key(row_key), msgspec.json.encode(counted))
        connection.execute("INSERT OR REPLACE INTO imports VALUES (?, ?, ?)", imports_row)
    amounts = [old + more for old, more in zip(present, added, strict=True)]
    values = (*row_key, *amounts)
    connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({_placeholders(len(values))})", values)
    return added


def _read_imported(connection: sqlite3.Connection, row_key: UsageKey | SessionKey) -> ByOrigin:
    query = "SELECT shares FROM imports WHERE (day, entry) = (?, ?)"
    row = connection.execute(query, _imports_key(row_key)).fetchone()
    if row is None:
        return {}
    return msgspec.json.decode(row[0], type=ByOrigin)


def _imports_key(row_key: UsageKey | SessionKey) -> tuple[int, bytes]:
    """A row's key in `imports`. It begins with the day, which is the one number in either kind of key."""
    day = next(part for part in row_key if isinstance(part, int))
    return day, msgspec.json.encode(row_key)


def _placeholders(count: int) -> str:
    return ", ".join(["?"] * count)
