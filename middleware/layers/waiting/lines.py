"""Who waits where: the bookkeeping of the queue. It never asks the store, and never awaits.

- A line that has waiters is either ready or parked. An empty line is dropped.
- A team is in `ready_teams` exactly while it has a ready line.
- A counter is in `contended` exactly while some waiter is counted as waiting for it.
"""

import asyncio
from collections.abc import Callable, Iterable
from itertools import islice

from middleware.context import ModelCall
from middleware.layers.waiting.state import Contention, CounterKey, Line, Team, Waiter, counters_of, is_narrow
from middleware.limits.counters import Full


class Lines:
    """All the lines of one queue. It calls `on_change` whenever some call may have become able to go on."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.teams: dict[str, Team] = {}
        self.ready_teams: dict[Team, None] = {}
        self.contended: dict[CounterKey, Contention] = {}
        self.unblocked: set[Contention] = set()
        """Contended counters that have lost a blocker, and still have parked lines."""
        self.places_taken = 0

    def contended_for(self, call: ModelCall) -> list[CounterKey]:
        """Those of a call's counters that others wait for."""
        return [counter for counter in counters_of(call, call.claims) if counter in self.contended]

    # Joining and leaving.

    def team_of(self, call: ModelCall, share: float, virtual_time: float) -> Team:
        """The team of a call that is about to join. An idle team has saved up no turns."""
        team = self.teams.get(call.team)
        if team is None:
            team = Team(share=share, tag=virtual_time)
            self.teams[call.team] = team
        if not team.places:
            team.tag = max(team.tag, virtual_time)
        return team

    def join(
        self, call: ModelCall, team: Team, places: int, refusal: Full, waits_for: Iterable[CounterKey]
    ) -> Waiter:
        """Puts a call at the end of its line."""
        counters = counters_of(call, call.claims)
        line = team.lines.setdefault(counters, Line(team, counters))
        admission = asyncio.get_running_loop().create_future()
        waiter = Waiter(call=call, line=line, admission=admission, places=places, refusal=refusal)
        self._count_as_waiting(waiter, waits_for)
        line.waiters.append(waiter)
        if len(line.waiters) == 1:
            self._make_ready(line, first=False)
        team.places += places
        self.places_taken += places
        return waiter

    def leave(self, waiter: Waiter) -> None:
        """Removes every trace of a waiter. It can be called twice."""
        line = waiter.line
        line.team.places -= waiter.places
        self.places_taken -= waiter.places
        waiter.places = 0
        self.unblock(waiter)
        if waiter.in_line:
            was_first = waiter is line.waiters[0]
            if waiter is line.waiters[-1]:
                line.waiters.pop()  # `remove` would search the whole line
            else:
                line.waiters.remove(waiter)
            waiter.in_line = False
            if was_first:
                self._make_ready(line, first=True)
        while waiter.waits_for:
            counter = waiter.waits_for.pop()
            contention = self.contended[counter]
            contention.waiter_count -= 1
            if not contention.waiter_count:
                del self.contended[counter]

    def forget_teams_if_empty(self) -> None:
        if not self.places_taken:
            self.teams.clear()

    def take_first(self, line: Line) -> None:
        """Takes the first waiter out of a line, to ask the store. The line's next turn is its team's last."""
        waiter = line.waiters.popleft()
        self._make_ready(line, first=False)
        waiter.in_line = False

    def put_back(self, waiter: Waiter) -> None:
        """Returns a refused waiter to the front of its line, whose turn is then its team's next."""
        # Meanwhile its line may have been dropped as empty, and even begun anew.
        line = waiter.line.team.lines.setdefault(waiter.line.counters, waiter.line)
        waiter.line = line
        line.waiters.appendleft(waiter)
        waiter.in_line = True
        self._make_ready(line, first=True)

    def _count_as_waiting(self, waiter: Waiter, counters: Iterable[CounterKey]) -> None:
        for counter in set(counters) - waiter.waits_for:
            contention = self.contended.setdefault(counter, Contention(waiter.refusal))
            contention.waiter_count += 1
            waiter.waits_for.add(counter)

    # Blocking counters.

    def block(self, waiter: Waiter, refusal: Full, counters: frozenset[CounterKey]) -> None:
        """Makes a refused waiter the next at these counters."""
        waiter.blocks = counters
        waiter.refusal = refusal
        self._count_as_waiting(waiter, counters)
        for counter in counters:
            contention = self.contended[counter]
            contention.refusal = refusal
            contention.blockers.add(waiter)

    def unblock(self, waiter: Waiter) -> None:
        """Ends a waiter's blocks, and its wait to ask again."""
        if waiter.retry_timer is not None:
            waiter.retry_timer.cancel()
        for counter in waiter.blocks:
            contention = self.contended[counter]
            contention.blockers.discard(waiter)
            if contention.parked_lines:
                self.unblocked.add(contention)
                self._on_change()
        waiter.blocks = frozenset()
        waiter.retry_timer = None

    def blocked_by_another(self, waiter: Waiter) -> Contention | None:
        """The contention at one of the waiter's narrow counters, if other waiters block that counter."""
        for counter in waiter.line.counters:
            contention = self.contended.get(counter)
            if contention is None or not is_narrow(counter):
                continue
            if contention.blockers and waiter not in contention.blockers:
                return contention
        return None

    def wake(self, waiter: Waiter) -> None:
        """Lets a refused waiter ask again now. It keeps its blocks until it has."""
        if waiter.retry_timer is not None:
            waiter.retry_timer.cancel()
            waiter.retry_timer = None
            self._make_ready(waiter.line, first=True)

    # Ready lines and parked lines.

    def park(self, line: Line) -> None:
        """Gives a line no more turns, until it is woken or unparked."""
        line.team.ready_lines.pop(line, None)
        if not line.team.ready_lines:
            self.ready_teams.pop(line.team, None)

    def unpark_some(self, most: int) -> None:
        """Readies up to `most` lines at each unblocked counter. It will probably be blocked again at once."""
        for contention in list(self.unblocked):
            if not contention.blockers:
                lines = list(islice(contention.parked_lines, most))
                for line in reversed(lines):
                    del contention.parked_lines[line]
                    self._make_ready(line, first=True)
            if contention.blockers or not contention.parked_lines:
                self.unblocked.remove(contention)

    def _make_ready(self, line: Line, first: bool) -> None:
        """Gives a line its team's first or last turn, or drops the line if it is empty."""
        if line.waiters:
            team = line.team
            team.ready_lines[line] = None
            team.ready_lines.move_to_end(line, last=not first)
            self.ready_teams[team] = None
        else:
            self._drop(line)
        self._on_change()

    def _drop(self, line: Line) -> None:
        self.park(line)
        for counter in line.counters & self.contended.keys():
            self.contended[counter].parked_lines.pop(line, None)
        if line.team.lines.get(line.counters) is line:
            del line.team.lines[line.counters]
