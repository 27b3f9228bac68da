"""Sends the writes of all of a process's open sessions, in batches and one batch at a time.

A batch that fails is tried again until it succeeds. Turns don't wait for that: they fail at once.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import islice

from middleware.store.base import StoreError
from middleware.store.sessions.errors import not_stored
from middleware.store.sessions.open_session import OpenSession
from middleware.store.sessions.records import Write

_MAX_WRITES_AT_ONCE = 256
_MAX_BYTES_AT_ONCE = 256 * 1024
"""A batch ends with the write that takes it past this."""
_RETRY_SECONDS = 0.2

log = logging.getLogger("scallion.store")


class SessionWriter:
    """`write` stores one batch. `on_finished` is given each session that will write no more."""

    def __init__(
        self,
        write: Callable[[Sequence[Write]], Awaitable[Sequence[bool]]],
        on_finished: Callable[[OpenSession], None],
    ) -> None:
        self._write = write
        self._on_finished = on_finished
        self._queued: dict[str, dict[OpenSession, None]] = {}
        """By team. A team or a session that has had its turn goes to the back."""
        self.task: asyncio.Task[None] | None = None
        """Runs only while there is something to write."""
        self.failing = False
        """Whether the last batch failed."""

    def schedule(self, session: OpenSession) -> None:
        """Puts the session's next write in a coming batch."""
        if session.lost:
            return
        self._queued.setdefault(session.team, {})[session] = None
        if self.task is None:
            self.task = asyncio.create_task(self._write_queued())

    async def _write_queued(self) -> None:
        try:
            while self._queued:
                batch = self._next_batch()
                try:
                    answers = await self._write(list(batch.values()))
                except StoreError as error:
                    self._fail_turns(error)
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                self.failing = False
                for session, accepted in zip(batch, answers, strict=True):
                    self._dequeue(session)
                    finished = session.acknowledge(accepted)
                    if finished:
                        self._on_finished(session)
                    elif session.wants_to_write:
                        self.schedule(session)
        finally:
            self.task = None

    def _dequeue(self, session: OpenSession) -> None:
        of_its_team = self._queued.pop(session.team)
        del of_its_team[session]
        if of_its_team:
            self._queued[session.team] = of_its_team

    def _in_turn(self) -> Iterator[OpenSession]:
        """Yields the first session of each team, then the second of each, and so on."""
        teams = deque(iter(sessions) for sessions in self._queued.values())
        while teams:
            sessions = teams.popleft()
            session = next(sessions, None)
            if session is not None:
                teams.append(sessions)
                yield session

    def _next_batch(self) -> dict[OpenSession, Write]:
        batch = {}
        size = 0
        for session in islice(self._in_turn(), _MAX_WRITES_AT_ONCE):
            write = session.next_write()
            batch[session] = write
            size += len(write.chunk) + len(write.checkpoint)
            if size > _MAX_BYTES_AT_ONCE:
                break
        return batch

    def _fail_turns(self, error: StoreError) -> None:
        if not self.failing:
            log.error("sessions can't be stored, so turns fail until they can: %s", error)
        self.failing = True
        for session in self._in_turn():
            session.fail_waiters(partial(not_stored, session.info.id))
