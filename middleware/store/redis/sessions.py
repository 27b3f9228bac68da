"""Sessions and facts in Redis, where any replica can take the next turn.

`lua/sessions.lua` has the rules and the keys. A session's lock is a lease, which its process renews for as
long as the turn runs.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Self

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.store.base import StoreError
from middleware.store.redis.address import RedisAddress
from middleware.store.redis.client import TIMEOUT_TICKS, Argument, RedisClient
from middleware.store.redis.errors import PermanentStoreError
from middleware.store.redis.packing import pairs_of, sortable_time
from middleware.store.redis.scripts import script_of
from middleware.store.sessions.base import FACT_RETENTION_MS, MAX_FACTS, Sessions
from middleware.store.sessions.errors import busy, no_session
from middleware.store.sessions.records import Fact, SessionInfo, Stored, Write

_POLL_SECONDS = 0.1
"""How often to look for turns of this process that another replica was asked to cancel."""
_POLLS_A_MASTER_CHECK = 5
_SWEEP_SECONDS = 60
_MIN_RENEWALS_A_LEASE = 4
_MAX_SECONDS_BETWEEN_RENEWALS = 5
_RENEWED_AT_ONCE = 500
_BYTES_A_TICK = 100_000
"""A large write gets more time, or it could be tried and given up on for ever."""


class RedisSessions(Sessions):
    """The `Sessions` that replicas share. A turn whose process is silent for `lease` seconds is unlocked."""

    def __init__(self, address: RedisAddress, retention: float, lease: float, clock: Clock) -> None:
        super().__init__(retention, clock)
        self._client = RedisClient(address, f"{{{address.prefix}:sessions}}:")
        self._lease_ms = max(round(lease * 1000), 1)
        self._seconds_between_renewals = min(lease / _MIN_RENEWALS_A_LEASE, _MAX_SECONDS_BETWEEN_RENEWALS)
        self._renewed_at = -math.inf
        self._swept_at = -math.inf

    async def __aenter__(self) -> Self:
        try:
            await self._run("cancels")  # any operation would do, to try the connection and the format
        except PermanentStoreError:
            await self._client.close()
            raise
        except StoreError:
            pass  # it is tried again at each use
        return await super().__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        await self._client.close()

    async def read(self, team: str, name: str, chunks: bool = True) -> Stored:
        found = await self._run("read", _in_team(team, name), "all" if chunks else "")
        if found is None:
            raise no_session()
        return _stored(name, found)

    async def page(self, team: str, before: tuple[int, str] | None, limit: int) -> list[SessionInfo]:
        start = "+"  # as ZREVRANGEBYLEX takes it
        if before:
            created, last_name = before
            start = f"({sortable_time(created)} {last_name}"
        return [_info(name.decode(), fields) for name, fields in await self._run("page", team, start, limit)]

    async def facts(self, team: str, user: str) -> list[Fact]:
        facts = []
        for name, value in pairs_of(await self._run("facts", _in_team(team, user))):
            created, _, text = value.decode().partition(" ")
            if int(created) > self._now() - FACT_RETENTION_MS:
                facts.append(Fact(name.decode(), text, int(created)))
        return sorted(facts, key=lambda fact: (fact.created, fact.id))

    async def add_fact(self, team: str, user: str, name: str, text: str) -> bool:
        return bool(await self._run("add_fact", _in_team(team, user), name, text, MAX_FACTS))

    async def delete_facts(self, team: str, user: str, name: str = "") -> int:
        return int(await self._run("delete_facts", _in_team(team, user), name))

    async def _lock(self, team: str, name: str, token: str, may_make: bool) -> Stored | None:
        found = await self._run("lock", _in_team(team, name), token, "make" if may_make else "")
        if found == b"busy":
            raise busy()
        if found is None:
            return None
        return _stored(name, found)

    async def _write(self, writes: Sequence[Write]) -> Sequence[bool]:
        arguments: list[Argument] = []
        for write in writes:
            arguments += (
                _in_team(write.team, write.info.id),
                write.token,
                write.position,
                write.chunk,
                write.status,
                "unlock" if write.unlock else "",
                write.info.agent,
                write.info.user,
            )
        return [bool(accepted) for accepted in await self._run("write", *arguments)]

    async def _delete(self, team: str, name: str) -> None:
        if await self._run("delete", _in_team(team, name)) == b"busy":
            raise busy()

    async def _cancel_elsewhere(self, team: str, name: str) -> None:
        await self._run("cancel", _in_team(team, name))

    async def _maintain(self) -> None:
        for polls in count():
            if polls % _POLLS_A_MASTER_CHECK == 0 and await self._client.has_moved():
                await self._client.disconnect()
            with suppress(StoreError):
                await self._renew_if_due()
                await self._cancel_those_asked()
                await self._sweep_if_due()
            await asyncio.sleep(_POLL_SECONDS)

    async def _renew_if_due(self) -> None:
        if not self._open or time.monotonic() - self._renewed_at <= self._seconds_between_renewals:
            return
        self._renewed_at = time.monotonic()
        sessions = list(self._open.values())
        for start in range(0, len(sessions), _RENEWED_AT_ONCE):
            locks: list[Argument] = []
            for session in sessions[start : start + _RENEWED_AT_ONCE]:
                locks += (_in_team(session.team, session.info.id), session.token)
            await self._run("renew", *locks)

    async def _cancel_those_asked(self) -> None:
        if not self._open:
            return
        tokens = set(await self._run("cancels"))
        if not tokens:
            return
        for session in list(self._open.values()):
            if session.token.encode() in tokens:
                session.cancel()

    async def _sweep_if_due(self) -> None:
        if time.monotonic() - self._swept_at <= _SWEEP_SECONDS:
            return
        self._swept_at = time.monotonic()
        removed = await self._run("sweep", FACT_RETENTION_MS)
        if removed:
            self._swept_at = -math.inf  # there may be more

    async def _run(self, operation: str, *arguments: Argument) -> Any:
        # The script reads Redis's clock, unless a test has one of its own.
        now = "" if self._clock is SYSTEM_CLOCK else self._now()
        head = (operation, now, self._retention_ms, self._lease_ms)
        size = sum(len(argument) for argument in arguments if isinstance(argument, bytes))
        ticks = TIMEOUT_TICKS + size // _BYTES_A_TICK
        script = script_of("sessions")
        return await self._client.with_timeout(lambda: self._client.run(script, *head, *arguments), ticks)


def _in_team(team: str, name: str) -> str:
    """How the script names a team's session or user."""
    return f"{team}\n{name}"


def _stored(name: str, found: Any) -> Stored:
    fields, chunks = found
    return Stored(_info(name, fields), chunks)


def _info(name: str, fields: Sequence[bytes]) -> SessionInfo:
    agent, user, status, created, updated = (field.decode() for field in fields)
    return SessionInfo(name, agent, user, status, int(created), int(updated))
