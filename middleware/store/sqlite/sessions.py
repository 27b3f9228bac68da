"""Sessions in the embedded store's file. It has one process, so a lock is only an entry in memory."""

import asyncio
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from middleware.clock import Clock
from middleware.store.base import StoreError
from middleware.store.sessions import (
    FACT_RETENTION_MS,
    MAX_FACTS,
    Fact,
    SessionInfo,
    Sessions,
    Stored,
    Write,
    no_session,
)
from middleware.store.sqlite.database import Database

_SWEEP_SECONDS = 60
_SWEPT_AT_ONCE = 200
_INFO = "SELECT id, agent, user, status, created, updated FROM sessions WHERE team = ? AND updated > ?"
_SAVE = """
INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (team, id) DO UPDATE SET status = excluded.status, updated = excluded.updated
"""


class SqliteSessions(Sessions):
    def __init__(self, database: Database, retention: float, clock: Clock) -> None:
        super().__init__(retention, clock)
        self._database = database

    async def __aenter__(self) -> Self:
        await self._database.run(self._sweep)
        return await super().__aenter__()

    async def read(self, team: str, name: str, chunks: bool = True) -> Stored:
        was_open = (team, name) in self._open
        stored = await self._database.run(lambda connection: self._read(connection, team, name, chunks))
        if stored is None:
            raise no_session()
        self._mark(team, stored.info, was_open)
        return stored

    async def page(self, team: str, before: tuple[int, str] | None, limit: int) -> list[SessionInfo]:
        query = f"{_INFO} AND (created, id) < (?, ?) ORDER BY created DESC, id DESC LIMIT ?"
        was_open = {name for whose, name in self._open if whose == team}
        rows = await self._rows(query, team, self._expired(), *(before or (2**62, "")), limit)
        return [self._mark(team, SessionInfo(*row), row[0] in was_open) for row in rows]

    async def facts(self, team: str, user: str) -> list[Fact]:
        query = "SELECT id, text, created FROM facts WHERE (team, user) = (?, ?) AND created > ?"
        query += " ORDER BY created, id"
        return [Fact(*row) for row in await self._rows(query, team, user, self._now() - FACT_RETENTION_MS)]

    async def add_fact(self, team: str, user: str, name: str, text: str) -> bool:
        statement = """
        INSERT OR REPLACE INTO facts SELECT ?1, ?2, ?3, ?4, ?5
        WHERE (SELECT count(*) FROM facts WHERE (team, user) = (?1, ?2) AND id != ?3) < ?6
        """
        return await self._change(statement, team, user, name, text, self._now(), MAX_FACTS) > 0

    async def delete_facts(self, team: str, user: str, name: str = "") -> int:
        return await self._change(
            "DELETE FROM facts WHERE (team, user) = (?, ?) AND ? IN ('', id)", team, user, name
        )

    async def _lock(self, team: str, name: str, token: str, may_make: bool) -> Stored | None:
        def read(connection: sqlite3.Connection) -> Stored | None:
            if (stored := self._read(connection, team, name, chunks=True)) is None:
                _delete(connection, [(team, name)])  # it may have expired, and not been swept yet
            else:
                connection.execute(
                    "UPDATE sessions SET updated = ? WHERE (team, id) = (?, ?)", (now, team, name)
                )
            return stored

        now = self._now()
        return await self._database.run(read)

    async def _write(self, writes: Sequence[Write]) -> Sequence[bool]:
        now, kept = self._now(), [write for write in writes if write.chunk]
        sessions = [
            (write.team, info.id, info.agent, info.user, write.status, info.created, now)
            for write in kept
            if (info := write.info).status != write.status or write.unlock
        ]
        chunks = [(write.team, write.info.id, write.position, write.chunk) for write in kept]

        def save(connection: sqlite3.Connection) -> None:
            connection.executemany(_SAVE, sessions)
            connection.executemany("INSERT OR REPLACE INTO session_log VALUES (?, ?, ?, ?)", chunks)

        if kept:
            await self._database.run(save)
        for write in kept:
            write.info.status = write.status
        return [True] * len(writes)

    async def _delete(self, team: str, name: str) -> None:
        await self._database.run(lambda connection: _delete(connection, [(team, name)]))

    async def _ask_to_cancel(self, team: str, name: str) -> None:
        """There is no other process."""

    async def _keep_up(self) -> None:
        while True:
            with suppress(StoreError):
                while await self._database.run(self._sweep):
                    pass
            await asyncio.sleep(_SWEEP_SECONDS)

    def _sweep(self, connection: sqlite3.Connection) -> bool:
        """Returns whether there may be more."""
        query = "SELECT team, id FROM sessions WHERE updated <= ? LIMIT ?"
        old = [
            key
            for key in connection.execute(query, (self._expired(), _SWEPT_AT_ONCE))
            if key not in self._open
        ]
        _delete(connection, old)
        connection.execute("DELETE FROM facts WHERE created <= ?", (self._now() - FACT_RETENTION_MS,))
        return bool(old)

    def _read(self, connection: sqlite3.Connection, team: str, name: str, chunks: bool) -> Stored | None:
        if (
            row := connection.execute(f"{_INFO} AND id = ?", (team, self._expired(), name)).fetchone()
        ) is None:
            return None
        query = "SELECT chunk FROM session_log WHERE (team, id) = (?, ?) ORDER BY position"
        return Stored(
            SessionInfo(*row), [each for (each,) in connection.execute(query, (team, name))] if chunks else []
        )

    def _mark(self, team: str, info: SessionInfo, was_open: bool) -> SessionInfo:
        if (team, info.id) in self._open:
            info.status = "running"
        elif info.status == "running" and not was_open:
            info.status = "interrupted"
        return info

    def _expired(self) -> int:
        return self._now() - self._retention_ms

    async def _rows(self, query: str, *parameters: object) -> list[Any]:
        return await self._database.run(lambda connection: connection.execute(query, parameters).fetchall())

    async def _change(self, statement: str, *parameters: object) -> int:
        return await self._database.run(lambda connection: connection.execute(statement, parameters).rowcount)


def _delete(connection: sqlite3.Connection, sessions: Sequence[tuple[str, str]]) -> None:
    for table in ("sessions", "session_log"):
        connection.executemany(f"DELETE FROM {table} WHERE (team, id) = (?, ?)", sessions)
