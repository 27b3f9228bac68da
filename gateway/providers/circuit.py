"""One circuit of a breaker: a run of failures, and how long it keeps calls away.

A circuit opens after some failures in a row, or at once if the provider sends `retry-after`. When its
cooldown is over it is half open: one call at a time probes it. A good probe closes it, and a failed one
opens it for twice as long.
"""

_MAX_COOLDOWNS = 8
"""The longest that failures keep a circuit open, as a multiple of its cooldown."""


class Circuit:
    """Its `Breaker` decides which attempts count. Times are the clock's nanoseconds."""

    def __init__(self) -> None:
        self.failures = 0
        self.failed_at = 0
        self.open_until: int | None = None
        """When a probe may be sent. None while the circuit is closed."""
        self.first_opening = 0
        self.opening = 0
        """Which of its breaker's openings was this circuit's latest."""
        self.retry_after_until = 0
        """The end of the longest wait that the provider has asked for."""
        self.probe: object = None
        self._probe_until = 0
        self._cooldowns = 0

    def is_ready(self, now: int) -> bool:
        """Whether the circuit is closed, or is half open with no probe in flight."""
        if self.open_until is None:
            return True
        return self.open_until <= now and (self.probe is None or self._probe_until <= now)

    def offer_probe(self, probe: object, now: int, cooldown: int) -> None:
        """Takes a probe if one is due. A slow call must not keep the rest away, so its turn ends in time."""
        if self.open_until is not None and self.is_ready(now):
            self.probe = probe
            self._probe_until = now + max(self._cooldowns, 1) * cooldown

    def cool_down(self, now: int, cooldown: int, opening: int) -> None:
        """Opens the circuit for twice as long as the last time."""
        doubled = max(2 * self._cooldowns, 1)
        self._cooldowns = min(doubled, _MAX_COOLDOWNS)
        self._open(now + self._cooldowns * cooldown, opening)

    def wait(self, until: int, opening: int) -> None:
        """Opens the circuit for as long as the provider has asked."""
        self.retry_after_until = max(self.retry_after_until, until)
        self._open(self.retry_after_until, opening)

    def close(self, *, failures: int) -> None:
        """With some `failures` still counted, it is on trial, and remembers its last cooldown."""
        self.open_until = None
        self.retry_after_until = 0
        self.probe = None
        self.failures = failures
        if not failures:
            self._cooldowns = 0

    def _open(self, until: int, opening: int) -> None:
        self.open_until = until
        self.probe = None
        self.first_opening = self.first_opening or opening
        self.opening = opening
