"""One target's circuit breaker, in this process."""

from middleware.clock import SECOND

_LONGEST_REST = 8
"""In cooldowns."""
_LONGEST_HINT_SECONDS = 900


class Breaker:
    """It trips after some failures in a row, or on a wait hint. After its rest, one call at a time probes."""

    def __init__(self, failures: int, cooldown: float) -> None:
        self.threshold, self.cooldown = failures, round(cooldown * SECOND)
        self.failures = self.rests = self.era = self.hinted_until = 0
        self.probing: Trial | None = None
        self.due: int | None = None
        """When its rest ends. None while it is trusted."""

    def is_ready(self, now: int) -> bool:
        return self.due is None or (self.due <= now and self.probing is None)

    def begin(self, now: int) -> "Trial":
        trial = Trial(self, self.era)
        if self.due is not None and self.is_ready(now):
            self.probing = trial
        return trial

    def trip(self, until: int) -> None:
        self.due, self.probing = until, None
        self.era += 1


class Trial:
    """One attempt. If the breaker has tripped since it began, only its hint still counts."""

    __slots__ = ("_breaker", "_era")

    def __init__(self, breaker: Breaker, era: int) -> None:
        self._breaker, self._era = breaker, era

    def answered(self) -> None:
        """A stream may last for minutes, so its first event is enough. One more failure trips it again."""
        if (breaker := self._breaker).era == self._era and breaker.due is not None:
            breaker.due, breaker.probing, breaker.failures = None, None, breaker.threshold - 1

    def succeeded(self) -> None:
        if (breaker := self._breaker).era == self._era:
            breaker.due, breaker.probing = None, None
            breaker.failures = breaker.rests = 0

    def failed(self, now: int, hint: float | None) -> None:
        breaker = self._breaker
        if hint:
            until = now + round(min(hint, _LONGEST_HINT_SECONDS) * SECOND)
            breaker.hinted_until = max(breaker.hinted_until, until)
            breaker.trip(breaker.hinted_until)
        elif breaker.era == self._era:
            breaker.failures += 1
            if breaker.due is not None or breaker.failures >= breaker.threshold:
                breaker.rests = min(2 * breaker.rests or 1, _LONGEST_REST)
                breaker.trip(now + breaker.rests * breaker.cooldown)

    def end(self) -> None:
        """However it went. A probe that proved nothing makes way for another."""
        if self._breaker.probing is self:
            self._breaker.probing = None
