"""One config's approvals: keeps them going in the background, and counts those that are pending."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from gateway.runtime.webhooks import ApprovalAnnouncer
from middleware.governance.approvals import Approvals
from middleware.store.base import StoreError

_SWEEP_SECONDS = 10


class ApprovalUpkeep:
    """While it is open, approvals that nobody decided are expired, and old ones are removed."""

    def __init__(self, approvals: Approvals, announcer: ApprovalAnnouncer | None) -> None:
        self.approvals = approvals
        self._announcer = announcer

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(self._sweep_forever())
        try:
            yield
        finally:
            sweeper.cancel()
            await asyncio.wait([sweeper])
            await self.approvals.close()
            if self._announcer is not None:
                await self._announcer.close()

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(StoreError):
                more_to_sweep = True
                while more_to_sweep:
                    more_to_sweep = await self.approvals.sweep()


class PendingApprovals:
    """How many approvals wait for a person, as of the last `refresh`."""

    def __init__(self, approvals: Approvals, teams: Sequence[str]) -> None:
        """`teams` are those that can ask for one. With none, the store is never read."""
        self._approvals = approvals
        self._teams = teams
        self._counts: dict[str, int] = {}

    async def refresh(self) -> None:
        """Reads the store. While it is down, the counts stay as they last stood."""
        if self._teams:
            with suppress(StoreError):
                self._counts = await self._approvals.count_pending()

    def by_team(self) -> dict[str, int]:
        return {team: self._counts.get(team, 0) for team in self._teams}

    def total(self) -> int:
        """This also counts those of teams that are no longer in the config."""
        return sum(self._counts.values())
