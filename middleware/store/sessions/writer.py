"""Sends the writes of all of a process's open sessions, in batches and one batch at a time.

A batch that fails is tried again until it succeeds. Turns don't wait for that: they fail at once.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice

from middleware.store.base import StoreError
from middleware.store.sessions.errors import not_stored
from middleware.store.sessions.open_session import OpenSession
from middleware.store.sessions.records import Write

_MAX_WRITES_AT_ONCE = 256
_MAX_BYTES_AT_ONCE = 2**20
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
        self._queued: dict[OpenSession, None] = {}
        self.task: asyncio.Task[None] | None = None
        """Runs only while there is something to write."""
        self.failing = False
        """Whether the last batch failed."""

    def schedule(self, session: OpenSession) -> None:
        """Puts the session's next write in a coming batch."""
        if session.lost:
            return
        self._queued[session] = None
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
                    del self._queued[session]
                    finished = session.acknowledge(accepted)
                    if finished:
                        self._on_finished(session)
                    elif session.wants_to_write:
                        self._queued[session] = None
        finally:
            self.task = None

    def _next_batch(self) -> dict[OpenSession, Write]:
        batch = {}
        size = 0
        for session in islice(self._queued, _MAX_WRITES_AT_ONCE):
            write = session.next_write()
            batch[session] = write
            size += len(write.chunk)
            if size > _MAX_BYTES_AT_ONCE:
                break
        return batch

    def _fail_turns(self, error: StoreError) -> None:
        if not self.failing:
            log.error("sessions can't be stored, so turns fail until they can: %s", error)
        self.failing = True
        for session in self._queued:
            session.fail_waiters(partial(not_stored, session.info.id))
