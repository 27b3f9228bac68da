"""The embedded store's record of which team made each object that a provider keeps."""

import sqlite3
from collections.abc import Collection, Iterable

from middleware.store.base import OWNER_RETENTION_DAYS, Ownership
from middleware.store.sqlite.database import Database

_MAX_UNSAVED = 200_000
_EXPIRED_A_SAVE = 5_000


class FileOwners:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.unsaved: dict[str, set[Ownership]] = {}

    def record(self, objects: Iterable[str], team: str, provider: str) -> None:
        # Past the bound, the file has long been failing. An object without an owner is reached by nobody.
        if len(self.unsaved) < _MAX_UNSAVED:
            for name in objects:
                self.unsaved.setdefault(name, set()).add((name, team, provider))

    async def of(self, objects: Collection[str]) -> set[Ownership]:
        def read(connection: sqlite3.Connection) -> set[Ownership]:
            query = "SELECT object, team, provider FROM owners WHERE object = ?"
            return {row for name in objects for row in connection.execute(query, (name,))}

        recent = {ownership for name in objects for ownership in self.unsaved.get(name, ())}
        return recent | await self._database.run(read)


def save_owners(connection: sqlite3.Connection, owners: Iterable[set[Ownership]], today: int) -> None:
    rows = [(*ownership, today) for ownerships in owners for ownership in ownerships]
    connection.executemany("INSERT OR REPLACE INTO owners VALUES (?, ?, ?, ?)", rows)
    connection.execute(
        "DELETE FROM owners WHERE rowid IN (SELECT rowid FROM owners WHERE day < ? LIMIT ?)",
        (today - OWNER_RETENTION_DAYS, _EXPIRED_A_SAVE + len(rows)),
    )
