"""Keeps the admin listener's large answers from holding up calls, however many are asked for at once."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from itertools import islice
from typing import TypeVar

_ITEMS_AT_ONCE = 100

Item = TypeVar("Item")


class Pacer:
    """All who share one do one small piece of work between them in each pass of the event loop."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def pause(self) -> None:
        async with self._turn:
            await asyncio.sleep(0)

    async def parts(self, items: Iterable[Item]) -> AsyncIterator[list[Item]]:
        """Yields the items in short lists, with a pause between each two."""
        remaining = iter(items)
        while True:
            part = list(islice(remaining, _ITEMS_AT_ONCE))
            if part:
                yield part
            if len(part) < _ITEMS_AT_ONCE:
                return
            await self.pause()


class SharedRefresh:
    """Runs `refresh` for its callers, one run at a time. Those who wait together share the next run."""

    def __init__(self, refresh: Callable[[], Awaitable[None]]) -> None:
        self._refresh = refresh
        self._running = asyncio.Lock()
        self._last_begun = 0
        self._last_ended = 0

    async def __call__(self) -> None:
        """Returns after a run that began after this call did."""
        begun_before = self._last_begun
        async with self._running:
            if self._last_ended <= begun_before:
                self._last_begun += 1
                await self._refresh()
                self._last_ended = self._last_begun
