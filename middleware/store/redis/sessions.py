"""Sessions in Redis, where any replica can take the next turn. The rules are in `lua/sessions.lua`."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Self

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.store.base import StoreError
from middleware.store.redis.address import RedisAddress
from middleware.store.redis.client import PATIENCE, RedisClient, Unfit, script_of
from middleware.store.sessions import (
    FACT_RETENTION_MS,
    MAX_FACTS,
    Fact,
    SessionInfo,
    Sessions,
    Stored,
    Write,
    busy,
    no_session,
)

_POLL_SECONDS = 0.1
"""For turns that another replica was asked to cancel."""
_POLLS_A_MASTER_CHECK = 5
_SWEEP_SECONDS = 60
_RENEWED_AT_ONCE = 500
_BYTES_A_TICK = 100_000
"""A large write gets longer, or it could be tried and given up on for ever."""


class RedisSessions(Sessions):
    def __init__(self, address: RedisAddress, retention: float, lease: float, clock: Clock) -> None:
        super().__init__(retention, clock)
        self._link = RedisClient(address, f"{{{address.prefix}:sessions}}:")
        self._lease = lease

    async def __aenter__(self) -> Self:
        try:
            await self._ask("cancels")
        except Unfit:
            await self._link.close()
            raise
        except StoreError:
            pass  # it is tried again at each use
        return await super().__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        await self._link.close()

    async def read(self, team: str, name: str, chunks: bool = True) -> Stored:
        if (found := await self._ask("read", f"{team}\n{name}", "all" if chunks else "")) is None:
            raise no_session()
        return Stored(_info(name, found[0]), found[1])

    async def page(self, team: str, before: tuple[int, str] | None, limit: int) -> list[SessionInfo]:
        start = f"({before[0]:015} {before[1]}" if before else "+"
        return [_info(name.decode(), fields) for name, fields in await self._ask("page", team, start, limit)]

    async def facts(self, team: str, user: str) -> list[Fact]:
        flat, facts = [each.decode() for each in await self._ask("facts", f"{team}\n{user}")], []
        for name, value in zip(flat[::2], flat[1::2], strict=True):
            created, _, text = value.partition(" ")
            if int(created) > self._now() - FACT_RETENTION_MS:
                facts.append(Fact(name, text, int(created)))
        return sorted(facts, key=lambda fact: (fact.created, fact.id))

    async def add_fact(self, team: str, user: str, name: str, text: str) -> bool:
        return bool(await self._ask("add_fact", f"{team}\n{user}", name, text, MAX_FACTS))

    async def delete_facts(self, team: str, user: str, name: str = "") -> int:
        return int(await self._ask("delete_facts", f"{team}\n{user}", name))

    async def _lock(self, team: str, name: str, token: str, may_make: bool) -> Stored | None:
        if (
            found := await self._ask("lock", f"{team}\n{name}", token, "make" if may_make else "")
        ) == b"busy":
            raise busy()
        return found and Stored(_info(name, found[0]), found[1])

    async def _write(self, writes: Sequence[Write]) -> Sequence[bool]:
        arguments: list[bytes | str | int] = []
        for team, info, token, position, chunk, status, unlock in writes:
            arguments += (
                f"{team}\n{info.id}",
                token,
                position,
                chunk,
                status,
                "unlock" if unlock else "",
                info.agent,
                info.user,
            )
        return list(map(bool, await self._ask("write", *arguments)))

    async def _delete(self, team: str, name: str) -> None:
        if await self._ask("delete", f"{team}\n{name}") == b"busy":
            raise busy()

    async def _ask_to_cancel(self, team: str, name: str) -> None:
        await self._ask("cancel", f"{team}\n{name}")

    async def _keep_up(self) -> None:
        renewed_at = swept_at = -float("inf")
        for polls in count():
            if polls % _POLLS_A_MASTER_CHECK == 0 and await self._link.has_moved():
                await self._link.disconnect()
            with suppress(StoreError):
                if self._open and time.monotonic() - renewed_at > min(self._lease / 4, 5):
                    renewed_at = time.monotonic()
                    await self._renew()
                if self._open and (tokens := set(await self._ask("cancels"))):
                    for opened in [each for each in self._open.values() if each.token.encode() in tokens]:
                        opened.cancel()
                if time.monotonic() - swept_at > _SWEEP_SECONDS:
                    swept_at = time.monotonic()
                    if await self._ask("sweep", FACT_RETENTION_MS):
                        swept_at -= _SWEEP_SECONDS
            await asyncio.sleep(_POLL_SECONDS)

    async def _renew(self) -> None:
        locks = [
            part for (team, name), opened in self._open.items() for part in (f"{team}\n{name}", opened.token)
        ]
        for start in range(0, len(locks), 2 * _RENEWED_AT_ONCE):
            await self._ask("renew", *locks[start : start + 2 * _RENEWED_AT_ONCE])

    async def _ask(self, operation: str, *arguments: bytes | str | int) -> Any:
        now = "" if self._clock is SYSTEM_CLOCK else self._now()
        head = (operation, now, self._retention_ms, max(round(self._lease * 1000), 1))
        patience = PATIENCE + sum(len(each) for each in arguments if isinstance(each, bytes)) // _BYTES_A_TICK
        return await self._link.in_time(
            lambda: self._link.run(script_of("sessions"), *head, *arguments), patience
        )


def _info(name: str, fields: Sequence[bytes]) -> SessionInfo:
    agent, user, status, created, updated = (each.decode() for each in fields)
    return SessionInfo(name, agent, user, status, int(created), int(updated))
