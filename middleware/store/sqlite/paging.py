"""Reads a range of an index a page at a time, so that no transaction is long and saves go on in between."""

import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from middleware.store.sqlite.database import Database

_PAGE_ROWS = 1_000

Item = TypeVar("Item")


class IndexRange(NamedTuple):
    """Some rows of a table, in the order of a unique index."""

    table: str
    order: tuple[str, ...]
    """The index's columns."""
    first: tuple[object, ...] = ()
    """The least values of the first few of those columns. With none, the range has no bound."""
    last: tuple[object, ...] = ()
    """Their greatest values."""


async def pages_of(
    database: Database, rows: IndexRange, parse: Callable[[Any, sqlite3.Connection], Item]
) -> AsyncIterator[list[Item]]:
    """Yields the rows as `parse` gives them, which runs on the database's thread."""
    position: Sequence[Any] = ()
    while True:
        items, position = await database.run(partial(_read_page, rows, parse, position))
        yield items
        if len(items) < _PAGE_ROWS:
            return


def placeholders(count: int) -> str:
    return ", ".join(["?"] * count)


def _read_page(
    rows: IndexRange,
    parse: Callable[[Any, sqlite3.Connection], Item],
    after: Sequence[Any],
    connection: sqlite3.Connection,
) -> tuple[list[Item], Sequence[Any]]:
    """The items that come after a position in the index, and the position of the last of them."""
    start = (">", after) if after else (">=", rows.first)
    conditions = ["TRUE"]
    values: list[object] = []
    for operator, bound in (start, ("<=", rows.last)):
        if bound:
            columns = ", ".join(rows.order[: len(bound)])
            conditions.append(f"({columns}) {operator} ({placeholders(len(bound))})")
            values += bound
    order = ", ".join(rows.order)
    where = " AND ".join(conditions)
    query = f"SELECT {order}, * FROM {rows.table} WHERE {where} ORDER BY {order} LIMIT {_PAGE_ROWS}"

    width = len(rows.order)
    items = []
    position = after
    for row in connection.execute(query, values).fetchall():
        position = row[:width]
        items.append(parse(row[width:], connection))
    return items, position
