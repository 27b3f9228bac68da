"""Sessions: append-only logs, each written by one turn at a time. Also the facts that agents remember.

A turn holds its session under a token that the store checks at every write, so a process that has lost
its lease can't write. All of a process's turns share each round trip or commit.
"""

import asyncio
import logging
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, Self

from msgspec import Struct

from middleware.clock import SECOND, Clock
from middleware.errors import Refusal, invalid
from middleware.store.base import StoreError
from middleware.transcript import Transcript

MAX_SESSION_BYTES = 64 * 2**20
MAX_FACTS = 200
FACT_RETENTION_MS = 365 * 86_400_000
_MAX_WRITES_AT_ONCE, _MAX_BYTES_AT_ONCE = 256, 2**20
_RETRY_SECONDS = 0.2
_LINGER_SECONDS = 0.01
_CLOSING_SECONDS = 5

is_ours = re.compile(r"ses_[0-9a-f]{32}").fullmatch
is_session_id = re.compile(r"[A-Za-z0-9_][\w.:@+=-]{0,127}", re.ASCII).fullmatch

log = logging.getLogger("scallion.store")


class SessionInfo(Struct, array_like=True):
    """Times are milliseconds since the epoch."""

    id: str
    agent: str
    user: str
    status: str
    """Its last turn's; or `running`, or `interrupted` if that turn's process has gone."""
    created: int
    updated: int


class Stored(NamedTuple):
    info: SessionInfo
    chunks: list[bytes]


class Fact(NamedTuple):
    id: str
    text: str
    created: int


class Write(NamedTuple):
    """It may be sent twice, and then applies once."""

    team: str
    info: SessionInfo
    token: str
    position: int
    """Of the chunk in the log. At 0 it makes the session."""
    chunk: bytes
    status: str
    """Empty to leave it as it is."""
    unlock: bool


class SessionLost(Refusal):
    """The turn can't be stored, so it must not go on."""


class OpenSession:
    """Use it in an `async with`, at whose end it is unlocked."""

    def __init__(self, sessions: "Sessions", team: str, info: SessionInfo) -> None:
        self.team, self.info = team, info
        self.token = secrets.token_hex(8)
        self.on_cancel: Callable[[Refusal | None], None] | None = None
        self.cancel_asked = self.lost = False
        self.position = 0
        self._sessions = sessions
        self._chunks: list[bytes] = []
        self._lines: list[bytes] = []
        self._last_status: str | None = None
        self._sending: Write | None = None
        self._unlocked = False
        self._lingering: asyncio.TimerHandle | None = None
        self._due = False
        self._waiting: list[asyncio.Future[None]] = []
        self._waiting_on_sent: list[asyncio.Future[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.on_cancel = None
        self.close("")
        if isinstance(error, Exception | None) and not isinstance(error, SessionLost):
            await self.until_unlocked()

    async def until_unlocked(self) -> None:
        """If it is about to be."""
        if self._last_status is not None:
            with suppress(SessionLost):
                await self.flush()

    def load(self, stored: Stored) -> None:
        self.info, self._chunks, self.position = stored.info, stored.chunks, len(stored.chunks)

    def require_room(self) -> None:
        if sum(map(len, self._chunks)) > MAX_SESSION_BYTES:
            message = f"This session has passed {MAX_SESSION_BYTES >> 20} MiB; begin another."
            raise Refusal(message, code="request_too_large")

    def transcript(self) -> Transcript:
        chunks, self._chunks = self._chunks, []
        return Transcript(self, chunks)

    def append(self, line: bytes) -> None:
        self._lines.append(line)

    def close(self, status: str) -> None:
        if self._last_status is None:
            self._last_status = status
            self._sessions.queue(self)

    async def flush(self) -> None:
        if self.lost:
            raise _taken_over()
        unsent = self._lines or (self._last_status is not None and not self._unlocked)
        if unsent or self._sending is not None:
            stored = asyncio.get_running_loop().create_future()
            covered = self._sending is not None and (self._sending.unlock or not unsent)
            (self._waiting_on_sent if covered else self._waiting).append(stored)
            self._sessions.queue(self)
            await stored

    def flush_soon(self) -> None:
        self._lingering = self._lingering or asyncio.get_running_loop().call_later(
            _LINGER_SECONDS, self._fall_due
        )

    def _fall_due(self) -> None:
        self._due = True
        self._sessions.queue(self)

    def cancel(self, failure: Refusal | None = None) -> None:
        self.cancel_asked = True
        if self.on_cancel is not None:
            self.on_cancel(failure)

    def next_write(self) -> Write:
        """The same again, until it is acknowledged."""
        if self._sending is None:
            unlock, chunk = self._last_status is not None, b"\n".join(self._lines)
            status = self._last_status or ""
            if chunk and not status:  # it has no result yet
                status = "interrupted" if unlock else "running"
            self._sending = Write(self.team, self.info, self.token, self.position, chunk, status, unlock)
            self._lines, self._waiting_on_sent, self._waiting = [], self._waiting, []
            if self._lingering is not None:
                self._lingering.cancel()
            self._lingering, self._due = None, False
        return self._sending

    def acknowledge(self, accepted: bool) -> bool:
        """Returns whether the store is done with this session."""
        write, self._sending = self._sending, None
        assert write is not None
        self.position += bool(write.chunk)
        self._unlocked = write.unlock
        if not accepted and write.chunk:
            self.lost = True
            self.fail(_taken_over)
        for stored in self._waiting_on_sent:
            if not stored.done():
                stored.set_result(None)
        self._waiting_on_sent = []
        return self._unlocked or self.lost

    @property
    def has_more(self) -> bool:
        return bool(self._waiting) or self._due or self._last_status is not None

    def fail(self, failure: Callable[[], SessionLost]) -> None:
        """Those who wait are told. What they wrote is still stored if it can be, later."""
        for stored in (*self._waiting_on_sent, *self._waiting):
            if not stored.done():
                stored.set_exception(failure())
        self._waiting_on_sent, self._waiting = [], []


class Sessions(ABC):
    """Use it as `async with`. A store's failure is a `StoreError`, except within a turn."""

    def __init__(self, retention: float, clock: Clock) -> None:
        self._retention_ms = round(retention * 1000)
        self._clock = clock
        self._open: dict[tuple[str, str], OpenSession] = {}
        self._queued: dict[OpenSession, None] = {}
        self._writer: asyncio.Task[None] | None = None
        self._failing = False

    async def __aenter__(self) -> Self:
        self._keeper = asyncio.create_task(self._keep_up())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._writer is not None:
            await asyncio.wait((self._writer,), timeout=_CLOSING_SECONDS)
        tasks = [task for task in (self._keeper, self._writer) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    async def open(self, team: str, name: str, agent: str = "", user: str = "") -> OpenSession:
        """With an agent, a session is made if `name` is empty, or is one of the caller's own choosing."""
        if name and not is_session_id(name):
            raise (
                invalid("A session's id is up to 128 letters, digits and _ . : @ + = -")
                if agent
                else no_session()
            )
        if (earlier := self._open.get((team, name))) is not None and not self._failing:
            await earlier.until_unlocked()  # as when a client hangs up, and writes again at once
        if self._failing:
            raise StoreError("sessions can't be stored")
        now = self._now()
        opened = OpenSession(
            self, team, SessionInfo(name or f"ses_{secrets.token_hex(16)}", agent, user, "", now, now)
        )
        if self._open.setdefault((team, opened.info.id), opened) is not opened:
            raise busy()
        if not name:
            return opened
        may_make = bool(agent) and not is_ours(name)
        try:
            stored = await self._lock(team, name, opened.token, may_make)
        except Refusal:
            del self._open[team, name]
            raise
        except BaseException:
            opened.close("")  # the lock may have been taken all the same
            raise
        if stored is not None:
            opened.load(stored)
        elif not may_make:
            del self._open[team, name]
            raise no_session()
        return opened

    async def cancel(self, team: str, name: str) -> SessionInfo:
        """Asks a running turn to end, and waits a moment for it to."""
        if (opened := self._open.get((team, name))) is not None:
            opened.cancel()
        else:
            await self._ask_to_cancel(team, name)
        for pause in (0.002, 0.01, *[0.05] * 10, *[0.25] * 10):
            await asyncio.sleep(pause)
            if (info := await self.describe(team, name)).status != "running":
                break
        return info

    async def interrupt(self) -> None:
        """The process is stopping. Its turns end as failed, so that they can be resumed elsewhere."""
        for opened in list(self._open.values()):
            opened.cancel(
                Refusal("The gateway stopped before this turn had ended. Resume it.", code="overloaded")
            )
        for _ in range(_CLOSING_SECONDS * 20):
            if not self._open:
                break
            await asyncio.sleep(0.05)

    async def describe(self, team: str, name: str) -> SessionInfo:
        return (await self.read(team, name, chunks=False)).info

    async def delete(self, team: str, name: str) -> None:
        """A turn that is running in it is cancelled first."""
        if (await self.describe(team, name)).status == "running":
            await self.cancel(team, name)
        if (team, name) in self._open:
            raise busy()
        await self._delete(team, name)

    def queue(self, opened: OpenSession) -> None:
        if not opened.lost:
            self._queued[opened] = None
            self._writer = self._writer or asyncio.create_task(self._write_queued())

    @abstractmethod
    async def read(self, team: str, name: str, chunks: bool = True) -> Stored:
        """Raises `no_session()`."""

    @abstractmethod
    async def page(self, team: str, before: tuple[int, str] | None, limit: int) -> list[SessionInfo]:
        """Newest first, by `created` and then `id`."""

    @abstractmethod
    async def facts(self, team: str, user: str) -> list[Fact]: ...

    @abstractmethod
    async def add_fact(self, team: str, user: str, name: str, text: str) -> bool:
        """False if the user has `MAX_FACTS` others."""

    @abstractmethod
    async def delete_facts(self, team: str, user: str, name: str = "") -> int:
        """One, or with no name all."""

    @abstractmethod
    async def _lock(self, team: str, name: str, token: str, may_make: bool) -> Stored | None:
        """Raises `busy()` if another process has it."""

    @abstractmethod
    async def _write(self, writes: Sequence[Write]) -> Sequence[bool]:
        """For each, whether its token still held."""

    @abstractmethod
    async def _delete(self, team: str, name: str) -> None: ...

    @abstractmethod
    async def _ask_to_cancel(self, team: str, name: str) -> None:
        """A turn in another process."""

    @abstractmethod
    async def _keep_up(self) -> None:
        """Until cancelled: removes what has expired, and renews what is open."""

    def _now(self) -> int:
        return self._clock.wall() * 1000 // SECOND

    def _next_batch(self) -> dict[OpenSession, Write]:
        batch, size = {}, 0
        for opened in islice(self._queued, _MAX_WRITES_AT_ONCE):
            batch[opened] = write = opened.next_write()
            if (size := size + len(write.chunk)) > _MAX_BYTES_AT_ONCE:
                break
        return batch

    async def _write_queued(self) -> None:
        try:
            while self._queued:
                batch = self._next_batch()
                try:
                    verdicts = await self._write(list(batch.values()))
                except StoreError as error:
                    if not self._failing:
                        log.error("sessions can't be stored, so turns fail until they can: %s", error)
                    self._failing = True
                    for opened in self._queued:
                        opened.fail(partial(_unstored, opened.info.id))
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                self._failing = False
                for opened, accepted in zip(batch, verdicts, strict=True):
                    del self._queued[opened]
                    if opened.acknowledge(accepted):
                        with suppress(KeyError):
                            del self._open[opened.team, opened.info.id]
                    elif opened.has_more:
                        self._queued[opened] = None
        finally:
            self._writer = None


def require_user(user: str) -> str:
    if len(user) > 256 or not user.isprintable():
        raise invalid("`user` is up to 256 printable characters.")
    return user


def busy() -> Refusal:
    message = "This session has a turn running: wait for it, or cancel it."
    return Refusal(message, code="session_busy", status=409, retry_after=1)


def no_session() -> Refusal:
    """The same for another team's session as for one that never was."""
    return Refusal("Your team has no such session.", code="not_found")


def _unstored(name: str) -> SessionLost:
    message = f"The gateway can't store this turn just now. Resume the session {name} later."
    lost = SessionLost(message, code="store_unavailable")
    lost.final = True  # sent again, it would be a new turn
    return lost


def _taken_over() -> SessionLost:
    return SessionLost(
        "This turn lost its hold on the session, and was not stored.", code="session_busy", status=409
    )
