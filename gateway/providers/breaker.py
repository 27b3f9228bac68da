"""The circuit breaker of one target, in this process.

A circuit opens after some failures in a row, or at once if the provider sends `retry-after`. When its
cooldown is over it is half open: one call at a time probes it. A good probe closes it, and a failed one
opens it for twice as long. An attempt that began before the circuit last opened is old news, and only its
`retry-after` still counts.
"""

from middleware.clock import SECOND

_MAX_COOLDOWNS = 8
"""The longest that failures keep a circuit open, as a multiple of its cooldown."""
_MAX_RETRY_AFTER_SECONDS = 900


class Breaker:
    """The state of one circuit. Attempts change it through the `Permit` that `begin` gives them."""

    def __init__(self, *, failures: int, cooldown: float) -> None:
        """The circuit opens after `failures` in a row, for `cooldown` seconds at first."""
        self.threshold = failures
        self.cooldown_ns = round(cooldown * SECOND)
        self.failures = 0
        self.cooldowns = 0
        """How many cooldowns the circuit last opened for. A success resets it."""
        self.times_opened = 0
        self.open_until: int | None = None
        """When a probe may be sent. None while the circuit is closed."""
        self.retry_after_until = 0
        """The end of the longest wait that the provider has asked for."""
        self.probe: Permit | None = None

    def is_ready(self, now: int) -> bool:
        """Whether the circuit is closed, or is half open with no probe in flight."""
        return self.open_until is None or (self.open_until <= now and self.probe is None)

    def begin(self, now: int) -> "Permit":
        """Starts an attempt. It never refuses, since a target whose circuit is open is the last resort."""
        permit = Permit(self)
        if self.open_until is not None and self.is_ready(now):
            self.probe = permit
        return permit

    def open(self, until: int) -> None:
        self.open_until = until
        self.probe = None
        self.times_opened += 1


class Permit:
    """How one attempt reports to its breaker. Call `release` at the end, however the attempt went."""

    __slots__ = ("_breaker", "_times_opened")

    def __init__(self, breaker: Breaker) -> None:
        self._breaker = breaker
        self._times_opened = breaker.times_opened

    def stream_started(self) -> None:
        """Closes the circuit now, since a stream may last for minutes. One more failure opens it again."""
        breaker = self._breaker
        if breaker.times_opened == self._times_opened and breaker.open_until is not None:
            breaker.open_until = None
            breaker.probe = None
            breaker.failures = breaker.threshold - 1

    def succeeded(self) -> None:
        breaker = self._breaker
        if breaker.times_opened == self._times_opened:
            breaker.open_until = None
            breaker.probe = None
            breaker.failures = 0
            breaker.cooldowns = 0

    def failed(self, now: int, retry_after: float | None) -> None:
        """`retry_after` is the wait that the provider asked for, in seconds."""
        breaker = self._breaker
        if retry_after:
            until = now + round(min(retry_after, _MAX_RETRY_AFTER_SECONDS) * SECOND)
            breaker.retry_after_until = max(breaker.retry_after_until, until)
            breaker.open(breaker.retry_after_until)
        elif breaker.times_opened == self._times_opened:
            breaker.failures += 1
            if breaker.open_until is not None or breaker.failures >= breaker.threshold:
                doubled = max(2 * breaker.cooldowns, 1)
                breaker.cooldowns = min(doubled, _MAX_COOLDOWNS)
                breaker.open(now + breaker.cooldowns * breaker.cooldown_ns)

    def release(self) -> None:
        """Lets another call probe, if this one was the probe and proved nothing."""
        if self._breaker.probe is self:
            self._breaker.probe = None
