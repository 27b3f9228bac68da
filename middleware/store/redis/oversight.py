"""Approvals and the audit log in Redis, where any replica can decide and resume: see `lua/oversight.lua`."""

import secrets
from collections.abc import Sequence
from typing import Any

from middleware.store import oversight
from middleware.store.oversight import Line, OversightStore, Record, TooManyPending
from middleware.store.redis.address import RedisAddress
from middleware.store.redis.client import RedisClient, script_of


class RedisOversight(OversightStore):
    def __init__(self, address: RedisAddress) -> None:
        self._link = RedisClient(address, f"{{{address.prefix}:oversight}}:")

    async def check(self) -> None:
        if await self._link.has_moved():
            await self._link.disconnect()

    async def close(self) -> None:
        await self._link.close()

    async def read(self, name: str) -> bytes | None:
        data: bytes | None = await self._ask("read", name)
        return data

    async def swap(self, revision: str, new: Record, lines: Sequence[Line]) -> bool:
        await self.check()  # a deposed master would take a second decision
        fields = (new.name, new.revision, new.team, int(new.pending), f"{new.due:015}", new.data)
        bounds = (oversight.MAX_PENDING, oversight.MAX_ENTRIES)
        if (answer := await self._ask("swap", revision, *fields, *bounds, *_flat(lines))) == b"full":
            raise TooManyPending
        return bool(answer)

    async def pending(self, after: tuple[int, str], limit: int) -> list[bytes]:
        return list(
            await self._ask(
                "page", "pending", f"({after[0]:015} {after[1]}", "+", limit, oversight.PAGE_BYTES
            )
        )

    async def due(self, now: int, limit: int) -> list[bytes]:
        return list(await self._ask("page", "due", "-", f"({now + 1:015}", limit, oversight.PAGE_BYTES))

    async def count_pending(self) -> dict[str, int]:
        flat = await self._ask("counts")
        return {team.decode(): int(count) for team, count in zip(flat[::2], flat[1::2], strict=True)}

    async def append(self, lines: Sequence[Line]) -> None:
        await self._ask("append", oversight.MAX_ENTRIES, *_flat(lines))

    async def lines(self, shelves: Sequence[str], before: int, limit: int) -> list[tuple[int, bytes]]:
        flat = [part for shelf in await self._ask("lines", before, limit, *shelves) for part in shelf]
        return sorted(zip(map(int, flat[1::2]), flat[::2], strict=True), reverse=True)[:limit]

    async def register(self, known: str) -> tuple[str, dict[str, bytes]] | None:
        version, flat = await self._ask("register", known)
        entries = {name.decode(): data for name, data in zip(flat[::2], flat[1::2], strict=True)}
        return None if version.decode() == known else (version.decode(), entries)

    async def enter(self, name: str, old: bytes, new: bytes, lines: Sequence[Line]) -> bool:
        await self.check()
        version = secrets.token_hex(8)
        return bool(await self._ask("enter", name, old, new, version, oversight.MAX_ENTRIES, *_flat(lines)))

    async def lead(self, process: str, milliseconds: int) -> bool:
        return bool(await self._ask("lead", process, milliseconds))

    async def _ask(self, operation: str, *arguments: bytes | str | int) -> Any:
        return await self._link.in_time(lambda: self._link.run(script_of("oversight"), operation, *arguments))


def _flat(lines: Sequence[Line]) -> list[str | bytes]:
    return [part for line in lines for part in line]
