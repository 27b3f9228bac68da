"""The queue of calls that wait for room under a limit.

- Teams are served by start-time fair queueing: each admission moves its team's tag on by the call's size
  over the team's share, and the lowest tag goes next. A team that was idle starts from the present.
- Within a team, calls under the same limits form a line, and the lines take turns.
- A call that is refused closes the limits that refused it to all who come after. That is why small
  calls can't starve a large one. It closes only its narrowest, so that a team at its own limit doesn't
  hold up the org.
- A line that waits for a limit narrower than the org's is set aside until that changes. So the work of
  choosing the next call doesn't grow with the number of those.
"""

import asyncio
import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, islice

from middleware.clock import SECOND, Timer
from middleware.context import ModelCall
from middleware.errors import Refusal
from middleware.limits.counter_set import holder_of
from middleware.limits.counters import Full
from middleware.limits.reservation import MAX_EXPECTED_OUTPUT, Reservation
from middleware.limits.rules import CALLS, Limit
from middleware.store.base import AdmissionMode, Store

MAX_WAITING_BYTES = 2**30
_POLL_SECONDS, _MOST_POLLS_A_SECOND = 0.02, 500
"""Another replica may have made room, and can't say so."""
_MAX_AT_ONCE = 256
_ROUNDS_WITHOUT_A_BREAK = 32

Gate = tuple[Limit, str]
"""A limit, and whose copy of it."""


@dataclass(eq=False, slots=True)
class _Team:
    share: float
    tag: float
    places: int = 0
    lines: dict[frozenset[Gate], "_Line"] = field(default_factory=dict)
    moving: OrderedDict["_Line", None] = field(default_factory=OrderedDict)
    """The lines that are not set aside, in the order of their turns."""


@dataclass(eq=False, slots=True)
class _Line:
    team: _Team
    gates: frozenset[Gate]
    waiters: deque["_Waiter"] = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class _Waiter:
    call: ModelCall
    line: _Line
    admission: asyncio.Future[Reservation]
    places: int
    refusal: Full
    in_line: bool = True
    crowds: set[Gate] = field(default_factory=set)
    refused_by: frozenset[Gate] = frozenset()
    closes: frozenset[Gate] = frozenset()
    resting: Timer | None = None
    """After a refusal: until it asks again, unless a call that ends makes room sooner."""
    start: float = 0
    cost: float = 0


@dataclass(eq=False, slots=True)
class _Crowd:
    """Those who wait at one gate. While there are any, a newcomer can't go straight through."""

    refusal: Full
    size: int = 0
    closers: set[_Waiter] = field(default_factory=set)
    behind: OrderedDict[_Line, None] = field(default_factory=OrderedDict)
    """Lines that are set aside until the gate opens."""


class FairQueue:
    def __init__(self, store: Store, wait: float, size: int, shares: Mapping[str, float]) -> None:
        self._store = store
        self._clock = store.ledger.clock
        self._wait = wait
        self._size = size
        self._shares = dict(shares)
        self._teams: dict[str, _Team] = {}
        self._moving: dict[_Team, None] = {}
        self._crowds: dict[Gate, _Crowd] = {}
        self._opened: set[_Crowd] = set()
        self._freed: set[Gate] = set()
        """Since those who are now asking were picked."""
        self._places = 0
        self._present = 0.0
        """The tag at which the last call was admitted."""
        self._tokens_are_scarce = False
        self._usual_tokens = 0.0
        self._server: asyncio.Task[None] | None = None

    def take_settings(self, other: "FairQueue") -> None:
        self._wait, self._size, self._shares = other._wait, other._size, other._shares

    def waiting(self) -> dict[str, int]:
        return {
            name: sum(len(line.waiters) for line in team.lines.values()) for name, team in self._teams.items()
        }

    async def admit(self, call: ModelCall) -> Reservation:
        try:
            if self._crowds and (crowded := self._crowded(call)):
                self._store.ledger.refuse_if_spent(call)
                return await self._wait_in_line(call, self._crowds[max(crowded, key=_depth)].refusal, crowded)
            try:
                return await self._store.granted(self._store.request(call, AdmissionMode.WILLING_TO_WAIT))
            except Full as full:
                if full.retry_after is None:
                    raise
                refusal = full.with_traceback(None)
            return await self._wait_in_line(call, refusal, _gates_of(call, refusal.limits))
        except asyncio.CancelledError:
            self.on_room(call)  # it may have been admitted at the last moment, and given that back
            raise

    def on_room(self, call: ModelCall) -> None:
        """This call has ended, and may have given something back."""
        if self._server is not None:
            self._freed |= _gates_of(call, call.claims)
        for gate in self._crowded(call) if self._crowds else ():
            for waiter in self._crowds[gate].closers:
                self._wake(waiter)

    # Coming and going.

    async def _wait_in_line(self, call: ModelCall, refusal: Full, crowded: Iterable[Gate]) -> Reservation:
        waiter = self._join(call, refusal, crowded)
        began, too_long = self._clock.now(), f"waited {self._wait:g} s"
        left = max(self._wait - call.waited_ns / SECOND, 0)
        timer = self._clock.call_later(left, lambda: self._turn_away(waiter, too_long))
        try:
            return await self._store.granted(waiter.admission)
        finally:
            timer.cancel()
            call.waited_ns += self._clock.now() - began
            self._leave(waiter)

    def _crowded(self, call: ModelCall) -> list[Gate]:
        return [gate for gate in _gates_of(call, call.claims) if gate in self._crowds]

    def _join(self, call: ModelCall, refusal: Full, crowded: Iterable[Gate]) -> _Waiter:
        if (team := self._teams.get(call.team)) is None:
            team = self._teams[call.team] = _Team(self._shares.get(call.team, 1), self._present)
        if not team.places:
            team.tag = max(team.tag, self._present)
        gates = _gates_of(call, call.claims)
        line = team.lines.setdefault(gates, _Line(team, gates))
        places = min(len(call.request.body) * self._size // MAX_WAITING_BYTES + 1, self._size)
        waiter = _Waiter(call, line, asyncio.get_running_loop().create_future(), places, refusal)
        self._crowd(waiter, crowded)
        line.waiters.append(waiter)
        if len(line.waiters) == 1:
            self._move(line, first=False)
        team.places += places
        self._places += places
        # A full queue turns away the team that has most of it, so that one team can't fill it for all.
        while self._places > self._size and (lined := [each for each in self._teams.values() if each.lines]):
            last = next(reversed(max(lined, key=_crowding).lines.values())).waiters[-1]
            self._turn_away(last, f"found the queue of {self._size:,} full")
            self._leave(last)
        return waiter

    def _crowd(self, waiter: _Waiter, gates: Iterable[Gate]) -> None:
        for gate in set(gates) - waiter.crowds:
            self._crowds.setdefault(gate, _Crowd(waiter.refusal)).size += 1
            waiter.crowds.add(gate)

    def _leave(self, waiter: _Waiter) -> None:
        line = waiter.line
        line.team.places -= waiter.places
        self._places -= waiter.places
        waiter.places = 0
        self._reopen(waiter)
        if waiter.in_line:
            was_first = waiter is line.waiters[0]
            line.waiters.pop() if waiter is line.waiters[-1] else line.waiters.remove(waiter)
            waiter.in_line = False
            if was_first:
                self._move(line, first=True)
        while waiter.crowds:
            crowd = self._crowds[gate := waiter.crowds.pop()]
            crowd.size -= 1
            if not crowd.size:
                del self._crowds[gate]

    def _turn_away(self, waiter: _Waiter, what: str) -> None:
        if not waiter.admission.done():
            label, seconds = waiter.refusal.limit, waiter.refusal.retry_after
            message = f"The gateway's limit {label} has no room, and this call {what}."
            refusal = Refusal(message, code="rate_limit_exceeded", retry_after=seconds, limit=label)
            waiter.admission.set_exception(refusal)

    # Lines that move, and lines that are set aside.

    def _move(self, line: _Line, first: bool) -> None:
        """Gives the line a turn, or drops it if it is empty."""
        team = line.team
        if line.waiters:
            team.moving[line] = self._moving[team] = None
            team.moving.move_to_end(line, last=not first)
        else:
            self._set_aside(line)
            for gate in line.gates & self._crowds.keys():
                self._crowds[gate].behind.pop(line, None)
            if team.lines.get(line.gates) is line:
                del team.lines[line.gates]
        self._stir()

    def _set_aside(self, line: _Line) -> None:
        line.team.moving.pop(line, None)
        if not line.team.moving:
            self._moving.pop(line.team, None)

    def _wake(self, waiter: _Waiter) -> None:
        if waiter.resting is not None:
            waiter.resting.cancel()
            waiter.resting = None
            self._move(waiter.line, first=True)

    def _reopen(self, waiter: _Waiter) -> None:
        if waiter.resting is not None:
            waiter.resting.cancel()
        for gate in waiter.closes:
            (crowd := self._crowds[gate]).closers.discard(waiter)
            if crowd.behind:
                self._opened.add(crowd)
                self._stir()
        waiter.closes, waiter.resting = frozenset(), None

    def _let_on(self, count: int) -> None:
        """Some of the lines behind each gate that has opened. It will probably close again at once."""
        for crowd in list(self._opened):
            lines = [] if crowd.closers else list(islice(crowd.behind, count))
            for line in reversed(lines):
                del crowd.behind[line]
                self._move(line, first=True)
            if crowd.closers or not crowd.behind:
                self._opened.remove(crowd)

    # Serving.

    def _stir(self) -> None:
        if self._server is None:
            self._server = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        """Admits all who can be. With a shared store they ask several at a time, to spare round trips."""
        at_once = 1
        try:
            for rounds in count(1):
                self._freed.clear()
                self._let_on(at_once)
                if not (picked := self._pick(at_once)):
                    if not self._opened:
                        break
                    at_once = _MAX_AT_ONCE
                answers = [self._store.request(waiter.call, AdmissionMode.WAITING) for waiter in picked]
                if pending := [answer for answer in answers if not answer.done()]:
                    await asyncio.wait(pending)
                if picked:
                    at_once = min(2 * self._hear(picked, answers) + 1, _MAX_AT_ONCE)
                if rounds % _ROUNDS_WITHOUT_A_BREAK == 0 or len(picked) >= _MAX_AT_ONCE:
                    await asyncio.sleep(0)
        finally:
            self._server = None
        if not self._places:
            self._teams.clear()

    def _pick(self, newcomers: int) -> list[_Waiter]:
        """Those who ask next: up to this many for the first time, and any who ask again."""
        picked: list[_Waiter] = []
        closed: set[Gate] = set()
        order = [(team.tag, place, team) for place, team in enumerate(self._moving)]
        heapq.heapify(order)
        while order and newcomers and len(picked) < _MAX_AT_ONCE and not any(map(_binds_all, closed)):
            _, place, team = heapq.heappop(order)
            if (waiter := self._next_of(team, closed)) is not None:
                self._take_out(waiter)
                picked.append(waiter)
                if not waiter.closes:
                    newcomers -= 1
                heapq.heappush(order, (team.tag, place, team))
        return picked

    def _next_of(self, team: _Team, closed: set[Gate]) -> _Waiter | None:
        """`closed` are the org's gates that someone earlier in the order waits at. It is added to."""
        found, aside = None, []
        for line in team.moving:
            head = line.waiters[0]
            if not line.gates.isdisjoint(closed):
                continue
            if (crowd := self._closed_by_another(head)) is not None:
                crowd.behind[line] = None
                aside.append(line)
                continue
            closed.update(gate for gate in head.closes if not _depth(gate))
            if head.resting is None:
                found = head
            if found or any(map(_binds_all, closed)):
                break
        for line in aside:
            self._set_aside(line)
        return found

    def _closed_by_another(self, waiter: _Waiter) -> _Crowd | None:
        for gate in waiter.line.gates:
            crowd = self._crowds.get(gate)
            if crowd is not None and _depth(gate) and crowd.closers and waiter not in crowd.closers:
                return crowd
        return None

    def _take_out(self, waiter: _Waiter) -> None:
        team = waiter.line.team
        waiter.line.waiters.popleft()
        self._move(waiter.line, first=False)
        waiter.in_line, waiter.start = False, max(team.tag, self._present)
        waiter.cost = waiter.start - team.tag + self._size_of(waiter.call) / team.share
        team.tag += waiter.cost

    def _hear(self, picked: list[_Waiter], answers: list[asyncio.Future[Reservation]]) -> int:
        """Returns how many of them it was worth asking for together."""
        worth, refused = 0, []
        closed: set[Gate] = set()
        for waiter, answer in zip(picked, answers, strict=True):
            error, admission = answer.exception(), waiter.admission
            self._reopen(waiter)
            if error is None and not admission.done():
                worth, self._present = worth + self._store.shared, max(self._present, waiter.start)
                admission.set_result(answer.result())
                continue
            waiter.line.team.tag -= waiter.cost
            if error is None:
                self._store.withdraw(answer.result())
                self.on_room(waiter.call)
            elif admission.done():
                pass
            elif not isinstance(error, Full) or error.retry_after is None:
                admission.set_exception(error)
            else:
                refused.append(waiter)
                # Or else it waits behind the one before it.
                if waiter.line.gates.isdisjoint(closed) and self._closed_by_another(waiter) is None:
                    self._hold_up(waiter, error)
                    closed |= waiter.closes
                    worth += all(map(_depth, waiter.closes))
        for waiter in reversed(refused):
            self._put_back(waiter)
        return worth

    def _put_back(self, waiter: _Waiter) -> None:
        line = waiter.line = waiter.line.team.lines.setdefault(waiter.line.gates, waiter.line)
        line.waiters.appendleft(waiter)
        waiter.in_line = True
        self._move(line, first=True)
        if not waiter.closes.isdisjoint(self._freed):
            self._wake(waiter)
        elif waiter.closes and all(map(_depth, waiter.closes)):
            self._set_aside(line)

    def _hold_up(self, waiter: _Waiter, refusal: Full) -> None:
        # Those that refused it before stay closed, or it could be passed from one to another for ever.
        waiter.refused_by |= _gates_of(waiter.call, refusal.limits)
        depth = max(limit.depth for limit in refusal.limits)
        waiter.closes = frozenset(gate for gate in waiter.refused_by if _depth(gate) >= depth)
        waiter.refusal = refusal
        self._crowd(waiter, waiter.closes)
        for gate in waiter.closes:
            self._crowds[gate].refusal = refusal
            self._crowds[gate].closers.add(waiter)
        seconds = refusal.retry_after or _POLL_SECONDS
        poll = max(len(self._crowds) / _MOST_POLLS_A_SECOND if depth else 0, _POLL_SECONDS)
        if any(limit.kind != "rate" for limit in refusal.limits):
            seconds = max(seconds, poll)  # it was only a guess
        seconds = min(seconds, poll) if self._store.shared else seconds
        waiter.resting = self._clock.call_later(max(seconds, 0.001), lambda: self._wake(waiter))
        if not depth:
            self._tokens_are_scarce = any(limit.measure != CALLS for limit in refusal.limits)

    def _size_of(self, call: ModelCall) -> float:
        """In usual calls, so that tags stay comparable when another kind of limit comes to bind."""
        if not self._tokens_are_scarce:
            return 1
        estimate = call.estimate()
        tokens = estimate.input_tokens + min(estimate.most_output_tokens, MAX_EXPECTED_OUTPUT) + 1
        self._usual_tokens += (tokens - self._usual_tokens) / 1000 if self._usual_tokens else tokens
        return tokens / self._usual_tokens


def _gates_of(call: ModelCall, limits: Iterable[Limit]) -> frozenset[Gate]:
    return frozenset((limit, holder_of(call) if limit.rule.per else "") for limit in limits)


def _depth(gate: Gate) -> int:
    return gate[0].depth


def _binds_all(gate: Gate) -> bool:
    return not gate[0].rule.models


def _crowding(team: _Team) -> float:
    return team.places / team.share
