"""A semaphore that teams share: each has a queue of its own, and the queues are served in turn.

Nothing is kept of a team that neither holds a slot nor waits for one.
"""

import asyncio
from collections import OrderedDict


class FairSlots:
    """`total` slots, of which one team may hold `per_team`, or by default all."""

    def __init__(self, total: int, per_team: int | None = None) -> None:
        self._free = total
        self._per_team = per_team or total
        self._held: dict[str, int] = {}
        self._queues: dict[str, OrderedDict[asyncio.Future[None], None]] = {}
        """Each team's waiters, the oldest first. The team that has waited longest for a turn is first."""

    def waiting(self, team: str) -> int:
        """How many of the team's callers are waiting."""
        return len(self._queues.get(team, ()))

    async def acquire(self, team: str) -> None:
        """Wait for a slot, which must then be released. A caller that is cancelled has none."""
        if self._free and self._held.get(team, 0) < self._per_team:
            self._take(team)
            return
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(team, OrderedDict())[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():  # the slot came just before the cancellation
                self.release(team)
            elif turn in self._queues.get(team, ()):
                self._leave(team, turn)
            raise

    def release(self, team: str) -> None:
        """Give a slot back. It goes to the waiting team that holds fewest, and among equals in turn."""
        self._free += 1
        self._held[team] -= 1
        if not self._held[team]:
            del self._held[team]
        if team in self._queues:
            self._queues[team] = self._queues.pop(team)  # it goes to the back
        while self._free and self._queues:
            next_team = min(self._queues, key=self._held_by)
            if self._held_by(next_team) >= self._per_team:
                return
            turn = next(iter(self._queues[next_team]))
            self._leave(next_team, turn)
            if not turn.cancelled():
                self._take(next_team)
                turn.set_result(None)

    def _held_by(self, team: str) -> int:
        return self._held.get(team, 0)

    def _take(self, team: str) -> None:
        self._free -= 1
        self._held[team] = self._held.get(team, 0) + 1

    def _leave(self, team: str, turn: asyncio.Future[None]) -> None:
        del self._queues[team][turn]
        if not self._queues[team]:
            del self._queues[team]
