"""The embedded store's file: its format, its lock, and the one thread that touches it."""

import fcntl
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from middleware.store.base import StoreError
from middleware.threads import Threads

FORMAT_VERSION = 4
_APPLICATION_ID = 0x5343414C  # "SCAL"

# Days count from 1970-01-01 UTC, and costs are nano-dollars.
_FORMAT_1 = f"""
BEGIN;
CREATE TABLE usage (
    day INTEGER, team TEXT, key TEXT, model TEXT,
    requests INTEGER, input_tokens INTEGER, output_tokens INTEGER,
    cache_read_tokens INTEGER, cache_write_tokens INTEGER, cost INTEGER, estimated_cost INTEGER,
    PRIMARY KEY (day, team, key, model)
) WITHOUT ROWID;
CREATE TABLE session_spend (
    budget TEXT, holder TEXT, end_day INTEGER, spent INTEGER,
    PRIMARY KEY (end_day, budget, holder)
) WITHOUT ROWID;
CREATE TABLE open_calls (id INTEGER PRIMARY KEY, expected BLOB);
CREATE TABLE owners (object TEXT, team TEXT, provider TEXT, day INTEGER, UNIQUE (object, team, provider));
CREATE INDEX owners_by_day ON owners (day);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
_MIGRATIONS = {
    1: """
    CREATE TABLE ledger (id TEXT);
    INSERT INTO ledger VALUES (lower(hex(randomblob(16))));
    CREATE TABLE imports (day INTEGER, entry BLOB, shares BLOB, PRIMARY KEY (day, entry)) WITHOUT ROWID;
    """,
    # Times are milliseconds. A chunk is one or more lines of JSON: the entries of `transcript.py`.
    2: """
    CREATE TABLE sessions (
        team TEXT, id TEXT, agent TEXT, user TEXT, status TEXT, created INTEGER, updated INTEGER,
        PRIMARY KEY (team, id)
    ) WITHOUT ROWID;
    CREATE INDEX sessions_by_creation ON sessions (team, created);
    CREATE INDEX sessions_by_use ON sessions (updated);
    CREATE TABLE session_log (team TEXT, id TEXT, position INTEGER, chunk BLOB, UNIQUE (team, id, position));
    CREATE TABLE facts (
        team TEXT, user TEXT, id TEXT, text TEXT, created INTEGER, PRIMARY KEY (team, user, id)
    ) WITHOUT ROWID;
    CREATE INDEX facts_by_age ON facts (created);
    """,
    # The JSON of `approvals.py`, of `audit.py` and of the gateway's `register.py`.
    3: """
    CREATE TABLE approvals (
        name TEXT PRIMARY KEY, revision TEXT, team TEXT, pending INTEGER, due INTEGER, data BLOB
    );
    CREATE INDEX approvals_by_due ON approvals (due, name);
    CREATE INDEX approvals_pending ON approvals (team) WHERE pending;
    CREATE TABLE audit (number INTEGER PRIMARY KEY, shelf TEXT, entry BLOB);
    CREATE INDEX audit_by_shelf ON audit (shelf, number);
    CREATE TABLE register (name TEXT PRIMARY KEY, data BLOB);
    """,
}
"""From each format to the next."""

Result = TypeVar("Result")


class Database:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._thread = Threads(1)
        self._resources = ExitStack()
        self._connection: sqlite3.Connection | None = None

    async def run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """Run `work` as one transaction, after all earlier work. The first call opens the file."""
        result: Result = await self._thread.run(lambda: self._transact(work))
        return result

    async def close(self) -> None:
        await self._thread.run(self._resources.close)

    def _transact(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        try:
            self._connection = self._connection or self._open()
            with self._connection:
                return work(self._connection)
        except BlockingIOError:
            raise StoreError(f"{self._path} is in use by another process; it has one owner") from None
        except (sqlite3.Error, OSError, OverflowError) as error:
            raise StoreError(f"{self._path}: {getattr(error, 'strerror', None) or error}") from error

    def _open(self) -> sqlite3.Connection:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # A file of its own, so that backup tools can still read the database.
            lock = self._resources.enter_context(Path(f"{self._path.resolve()}.lock").open("a"))  # noqa: SIM115
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        connection = sqlite3.connect(self._path or ":memory:", timeout=1, check_same_thread=False)
        self._resources.callback(connection.close)
        if connection.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            connection.executescript(_FORMAT_1)
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise StoreError(f"{self._path} is another program's database")
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if not 1 <= version <= FORMAT_VERSION:
            raise StoreError(f"{self._path} has format {version}; this release reads up to {FORMAT_VERSION}")
        for old in range(version, FORMAT_VERSION):
            connection.executescript(f"BEGIN; {_MIGRATIONS[old]} PRAGMA user_version = {old + 1}; COMMIT;")
        connection.execute("PRAGMA journal_mode = WAL")
        return connection
