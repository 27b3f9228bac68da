"""Sessions and facts in the embedded store's file.

The file has one process, so a session's lock is only its entry in memory, and every write is accepted.
What has expired is never read, whether or not it has been swept yet.
"""

import asyncio
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from middleware.clock import Clock
from middleware.store.base import StoreError
from middleware.store.sessions.base import FACT_RETENTION_MS, MAX_FACTS, Sessions
from middleware.store.sessions.errors import no_session
from middleware.store.sessions.records import Fact, SessionInfo, Stored, Write
from middleware.store.sqlite.database import Database

_SWEEP_SECONDS = 60
_SWEPT_AT_ONCE = 200
_AFTER_ALL_SESSIONS = (2**62, "")
"""As a `created` and an `id`."""

_SELECT_INFO = "SELECT id, agent, user, status, created, updated FROM sessions WHERE team = ? AND updated > ?"
_SAVE_INFO = """
INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (team, id) DO UPDATE SET status = excluded.status, updated = excluded.updated
"""
_SELECT_FACTS = """
SELECT id, text, created FROM facts WHERE (team, user) = (?, ?) AND created > ? ORDER BY created, id
"""
_ADD_FACT_IF_ROOM = """
INSERT OR REPLACE INTO facts SELECT ?1, ?2, ?3, ?4, ?5
WHERE (SELECT count(*) FROM facts WHERE (team, user) = (?1, ?2) AND id != ?3) < ?6
"""


class SqliteSessions(Sessions):
    """The `Sessions` of the embedded store. Whoever made `database` closes it."""

    def __init__(self, database: Database, retention: float, clock: Clock) -> None:
        super().__init__(retention, clock)
        self._database = database

    async def __aenter__(self) -> Self:
        await self._database.run(self._sweep)  # which opens the file, so that a bad one fails here
        return await super().__aenter__()

    async def read(self, team: str, name: str, chunks: bool = True) -> Stored:
        was_open = (team, name) in self._open
        stored = await self._database.run(lambda connection: self._read(connection, team, name, chunks))
        if stored is None:
            raise no_session()
        self._correct_status(team, stored.info, was_open)
        return stored

    async def page(self, team: str, before: tuple[int, str] | None, limit: int) -> list[SessionInfo]:
        were_open = {name for its_team, name in self._open if its_team == team}
        created, name = before or _AFTER_ALL_SESSIONS
        query = f"{_SELECT_INFO} AND (created, id) < (?, ?) ORDER BY created DESC, id DESC LIMIT ?"
        rows = await self._select(query, team, self._expiry_cutoff(), created, name, limit)
        infos = [SessionInfo(*row) for row in rows]
        for info in infos:
            self._correct_status(team, info, was_open=info.id in were_open)
        return infos

    async def facts(self, team: str, user: str) -> list[Fact]:
        rows = await self._select(_SELECT_FACTS, team, user, self._now() - FACT_RETENTION_MS)
        return [Fact(*row) for row in rows]

    async def add_fact(self, team: str, user: str, name: str, text: str) -> bool:
        added = await self._change(_ADD_FACT_IF_ROOM, team, user, name, text, self._now(), MAX_FACTS)
        return added > 0

    async def delete_facts(self, team: str, user: str, name: str = "") -> int:
        statement = "DELETE FROM facts WHERE (team, user) = (?, ?) AND ? IN ('', id)"
        return await self._change(statement, team, user, name)

    async def _lock(self, team: str, name: str, token: str, may_make: bool) -> Stored | None:
        now = self._now()

        def read_and_touch(connection: sqlite3.Connection) -> Stored | None:
            stored = self._read(connection, team, name, chunks=True)
            if stored is None:
                _delete_sessions(connection, [(team, name)])  # it may have expired, and not been swept yet
            else:
                statement = "UPDATE sessions SET updated = ? WHERE (team, id) = (?, ?)"
                connection.execute(statement, (now, team, name))
            return stored

        return await self._database.run(read_and_touch)

    async def _write(self, writes: Sequence[Write]) -> Sequence[bool]:
        now = self._now()
        appends = [write for write in writes if write.chunk]  # only to unlock needs nothing of the file
        info_rows = []
        chunk_rows = []
        for write in appends:
            info = write.info
            if info.status != write.status or write.unlock:
                info_rows.append(
                    (write.team, info.id, info.agent, info.user, write.status, info.created, now)
                )
            chunk_rows.append((write.team, info.id, write.position, write.chunk))

        def save(connection: sqlite3.Connection) -> None:
            connection.executemany(_SAVE_INFO, info_rows)
            connection.executemany("INSERT OR REPLACE INTO session_log VALUES (?, ?, ?, ?)", chunk_rows)

        if appends:
            await self._database.run(save)
        for write in appends:
            write.info.status = write.status  # so that the next write can tell whether it changes that
        return [True] * len(writes)

    async def _delete(self, team: str, name: str) -> None:
        await self._database.run(lambda connection: _delete_sessions(connection, [(team, name)]))

    async def _cancel_elsewhere(self, team: str, name: str) -> None:
        """Does nothing, because there is no other process."""

    async def _maintain(self) -> None:
        while True:
            with suppress(StoreError):
                may_be_more = True
                while may_be_more:
                    may_be_more = await self._database.run(self._sweep)
            await asyncio.sleep(_SWEEP_SECONDS)

    def _sweep(self, connection: sqlite3.Connection) -> bool:
        """Deletes some expired sessions, and all expired facts. Returns whether there may be more."""
        query = "SELECT team, id FROM sessions WHERE updated <= ? LIMIT ?"
        expired = connection.execute(query, (self._expiry_cutoff(), _SWEPT_AT_ONCE))
        unused = [session for session in expired if session not in self._open]
        _delete_sessions(connection, unused)
        connection.execute("DELETE FROM facts WHERE created <= ?", (self._now() - FACT_RETENTION_MS,))
        return bool(unused)

    def _read(self, connection: sqlite3.Connection, team: str, name: str, chunks: bool) -> Stored | None:
        row = connection.execute(f"{_SELECT_INFO} AND id = ?", (team, self._expiry_cutoff(), name)).fetchone()
        if row is None:
            return None
        info = SessionInfo(*row)
        if not chunks:
            return Stored(info, [])
        query = "SELECT chunk FROM session_log WHERE (team, id) = (?, ?) ORDER BY position"
        return Stored(info, [chunk for (chunk,) in connection.execute(query, (team, name))])

    def _correct_status(self, team: str, info: SessionInfo, was_open: bool) -> None:
        """Corrects a stored status by the locks in memory. `was_open` is from before the file was read."""
        if (team, info.id) in self._open:
            info.status = "running"
        elif info.status == "running" and not was_open:
            info.status = "interrupted"

    def _expiry_cutoff(self) -> int:
        """A session that was last used at this time or before has expired."""
        return self._now() - self._retention_ms

    async def _select(self, query: str, *parameters: object) -> list[Any]:
        return await self._database.run(lambda connection: connection.execute(query, parameters).fetchall())

    async def _change(self, statement: str, *parameters: object) -> int:
        """Runs a statement, and returns how many rows it changed."""
        return await self._database.run(lambda connection: connection.execute(statement, parameters).rowcount)


def _delete_sessions(connection: sqlite3.Connection, sessions: Sequence[tuple[str, str]]) -> None:
    for table in ("sessions", "session_log"):
        connection.executemany(f"DELETE FROM {table} WHERE (team, id) = (?, ?)", sessions)
