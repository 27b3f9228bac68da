"""Has teams take turns at a store's connections or thread, so that one team's backlog delays only itself."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from middleware.fair_slots import FairSlots
from middleware.store.base import StoreError


class CommandSlots:
    """Lets `total` commands run at once, of which `per_team` may be one team's."""

    def __init__(self, total: int, per_team: int) -> None:
        self._slots = FairSlots(total, per_team)
        self._failure: str | None = None
        """Why the last command failed, if it did."""
        self._failure_count = 0

    @asynccontextmanager
    async def held_by(self, team: str) -> AsyncIterator[None]:
        """Raises `StoreError` if the store failed during the wait, so that waiters don't time out in turn."""
        failures_before = self._failure_count
        await self._slots.acquire(team)
        if self._failure is not None and self._failure_count > failures_before:
            self._slots.release(team)
            raise StoreError(self._failure)
        try:
            yield
        except StoreError as error:
            self._failure = str(error)
            self._failure_count += 1
            raise
        else:
            self._failure = None
        finally:
            self._slots.release(team)
