"""What a store of sessions and facts does, and the part of that which both stores share.

A session is known by its team and its id, so no team can reach another's. It is in `_open` from just
before it is locked until its last write is acknowledged, which keeps out a second turn of this process.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from middleware.clock import SECOND, Clock
from middleware.errors import Refusal, invalid
from middleware.store.base import StoreError
from middleware.store.sessions.errors import busy, no_session
from middleware.store.sessions.open_session import OpenSession
from middleware.store.sessions.records import (
    Fact,
    SessionInfo,
    Stored,
    Write,
    generate_id,
    is_generated_id,
    is_session_id,
)
from middleware.store.sessions.writer import SessionWriter

MAX_FACTS = 200
"""For one user of one team."""
FACT_RETENTION_MS = 365 * 86_400_000
_CLOSING_SECONDS = 5
_CLOSING_POLLS_A_SECOND = 20
_CANCEL_PAUSES = (0.002, 0.01, *[0.05] * 10, *[0.25] * 10)
"""The seconds between looks at a turn that was asked to end: about three in all."""


class Sessions(ABC):
    """Keeps each session until it has been unused for `retention` seconds. Use it in an `async with`.

    A failure of the store is a `StoreError`, except within a turn, where it is a `SessionLost`.
    """

    def __init__(self, retention: float, clock: Clock) -> None:
        self._retention_ms = round(retention * 1000)
        self._clock = clock
        self._open: dict[tuple[str, str], OpenSession] = {}
        """By team and id."""
        # `_write` is looked up for each batch, so that a test of crashes can wrap it.
        self._writer = SessionWriter(write=lambda writes: self._write(writes), on_finished=self._forget)

    async def __aenter__(self) -> Self:
        self._maintenance = asyncio.create_task(self._maintain())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._writer.task is not None:
            await asyncio.wait([self._writer.task], timeout=_CLOSING_SECONDS)
        tasks = [task for task in (self._maintenance, self._writer.task) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    # Turns.

    async def open(self, team: str, name: str, agent: str = "", user: str = "") -> OpenSession:
        """Locks a session for a turn. Raises `busy()` or `no_session()`.

        With an `agent`, a session is made if `name` is empty, or is a new one of the caller's own choosing.
        """
        if name and not is_session_id(name):
            if agent:
                raise invalid("A session's id is up to 128 letters, digits and _ . : @ + = -")
            raise no_session()
        earlier = self._open.get((team, name))
        if earlier is not None and not self._writer.failing:
            await earlier.until_unlocked()  # as when a client hangs up, and writes again at once
        if self._writer.failing:
            raise StoreError("sessions can't be stored")

        now = self._now()
        info = SessionInfo(
            id=name or generate_id(), agent=agent, user=user, status="", created=now, updated=now
        )
        if (team, info.id) in self._open:
            raise busy()
        session = OpenSession(team, info, schedule_write=self._writer.schedule)
        self._open[team, info.id] = session
        if name:  # nobody else knows an id that was just generated, so that needs no lock
            await self._lock_and_load(session, may_make=bool(agent) and not is_generated_id(name))
        return session

    async def cancel(self, team: str, name: str) -> SessionInfo:
        """Asks a running turn to end, and waits a moment for it to."""
        session = self._open.get((team, name))
        if session is not None:
            session.cancel()
        else:
            await self._cancel_elsewhere(team, name)
        for pause in _CANCEL_PAUSES:
            await asyncio.sleep(pause)
            info = await self.describe(team, name)
            if info.status != "running":
                break
        return info

    async def interrupt(self) -> None:
        """Ends this process's turns as failed, because it is stopping. They can be resumed elsewhere."""
        for session in list(self._open.values()):
            message = "The gateway stopped before this turn had ended. Resume it."
            session.cancel(Refusal(message, code="overloaded"))
        for _ in range(_CLOSING_SECONDS * _CLOSING_POLLS_A_SECOND):
            if not self._open:
                break
            await asyncio.sleep(1 / _CLOSING_POLLS_A_SECOND)

    async def _lock_and_load(self, session: OpenSession, may_make: bool) -> None:
        try:
            stored = await self._lock(session.team, session.info.id, session.token, may_make)
        except Refusal:
            self._forget(session)
            raise
        except BaseException:
            session.close("")  # the lock may have been taken all the same
            raise
        if stored is not None:
            session.load(stored)
        elif not may_make:
            self._forget(session)
            raise no_session()

    def _forget(self, session: OpenSession) -> None:
        self._open.pop((session.team, session.info.id), None)

    def _now(self) -> int:
        """Milliseconds since the epoch."""
        return self._clock.wall() * 1000 // SECOND

    # Reading and deleting.

    @abstractmethod
    async def read(self, team: str, name: str, chunks: bool = True) -> Stored:
        """A session, with its log unless `chunks` is False. Raises `no_session()`."""

    @abstractmethod
    async def page(self, team: str, before: tuple[int, str] | None, limit: int) -> list[SessionInfo]:
        """A team's sessions, the newest first by `created` and then `id`, from just after such a pair."""

    async def describe(self, team: str, name: str) -> SessionInfo:
        """A session without its log. Raises `no_session()`."""
        stored = await self.read(team, name, chunks=False)
        return stored.info

    async def delete(self, team: str, name: str) -> None:
        """Deletes a session, after cancelling any turn in it. Raises `busy()` if the turn doesn't end."""
        info = await self.describe(team, name)
        if info.status == "running":
            await self.cancel(team, name)
        if (team, name) in self._open:
            raise busy()
        await self._delete(team, name)

    # Facts.

    @abstractmethod
    async def facts(self, team: str, user: str) -> list[Fact]:
        """What is remembered about a user, the oldest first."""

    @abstractmethod
    async def add_fact(self, team: str, user: str, name: str, text: str) -> bool:
        """Adds or replaces a fact. Returns False, and does neither, if the user has `MAX_FACTS` others."""

    @abstractmethod
    async def delete_facts(self, team: str, user: str, name: str = "") -> int:
        """Deletes one of a user's facts, or with no `name` all of them. Returns how many it deleted."""

    # What else each store provides.

    @abstractmethod
    async def _lock(self, team: str, name: str, token: str, may_make: bool) -> Stored | None:
        """Locks a session and reads it. Raises `busy()` if another process has it locked.

        If there is no such session it returns None, and locks the name only if `may_make`.
        """

    @abstractmethod
    async def _write(self, writes: Sequence[Write]) -> Sequence[bool]:
        """Applies writes, and returns whether each was accepted. One without the lock's token is not."""

    @abstractmethod
    async def _delete(self, team: str, name: str) -> None:
        """Raises `busy()` if another process has the session locked."""

    @abstractmethod
    async def _cancel_elsewhere(self, team: str, name: str) -> None:
        """Asks a turn that runs in another process to end."""

    @abstractmethod
    async def _maintain(self) -> None:
        """Runs until cancelled. It removes what has expired, and renews the locks of open sessions."""
