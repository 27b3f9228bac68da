"""One turn's handle on its locked session: it buffers lines, and turns them into writes.

At most one write is in flight, and it is sent unchanged until the store acknowledges it. The last write
unlocks the session. Once a chunk is rejected, the session is lost and nothing more is written.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from middleware.errors import Refusal
from middleware.store.sessions.chunks import ends_a_chunk, is_long, pieces_of
from middleware.store.sessions.errors import SessionLost, lock_lost
from middleware.store.sessions.records import SessionInfo, Stored, Write

MAX_SESSION_BYTES = 64 * 2**20
_LINGER_SECONDS = 0.01
"""How long `flush_soon` waits for more lines to share its write."""


class OpenSession:
    """A session that a turn has locked. Use it in an `async with`, at whose end it is unlocked.

    It calls `schedule_write` with itself whenever it has something to send.
    """

    def __init__(self, team: str, info: SessionInfo, schedule_write: Callable[["OpenSession"], None]) -> None:
        self.team = team
        self.info = info
        self.token = secrets.token_hex(8)
        self.lost = False
        self.cancel_asked = False
        self._on_cancel: Callable[[Refusal | None], None] | None = None
        """How to cancel the turn, once there is one."""
        self._schedule_write = schedule_write
        self.position = 0
        """How many pieces the stored log has."""
        self.size = 0
        """The bytes that the session counted for when it was locked."""
        self.reserved = 0
        """The bytes of its team's room that are held for the turn's input."""

        self._unsent_lines: list[bytes] = []
        self._unsent_checkpoint = (0, b"")
        self._rest_of_chunk: Iterator[Write] = iter(())
        """The writes that follow the one in flight, if that has a piece of a long chunk."""
        self._in_flight: Write | None = None
        self._closing_status: str | None = None
        """None until `close`."""
        self._chunk_unlocks = False
        """Whether the chunk in flight is the last."""
        self._unlocked = False
        self._linger_timer: asyncio.TimerHandle | None = None
        self._linger_is_over = False
        self._waiting_for_in_flight: list[asyncio.Future[None]] = []
        self._waiting_for_next: list[asyncio.Future[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._on_cancel = None
        self.close("")
        # A task that is cancelled doesn't wait, and nor does a turn whose store has just failed.
        if isinstance(error, Exception | None) and not isinstance(error, SessionLost):
            await self.until_unlocked()

    # For the turn.

    def attach(self, cancel_turn: Callable[[Refusal | None], None]) -> None:
        """Gives the way to cancel the turn. If that has been asked for already, it is used at once."""
        self._on_cancel = cancel_turn
        if self.cancel_asked:
            cancel_turn(None)

    def require_room(self) -> None:
        """Refuses a new turn in a session that has grown too large."""
        if self.size > MAX_SESSION_BYTES:
            message = f"This session has passed {MAX_SESSION_BYTES >> 20} MiB; begin another."
            raise Refusal(message, code="request_too_large")

    def append(self, line: bytes) -> None:
        """Buffers a line. It is sent at the next flush, or at `close`."""
        self._unsent_lines.append(line)

    def discard(self) -> None:
        """Drops the lines that are buffered."""
        self._unsent_lines = []

    def set_checkpoint(self, start: int, checkpoint: bytes) -> None:
        """Has later turns read the log from the position `start`. It is stored with the buffered lines."""
        self._unsent_checkpoint = (start, checkpoint)

    async def flush(self) -> None:
        """Waits until all that was appended is stored, and after `close`, until the session is unlocked.

        Raises `SessionLost`.
        """
        if self.lost:
            raise lock_lost()
        must_unlock = self._closing_status is not None and not self._unlocked
        has_unsent = bool(self._unsent_lines) or must_unlock
        if not has_unsent and self._in_flight is None:
            return
        stored = asyncio.get_running_loop().create_future()
        if self._in_flight is not None and (self._chunk_unlocks or not has_unsent):
            self._waiting_for_in_flight.append(stored)
        else:
            self._waiting_for_next.append(stored)
        self._schedule_write(self)
        await stored

    def flush_soon(self) -> None:
        """Has what was appended sent in a moment, without waiting for it."""
        if self._linger_timer is None:
            self._linger_timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._end_linger)

    def close(self, status: str) -> None:
        """Has the next write unlock the session, and leave it with `status`. Only the first call counts."""
        if self._closing_status is None:
            self._closing_status = status
            self._schedule_write(self)

    def cancel(self, failure: Refusal | None = None) -> None:
        """Asks the turn to end, with `failure` if there is one."""
        self.cancel_asked = True
        if self._on_cancel is not None:
            self._on_cancel(failure)

    def _end_linger(self) -> None:
        self._linger_is_over = True
        self._schedule_write(self)

    # For `Sessions` and its writer.

    def load(self, stored: Stored) -> None:
        """Takes what the store had when the session was locked."""
        self.info = stored.info
        self.position = stored.length
        self.size = stored.size or 0

    async def until_unlocked(self) -> None:
        """Waits for a closed session's last write. If the session isn't closed, it returns at once."""
        if self._closing_status is not None and not self._unlocked:
            with suppress(SessionLost):
                await self.flush()

    @property
    def wants_to_write(self) -> bool:
        if self._in_flight is not None:
            return True
        return bool(self._waiting_for_next) or self._linger_is_over or self._closing_status is not None

    def next_write(self) -> Write:
        """The write to send. It is the same one again, until `acknowledge`."""
        if self._in_flight is not None:
            return self._in_flight
        unlock = self._closing_status is not None
        chunk = b"\n".join(self._unsent_lines)
        status = self._closing_status or ""
        if chunk and not status:  # the turn has no result yet
            status = "interrupted" if unlock else "running"
        whole = Write(
            self.team, self.info, self.token, self.position, chunk, status, unlock, *self._unsent_checkpoint
        )
        self._in_flight = whole
        if is_long(chunk):
            self._rest_of_chunk = _in_pieces(whole)
            self._in_flight = next(self._rest_of_chunk)
        self._chunk_unlocks = unlock

        self._unsent_lines = []
        self._unsent_checkpoint = (0, b"")
        self._waiting_for_in_flight = self._waiting_for_next
        self._waiting_for_next = []
        if self._linger_timer is not None:
            self._linger_timer.cancel()
            self._linger_timer = None
            self._linger_is_over = False
        return self._in_flight

    def acknowledge(self, accepted: bool) -> bool:
        """Takes the store's answer to the write in flight. Returns whether no more writes will follow."""
        write = self._in_flight
        assert write is not None
        self._in_flight = next(self._rest_of_chunk, None) if accepted else None
        self._unlocked = write.unlock
        if write.chunk:
            self.position += 1
            if not accepted:
                self.lost = True
                self.fail_waiters(lock_lost)
        if self._in_flight is not None:
            return False
        for stored in self._waiting_for_in_flight:
            if not stored.done():
                stored.set_result(None)
        self._waiting_for_in_flight = []
        return self._unlocked or self.lost

    def fail_waiters(self, make_error: Callable[[], SessionLost]) -> None:
        """Fails every `flush` that waits. What was appended is still stored later, if it can be."""
        for stored in (*self._waiting_for_in_flight, *self._waiting_for_next):
            if not stored.done():
                stored.set_exception(make_error())
        self._waiting_for_in_flight = []
        self._waiting_for_next = []


def _in_pieces(whole: Write) -> Iterator[Write]:
    """Yields the writes of one chunk. All else that it changes goes with the last."""
    for position, piece in enumerate(pieces_of(whole.chunk), whole.position):
        if ends_a_chunk(piece):
            yield replace(whole, position=position, chunk=piece)
        else:
            yield Write(whole.team, whole.info, whole.token, position, piece, "running", unlock=False)
