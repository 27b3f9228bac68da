"""The circuit breaker of one target, in this process.

A request can cause nearly any failure, so a failure counts first against a circuit of its own team and kind
of call. The circuit that all teams share opens only on what no request can cause, or on failures that a
second team confirms while nobody is served. An attempt that began before a circuit last opened is old news
to it, and only its `retry-after` still counts.
"""

import logging
from enum import Enum, auto
from typing import NamedTuple

from gateway.config import schema
from gateway.providers.circuit import Circuit
from gateway.providers.silence import Silence
from middleware.clock import SECOND

_MAX_RETRY_AFTER_SECONDS = 900
_MAX_CIRCUITS_PER_TEAM = 16
_RECENT = 60 * SECOND
"""How long a failure waits for a second team's, and how long a success speaks against a failure."""
_FORGOTTEN_AFTER = _MAX_RETRY_AFTER_SECONDS * SECOND

log = logging.getLogger("scallion")


class Blame(Enum):
    """What may have caused a failure."""

    CALL = auto()
    EITHER = auto()
    PROVIDER = auto()


class CallKind(NamedTuple):
    """The calls that share a circuit: one team's, which a provider would treat alike."""

    team: str
    stream: bool | None
    """None stands for both. Only a wait means something else for a stream than for a whole reply."""
    is_large: bool
    options: int
    """A hash of the rest, since that is the caller's text, of any length."""


class Failure(NamedTuple):
    """A failed attempt, as evidence."""

    blame: Blame
    outcome: str
    is_a_wait: bool
    """Whether we gave up waiting, as opposed to getting an error."""
    retry_after: float | None = None
    """The wait that the provider asked for, in seconds."""


class _Report(NamedTuple):
    """One team's failures since the target last served anyone."""

    failures: int
    counts_until: int
    retry_after_until: int


class Breaker:
    """What is known of one target's health. `began` is always the value of `openings` at an attempt's start.

    While `is_troubled` is false, every call may go ahead, and a success need only add one to `answers`.
    """

    def __init__(self, label: str, settings: schema.Breaker) -> None:
        """`label` names the target in the log."""
        self.is_troubled = False
        self.is_resting = False
        """Whether a circuit is open on evidence about the provider, and nobody has been served since."""
        self.answers = 0
        self.openings = 0
        self.silence = Silence()
        self._label = label
        self._shared = Circuit()
        self._by_team: dict[str, dict[CallKind, Circuit]] = {}
        self._reports: dict[str, _Report] = {}
        self._served_at = 0
        self._openings_when_served = 0
        self._openings_when_rested = 0
        self._swept_at = 0
        self._last_prober = ""
        self._last_prober_waits_until = 0
        self.configure(settings)

    def configure(self, settings: schema.Breaker) -> None:
        self._threshold = settings.failures
        self._cooldown = round(settings.cooldown * SECOND)
        self.shortest_silence = round(settings.silence * SECOND)

    @property
    def is_open_for_all(self) -> bool:
        return self._shared.open_until is not None

    # Choosing a target.

    def is_ready(self, kind: CallKind, now: int) -> bool:
        """Whether each of the call's circuits is closed, or would take it as a probe."""
        if self.is_open_for_all and kind.team == self._last_prober and now < self._last_prober_waits_until:
            return False
        return all(circuit.is_ready(now) for circuit in self._circuits(kind))

    def open_until(self, kind: CallKind) -> int:
        return max(circuit.open_until or 0 for circuit in self._circuits(kind))

    def retry_after_until(self, kind: CallKind) -> int:
        return max(circuit.retry_after_until for circuit in self._circuits(kind))

    def begin(self, kind: CallKind, probe: object, now: int) -> None:
        """Makes an attempt the probe of its half-open circuits. Call `release` however it ends."""
        if self.is_ready(kind, now):
            for circuit in self._circuits(kind):
                circuit.offer_probe(probe, now, self._cooldown)

    def release(self, kind: CallKind, probe: object, now: int) -> None:
        """Lets another call probe, if this one was the probe and proved nothing."""
        if self._shared.probe is probe:
            self._let_others_probe_first(kind.team, now)
        for circuit in self._circuits(kind):
            if circuit.probe is probe:
                circuit.probe = None

    # Learning from an attempt.

    def stream_started(self, kind: CallKind, began: int, now: int) -> None:
        """Closes the circuits now, since a stream may last for minutes. One more failure opens them again."""
        self.silence.end(now, was_confirmed=self.is_open_for_all)
        self._note_answer(began, now)
        for circuit in self._circuits(kind):
            if circuit.open_until is not None and circuit.opening <= began:
                circuit.close(failures=self._threshold - 1)

    def succeeded(self, kind: CallKind, began: int, now: int) -> None:
        if not kind.stream:  # a stream that began before a silence may well end during it
            self.silence.end(now, was_confirmed=self.is_open_for_all)
        self._note_answer(began, now)
        if self._shared.opening <= began:
            self._shared.close(failures=0)
        if not self.is_resting:
            self._reports.clear()
        own = self._by_team.get(kind.team, {})
        for key in _keys_of(kind):
            if key in own and own[key].opening <= began:
                del own[key]
        if not own:
            self._by_team.pop(kind.team, None)
        if now - self._swept_at >= _RECENT:
            self._forget_unused_circuits(now)
        self.is_troubled = bool(self._by_team) or self.is_resting

    def failed(self, kind: CallKind, failure: Failure, began: int, now: int) -> None:
        self.is_troubled = True
        own = self._own_circuit(kind if failure.is_a_wait else kind._replace(stream=None))
        own.failed_at = now
        wait_until = 0
        if failure.retry_after:
            wait_until = now + round(min(failure.retry_after, _MAX_RETRY_AFTER_SECONDS) * SECOND)
        is_evidence = self._is_about_the_provider(failure.blame, own, now)
        is_an_outage = False
        if is_evidence:
            is_an_outage = self._add_report(kind.team, now, wait_until) >= self._threshold

        if wait_until:
            own.wait(wait_until, self._next_opening())
        elif own.opening <= began:
            own.failures += 1
            if own.open_until is not None or own.failures >= self._threshold or is_an_outage:
                own.cool_down(now, self._cooldown, self._next_opening())
        if not is_evidence:
            return

        if failure.blame is Blame.PROVIDER:
            if self._shared.opening <= began and (is_an_outage or self.is_open_for_all):
                self._shared.cool_down(now, self._cooldown, self._next_opening())
        elif not kind.is_large:  # several teams' large prompts may fail where a small one would not
            self._open_if_confirmed(kind.team, is_an_outage, began, now)
        if not self.is_resting and (own.open_until is not None or self.is_open_for_all):
            self.is_resting = True
            self._openings_when_rested = self.openings
            log.warning("%s is unhealthy (%s), so other targets go first", self._label, failure.outcome)

    def _is_about_the_provider(self, blame: Blame, own: Circuit, now: int) -> bool:
        """Calls that go on failing while others are served have shown that the fault is their own."""
        if blame is not Blame.EITHER:
            return blame is Blame.PROVIDER
        others_were_served = 0 < own.first_opening <= self._openings_when_served
        return not (others_were_served and now - self._served_at < _RECENT)

    def _add_report(self, team: str, now: int, wait_until: int) -> int:
        """Returns how many failures the teams have had of late, with nobody served in between."""
        self._reports = {name: each for name, each in self._reports.items() if now < each.counts_until}
        earlier = self._reports.get(team)
        failures = earlier.failures + 1 if earlier else 1
        self._reports[team] = _Report(failures, max(now + _RECENT, wait_until), wait_until)
        return sum(report.failures for report in self._reports.values())

    def _open_if_confirmed(self, team: str, is_an_outage: bool, began: int, now: int) -> None:
        others = [report for name, report in self._reports.items() if name != team]
        others_wait_until = max((report.retry_after_until for report in others), default=0)
        # All wait only for as long as two teams have been told to.
        wait_until = min(self._reports[team].retry_after_until, others_wait_until)
        if wait_until > now:
            self._shared.wait(wait_until, self._next_opening())
        elif self._shared.opening > began:
            return
        elif self.is_open_for_all:
            if self._shared.probe is not None:
                self._shared.cool_down(now, self._cooldown, self._next_opening())
                self._let_others_probe_first(team, now)
        elif others and is_an_outage:
            self._shared.cool_down(now, self._cooldown, self._next_opening())

    def _let_others_probe_first(self, team: str, now: int) -> None:
        """Or a busy team whose own calls fail would take every probe, and keep the circuit open."""
        self._last_prober = team
        self._last_prober_waits_until = max(self._shared.open_until or 0, now) + self._cooldown

    def _note_answer(self, began: int, now: int) -> None:
        self._served_at = now
        self._openings_when_served = max(self._openings_when_served, began)
        if self.is_resting and self._shared.opening <= began and self._openings_when_rested <= began:
            self.is_resting = False
            log.warning("%s answers again", self._label)

    def _next_opening(self) -> int:
        self.openings += 1
        return self.openings

    def _circuits(self, kind: CallKind) -> list[Circuit]:
        own = self._by_team.get(kind.team)
        if own is None:
            return [self._shared]
        return [self._shared, *(own[key] for key in _keys_of(kind) if key in own)]

    def _own_circuit(self, kind: CallKind) -> Circuit:
        circuits = self._by_team.setdefault(kind.team, {})
        if kind not in circuits:
            if len(circuits) >= _MAX_CIRCUITS_PER_TEAM:
                del circuits[min(circuits, key=lambda each: circuits[each].failed_at)]
            circuits[kind] = Circuit()
        return circuits[kind]

    def _forget_unused_circuits(self, now: int) -> None:
        self._swept_at = now
        for team, circuits in list(self._by_team.items()):
            if all(now - circuit.failed_at > _FORGOTTEN_AFTER for circuit in circuits.values()):
                del self._by_team[team]


def _keys_of(kind: CallKind) -> tuple[CallKind, CallKind]:
    """Returns the keys of the circuit that counts a call's waits, and of the one that counts its errors."""
    return kind, kind._replace(stream=None)
