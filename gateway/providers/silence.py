"""What one target's silence means: how long its answers take, and whose unanswered calls are free.

A model may think for minutes before an unstreamed reply, so a wait means nothing until it is longer than
those that were answered. A team that hangs up on a healthy target looks just like the only caller of a
mute one. It is believed until the target answers, and then not again for a while.
"""

from middleware.clock import SECOND

_REMEMBERED = 600 * SECOND
_MINUTE = 60 * SECOND


class Silence:
    """It has a bounded number of entries for each team. Times are the clock's nanoseconds."""

    def __init__(self) -> None:
        self._slowest: dict[tuple[str | None, bool], dict[int, int]] = {}
        """Each recent minute's longest wait, by team (None for all) and by whether it was a stream's."""
        self._excused: set[str] = set()
        self._charged_until: dict[str, int] = {}

    def note_slow_answer(self, team: str, stream: bool, waited: int, now: int) -> None:
        minute = now // _MINUTE
        for whose in (team, None):
            waits = self._slowest.setdefault((whose, stream), {})
            if minute not in waits:
                waits = _recent(waits, now)
                self._slowest[whose, stream] = waits
            waits[minute] = max(waited, waits.get(minute, 0))

    def slowest_answer(self, team: str | None, stream: bool, now: int) -> int:
        """Returns the longest recent wait that ended in an answer, of one team or with None of any."""
        waits = self._slowest.get((team, stream), {})
        return max(_recent(waits, now).values(), default=0)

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


def _recent(waits: dict[int, int], now: int) -> dict[int, int]:
    first_minute = (now - _REMEMBERED) // _MINUTE
    return {minute: wait for minute, wait in waits.items() if minute >= first_minute}
