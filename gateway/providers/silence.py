"""What one target's silence means: how long its answers take, and whose unanswered calls are free.

A model may think for minutes before an unstreamed reply, so a wait means nothing until it is longer than
those that were answered. A team that hangs up on a healthy target looks just like the only caller of a
mute one. It is believed until the target answers, and then not again for a while.
"""

from typing import NamedTuple

from middleware.clock import SECOND

_REMEMBERED = 600 * SECOND


class _Wait(NamedTuple):
    length: int
    forgotten_at: int


class Silence:
    """It has at most a few entries for each team. Times are the clock's nanoseconds."""

    def __init__(self) -> None:
        self._slowest: dict[tuple[str | None, bool], _Wait] = {}
        """By team, or None for all teams, and by whether the call was streamed."""
        self._excused: set[str] = set()
        self._charged_until: dict[str, int] = {}

    def note_slow_answer(self, team: str, stream: bool, waited: int, now: int) -> None:
        for whose in (team, None):
            if waited >= self.slowest_answer(whose, stream, now):
                self._slowest[whose, stream] = _Wait(waited, now + _REMEMBERED)

    def slowest_answer(self, team: str | None, stream: bool, now: int) -> int:
        """Returns the longest recent wait that ended in an answer, of one team or with None of any."""
        wait = self._slowest.get((team, stream))
        return wait.length if wait is not None and now < wait.forgotten_at else 0

    def excuse(self, team: str, now: int) -> bool:
        """Whether a call is free on its own team's word that the target is mute."""
        if now < self._charged_until.get(team, 0):
            return False
        self._excused.add(team)
        return True

    def end(self, now: int, *, was_confirmed: bool) -> None:
        """Notes that the target has answered. `was_confirmed` is whether a second team found it unwell."""
        if not was_confirmed:
            for team in self._excused:
                self._charged_until[team] = now + _REMEMBERED
        self._excused.clear()
