"""Approvals and the audit log in the embedded store's file."""

import sqlite3
from collections.abc import Sequence

from middleware.store import oversight
from middleware.store.oversight import Line, OversightStore, Record, TooManyPending
from middleware.store.sqlite.database import Database

_TRIM_EVERY = 1_000


class SqliteOversight(OversightStore):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._version = 1
        """Of the register. A file has one owner."""

    async def read(self, name: str) -> bytes | None:
        return next(iter(await self._page("SELECT data FROM approvals WHERE name = ?", name)), None)

    async def swap(self, revision: str, new: Record, lines: Sequence[Line]) -> bool:
        def write(connection: sqlite3.Connection) -> bool:
            stored = connection.execute(
                "SELECT revision FROM approvals WHERE name = ?", (new.name,)
            ).fetchone()
            if (stored[0] if stored else "") != revision:
                return False
            others = "SELECT count(*) FROM approvals WHERE pending AND team = ? AND name != ?"
            if (
                new.pending
                and connection.execute(others, (new.team, new.name)).fetchone()[0] >= oversight.MAX_PENDING
            ):
                raise TooManyPending
            if new.data:
                connection.execute("INSERT OR REPLACE INTO approvals VALUES (?, ?, ?, ?, ?, ?)", new)
            else:
                connection.execute("DELETE FROM approvals WHERE name = ?", (new.name,))
            _append(connection, lines)
            return True

        return await self._database.run(write)

    async def pending(self, after: tuple[int, str], limit: int) -> list[bytes]:
        query = "SELECT data FROM approvals WHERE pending AND (due, name) > (?, ?) ORDER BY due, name LIMIT ?"
        return await self._page(query, *after, limit)

    async def due(self, now: int, limit: int) -> list[bytes]:
        return await self._page("SELECT data FROM approvals WHERE due <= ? ORDER BY due LIMIT ?", now, limit)

    async def count_pending(self) -> dict[str, int]:
        query = "SELECT team, count(*) FROM approvals WHERE pending GROUP BY team"
        return await self._database.run(lambda connection: dict(connection.execute(query)))

    async def append(self, lines: Sequence[Line]) -> None:
        await self._database.run(lambda connection: _append(connection, lines))

    async def lines(self, shelves: Sequence[str], before: int, limit: int) -> list[tuple[int, bytes]]:
        query = "SELECT number, entry FROM audit WHERE shelf = ? AND number < ? ORDER BY number DESC LIMIT ?"

        def read(connection: sqlite3.Connection) -> list[tuple[int, bytes]]:
            return [row for shelf in shelves for row in connection.execute(query, (shelf, before, limit))]

        return sorted(await self._database.run(read), reverse=True)[:limit]

    async def register(self, known: str) -> tuple[str, dict[str, bytes]] | None:
        if (version := str(self._version)) == known:
            return None
        return version, await self._database.run(lambda file: dict(file.execute("SELECT * FROM register")))

    async def enter(self, name: str, old: bytes, new: bytes, lines: Sequence[Line]) -> bool:
        def write(connection: sqlite3.Connection) -> bool:
            stored = connection.execute("SELECT data FROM register WHERE name = ?", (name,)).fetchone()
            if (stored[0] if stored else b"") != old:
                return False
            connection.execute("DELETE FROM register WHERE name = ?", (name,))
            if new:
                connection.execute("INSERT INTO register VALUES (?, ?)", (name, new))
            _append(connection, lines)
            return True

        try:
            return await self._database.run(write)
        finally:
            self._version += 1

    async def _page(self, query: str, *parameters: object) -> list[bytes]:
        def read(connection: sqlite3.Connection) -> list[bytes]:
            page, size = [], 0
            for (data,) in connection.execute(query, parameters):
                page.append(data)
                if (size := size + len(data)) >= oversight.PAGE_BYTES:
                    break
            return page

        return await self._database.run(read)


def _append(connection: sqlite3.Connection, lines: Sequence[Line]) -> None:
    oldest_kept = "SELECT number FROM audit WHERE shelf = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?2"
    for line in lines:
        number = connection.execute("INSERT INTO audit (shelf, entry) VALUES (?, ?)", line).lastrowid or 0
        if number % _TRIM_EVERY:
            continue
        for (shelf,) in connection.execute("SELECT DISTINCT shelf FROM audit").fetchall():
            connection.execute(
                f"DELETE FROM audit WHERE shelf = ?1 AND number < ({oldest_kept})",
                (shelf, oversight.MAX_ENTRIES - 1),
            )
