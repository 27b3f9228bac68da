"""Sends the writes of all of a process's open sessions, in batches and one batch at a time.

A batch that fails is tried again until it succeeds. Turns don't wait for that: they fail at once.
"""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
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
        self._task: asyncio.Task[None] | None = None
        """Begins with the first write, and stays, since waking a task costs less than making one."""
        self._woken: asyncio.Future[None] | None = None
        """What the task waits for while there is nothing to write."""
        self._closing = False
        self.failing = False
        """Whether the last batch failed."""

    def schedule(self, session: OpenSession) -> None:
        """Puts the session's next write in a coming batch."""
        if session.lost:
            return
        self._queued.setdefault(session.team, {})[session] = None
        if self._task is None:
            # In this caller's context, the task would keep its request in memory.
            self._task = asyncio.create_task(self._write_until_closed(), context=contextvars.Context())
        elif self._woken is not None:
            self._wake()

    async def close(self, seconds: float) -> None:
        """Waits up to `seconds` for what is queued to be written."""
        self._closing = True
        task = self._task
        if task is not None:
            self._wake()
            await asyncio.wait([task], timeout=seconds)
            task.cancel()
            await asyncio.wait([task])

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)
        self._woken = None

    async def _write_until_closed(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._queued or not self._closing:
                if not self._queued:
                    self._woken = loop.create_future()
                    await self._woken
                    continue
                await self._write_a_batch()
        finally:
            self._task = None

    async def _write_a_batch(self) -> None:
        batch = self._next_batch()
        try:
            answers = await self._write(list(batch.values()))
        except StoreError as error:
            self._fail_turns(error)
            await asyncio.sleep(_RETRY_SECONDS)
            return
        self.failing = False
        for session, accepted in zip(batch, answers, strict=True):
            self._dequeue(session)
            finished = session.acknowledge(accepted)
            if finished:
                self._on_finished(session)
            elif session.wants_to_write:
                self.schedule(session)

    def _dequeue(self, session: OpenSession) -> None:
        of_its_team = self._queued.pop(session.team)
        del of_its_team[session]
        if of_its_team:
            self._queued[session.team] = of_its_team

    def _in_turn(self) -> Iterator[OpenSession]:
        """Returns the first session of each team, then the second of each, and so on."""
        if len(self._queued) == 1:
            (sessions,) = self._queued.values()
            return iter(sessions)
        return _interleaved(self._queued.values())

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


def _interleaved(queues: Iterable[Iterable[OpenSession]]) -> Iterator[OpenSession]:
    teams = deque(map(iter, queues))
    while teams:
        sessions = teams.popleft()
        session = next(sessions, None)
        if session is not None:
            teams.append(sessions)
            yield session
