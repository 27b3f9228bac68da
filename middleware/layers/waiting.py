"""The queue of calls that wait for room under a limit.

- Teams are served by start-time fair queueing: each admission moves its team's tag on by the call's size
  over the team's share, and the lowest tag goes next. A team that was idle starts from the present.
- Within a team, calls under the same limits form a line, and the lines take turns.
- A call that is refused closes the limits that refused it to all who come after. That is why small
  calls can't starve a large one. It closes only its narrowest, so that a team at its own limit doesn't
  hold up the org.
"""

import asyncio
import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from middleware.clock import SECOND, Timer
from middleware.context import ModelCall
from middleware.errors import Refusal
from middleware.rules import CALLS, Limit
from middleware.store.base import Manner, Store
from middleware.store.counter_set import holder_of
from middleware.store.counters import Full
from middleware.store.hold import MAX_EXPECTED_OUTPUT, Hold

MAX_WAITING_BYTES = 2**30
_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.02, 0.25
"""For each contended limit, and at most: another replica may have made room, and can't say so."""
_MAX_AT_ONCE = 256

Gate = tuple[Limit, str]
"""A limit, and whose copy of it."""


@dataclass(eq=False, slots=True)
class _Team:
    share: float
    tag: float
    places: int = 0
    lines: OrderedDict[frozenset[Gate], deque["_Waiter"]] = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class _Waiter:
    call: ModelCall
    team: _Team
    gates: frozenset[Gate]
    admission: asyncio.Future[Hold]
    places: int
    refusal: Full
    in_line: bool = True
    crowds: set[Gate] = field(default_factory=set)
    refused_by: frozenset[Gate] = frozenset()
    closes: frozenset[Gate] = frozenset()
    due: int = 0
    """When to ask again, unless a call that ends makes room sooner."""
    start: float = 0
    cost: float = 0


@dataclass(eq=False, slots=True)
class _Crowd:
    """Those who wait at one gate. While there are any, a newcomer can't go straight through."""

    refusal: Full
    size: int = 0
    refused: set[_Waiter] = field(default_factory=set)


class FairQueue:
    def __init__(self, store: Store, wait: float, size: int, shares: Mapping[str, float]) -> None:
        self._store = store
        self._clock = store.ledger.clock
        self._wait = wait
        self._size = size
        self._shares = dict(shares)
        self._teams: dict[str, _Team] = {}
        self._crowds: dict[Gate, _Crowd] = {}
        self._freed: set[Gate] = set()
        """Since those who are now asking were picked."""
        self._places = 0
        self._present = 0.0
        """The tag at which the last call was admitted."""
        self._tokens_are_scarce = False
        self._usual_tokens = 0.0
        self._server: asyncio.Task[None] | None = None
        self._timer: Timer | None = None

    def waiting(self) -> dict[str, int]:
        return {name: sum(map(len, team.lines.values())) for name, team in self._teams.items()}

    async def admit(self, call: ModelCall) -> Hold:
        if self._crowds and (crowded := self._crowded(call)):
            waiter = self._join(call, self._crowds[max(crowded, key=_depth)].refusal, crowded)
        else:
            try:
                return await self._store.granted(self._store.request(call, Manner.WILLING_TO_WAIT))
            except Full as full:
                if full.retry_after is None:
                    raise
                crowded = [gate for gate in _gates_of(call) if gate[0] in full.limits]
                waiter = self._join(call, full.with_traceback(None), crowded)
        began, too_long = self._clock.now(), f"waited {self._wait:g} s"
        timer = self._clock.call_later(self._wait, lambda: self._turn_away(waiter, too_long))
        try:
            return await self._store.granted(waiter.admission)
        finally:
            timer.cancel()
            call.waited_ns += self._clock.now() - began
            self._leave(waiter)

    def on_room(self, call: ModelCall) -> None:
        """This call has ended, and may have given something back."""
        if self._server is not None:
            self._freed |= _gates_of(call)
        for gate in self._crowded(call) if self._crowds else ():
            for waiter in self._crowds[gate].refused:
                waiter.due = 0
                self._stir()

    def _crowded(self, call: ModelCall) -> list[Gate]:
        return [gate for gate in _gates_of(call) if gate in self._crowds]

    def _join(self, call: ModelCall, refusal: Full, crowded: Iterable[Gate]) -> _Waiter:
        if (team := self._teams.get(call.team)) is None:
            team = self._teams[call.team] = _Team(self._shares.get(call.team, 1), self._present)
        if not team.places:
            team.tag = max(team.tag, self._present)
        places = min(max(len(call.request.body) * self._size // MAX_WAITING_BYTES, 1), self._size)
        admission = asyncio.get_running_loop().create_future()
        waiter = _Waiter(call, team, _gates_of(call), admission, places, refusal)
        self._crowd(waiter, crowded)
        if not (line := team.lines.setdefault(waiter.gates, deque())):
            self._stir()
        line.append(waiter)
        team.places += places
        self._places += places
        # A full queue turns away the team that has most of it, so that one team can't fill it for all.
        while self._places > self._size and (lined := [each for each in self._teams.values() if each.lines]):
            last = max(max(lined, key=_crowding).lines.values(), key=len)[-1]
            self._turn_away(last, f"found the queue of {self._size:,} full")
            self._leave(last)
        return waiter

    def _crowd(self, waiter: _Waiter, gates: Iterable[Gate]) -> None:
        for gate in set(gates) - waiter.crowds:
            self._crowds.setdefault(gate, _Crowd(waiter.refusal)).size += 1
            waiter.crowds.add(gate)

    def _leave(self, waiter: _Waiter) -> None:
        waiter.team.places -= waiter.places
        self._places -= waiter.places
        waiter.places = 0
        while waiter.crowds:
            crowd = self._crowds[gate := waiter.crowds.pop()]
            crowd.refused.discard(waiter)
            crowd.size -= 1
            if not crowd.size:
                del self._crowds[gate]
        if waiter.in_line:
            waiter.in_line, line = False, waiter.team.lines[waiter.gates]
            if waiter is line[-1]:
                line.pop()
            else:
                line.remove(waiter)
            if not line:
                del waiter.team.lines[waiter.gates]
            self._stir()

    def _turn_away(self, waiter: _Waiter, what: str) -> None:
        if not waiter.admission.done():
            label, seconds = waiter.refusal.limit, waiter.refusal.retry_after
            message = f"The gateway's limit {label} has no room, and this call {what}."
            refusal = Refusal(message, code="rate_limit_exceeded", retry_after=seconds, limit=label)
            waiter.admission.set_exception(refusal)

    def _stir(self) -> None:
        if self._server is None:
            self._server = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        """Admits all who can be. With a shared store they ask several at a time, to spare round trips."""
        if self._timer is not None:
            self._timer.cancel()
        at_once = 1
        try:
            while True:
                self._freed.clear()
                picked, soonest = self._pick(at_once)
                if not picked:
                    break
                answers = [self._store.request(waiter.call, Manner.WAITING) for waiter in picked]
                if pending := [answer for answer in answers if not answer.done()]:
                    await asyncio.wait(pending)
                admitted = self._hear(picked, answers)
                at_once = min(2 * admitted + 1, _MAX_AT_ONCE) if self._store.shared else 1
        finally:
            self._server = None
        if soonest is not None:
            self._timer = self._clock.call_later(max(soonest - self._clock.now(), 0) / SECOND, self._stir)
        elif not self._places:
            self._teams.clear()

    def _pick(self, count: int) -> tuple[list[_Waiter], int | None]:
        """Those who ask next, and when the first of those who were refused is due to."""
        picked: list[_Waiter] = []
        closed: set[Gate] = set()
        now, dues = self._clock.now(), []
        order = [(team.tag, place, team) for place, team in enumerate(self._teams.values()) if team.lines]
        heapq.heapify(order)
        while order and count:
            _, place, team = heapq.heappop(order)
            for gates, line in team.lines.items():
                if gates.isdisjoint(closed):
                    closed |= (head := line[0]).closes
                    if head.due <= now:
                        break
                    dues.append(head.due)
            else:
                continue
            self._take_out(head)
            picked.append(head)
            count -= not head.closes
            heapq.heappush(order, (team.tag, place, team))
        return picked, min(dues, default=None)

    def _take_out(self, waiter: _Waiter) -> None:
        team = waiter.team
        (line := team.lines.pop(waiter.gates)).popleft()
        if line:
            team.lines[waiter.gates] = line
        waiter.in_line, waiter.start = False, max(team.tag, self._present)
        waiter.cost = waiter.start - team.tag + self._size_of(waiter.call) / team.share
        team.tag += waiter.cost

    def _hear(self, picked: list[_Waiter], answers: list[asyncio.Future[Hold]]) -> int:
        """Returns how many were admitted."""
        admitted, refused = 0, []
        closed: set[Gate] = set()
        for waiter, answer in zip(picked, answers, strict=True):
            error, admission = answer.exception(), waiter.admission
            if error is None and not admission.done():
                admitted, self._present = admitted + 1, max(self._present, waiter.start)
                admission.set_result(answer.result())
                continue
            waiter.team.tag -= waiter.cost
            if error is None:
                self._store.withdraw(answer.result())
                self.on_room(waiter.call)
            elif admission.done():
                pass
            elif not isinstance(error, Full) or error.retry_after is None:
                admission.set_exception(error)
            else:
                refused.append(waiter)
                if waiter.gates.isdisjoint(closed):  # or else it waits behind the one before it
                    self._hold_up(waiter, error)
                    closed |= waiter.closes
        for waiter in reversed(refused):
            waiter.in_line = True
            waiter.team.lines.setdefault(waiter.gates, deque()).appendleft(waiter)
            waiter.team.lines.move_to_end(waiter.gates, last=False)
        return admitted

    def _hold_up(self, waiter: _Waiter, refusal: Full) -> None:
        # Those that refused it before stay closed, or it could be passed from one to another for ever.
        waiter.refused_by |= {gate for gate in waiter.gates if gate[0] in refusal.limits}
        depth = max(limit.depth for limit in refusal.limits)
        waiter.closes = frozenset(gate for gate in waiter.refused_by if _depth(gate) >= depth)
        waiter.refusal = refusal
        self._crowd(waiter, waiter.closes)
        for gate in waiter.closes:
            self._crowds[gate].refusal = refusal
            self._crowds[gate].refused.add(waiter)
        seconds = refusal.retry_after or _POLL_SECONDS
        if self._store.shared:
            seconds = min(seconds, _POLL_SECONDS * len(self._crowds), _SLOWEST_POLL_SECONDS)
        later = self._clock.now() + round(max(seconds, 0.001) * SECOND)
        waiter.due = later if waiter.closes.isdisjoint(self._freed) else 0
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


def _gates_of(call: ModelCall) -> frozenset[Gate]:
    return frozenset((limit, holder_of(call) if limit.rule.per else "") for limit in call.claims)


def _depth(gate: Gate) -> int:
    return gate[0].depth


def _crowding(team: _Team) -> float:
    return team.places / team.share
