"""Chooses which waiting calls ask the store next, and acts on the answers.

One task does that in rounds, and runs only while some call may be able to go on. A team's tag moves on
when its call is picked, and moves back unless the call is admitted. A shared store keeps the tags of all
replicas, and each of its answers replaces ours.
"""

import asyncio
import heapq
from itertools import count

from middleware.context import ModelCall
from middleware.layers.waiting.lines import Lines
from middleware.layers.waiting.state import CounterKey, Team, Waiter, counters_of, is_narrow
from middleware.limits.counters import Full
from middleware.limits.reservation import MAX_EXPECTED_OUTPUT, Reservation
from middleware.limits.rules import CALLS, ORG_DEPTH
from middleware.store.base import AdmissionMode, Place, Store

_POLL_SECONDS = 0.02
"""Another replica may have made room, and can't say so."""
_MAX_POLLS_A_SECOND = 500
"""Over all the narrow counters that calls wait for."""
_MIN_RETRY_SECONDS = 0.001
_MAX_AT_ONCE = 256
_ROUNDS_WITHOUT_YIELDING = 32
_CALLS_IN_AVERAGE = 1000
"""About how many calls the moving average of their size remembers."""


class Scheduler:
    """Serves the calls in `lines`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._clock = store.ledger.clock
        self.lines = Lines(on_change=self._start)
        self.virtual_time = 0.0
        """The tag at which the last call was admitted."""
        self._task: asyncio.Task[None] | None = None
        self._freed: set[CounterKey] = set()
        """The counters of calls that have ended since this round's calls were picked."""
        self._tokens_are_scarce = False
        """Whether the org's limit that last refused a call counts tokens or dollars, and not calls."""
        self._average_tokens = 0.0

    def on_call_ended(self, call: ModelCall) -> None:
        """Wakes the waiters that are next at the counters to which this call may have given room."""
        if self._task is not None:
            self._freed |= counters_of(call, call.claims)
        if self.lines.contended:
            for counter in self.lines.contended_for(call):
                for waiter in self.lines.contended[counter].blockers:
                    self.lines.wake(waiter)

    def _start(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        """Admits all who can be. With a shared store they ask several at a time, to spare round trips."""
        at_once = 1
        try:
            for round_number in count(1):
                self._freed.clear()
                self.lines.unpark_some(at_once)
                picked = self._pick(at_once)
                if picked:
                    answers = [
                        self._store.request(waiter.call, AdmissionMode.WILLING_TO_WAIT, waiter.place)
                        for waiter in picked
                    ]
                    pending = [answer for answer in answers if not answer.done()]
                    if pending:
                        await asyncio.wait(pending)
                    useful = self._apply_answers(picked, answers)
                    self._follow_shared_tags(picked)
                    at_once = min(2 * useful + 1, _MAX_AT_ONCE)
                elif self.lines.unblocked:
                    at_once = _MAX_AT_ONCE  # none of the unparked lines could go on, so try many more
                else:
                    break
                if round_number % _ROUNDS_WITHOUT_YIELDING == 0 or len(picked) >= _MAX_AT_ONCE:
                    await asyncio.sleep(0)
        finally:
            self._task = None
        self.lines.forget_teams_if_empty()

    # Choosing who asks.

    def _pick(self, newcomers: int) -> list[Waiter]:
        """Takes out those who ask next: up to `newcomers` for the first time, and any who ask again."""
        picked: list[Waiter] = []
        blocked: set[CounterKey] = set()
        # Of teams with equal tags, the one that has been ready longest goes first.
        heap = [(team.tag, position, team) for position, team in enumerate(self.lines.ready_teams)]
        heapq.heapify(heap)
        while heap and newcomers and len(picked) < _MAX_AT_ONCE and not _stops_everyone(blocked):
            _, position, team = heapq.heappop(heap)
            waiter = self._next_of(team, blocked)
            if waiter is None:
                continue
            waiter.place = self._place_of(waiter)
            self.lines.take_first(waiter.line)
            self._advance_tag(waiter, waiter.place.tokens)
            picked.append(waiter)
            if not waiter.blocks:
                newcomers -= 1
            heapq.heappush(heap, (team.tag, position, team))
        return picked

    def _next_of(self, team: Team, blocked: set[CounterKey]) -> Waiter | None:
        """The team's next waiter that may ask now. Lines that are found to be blocked are parked.

        `blocked` has the org's counters that a waiter earlier in the order blocks. This adds to it.
        """
        found = None
        to_park = []
        for line in team.ready_lines:
            if not line.counters.isdisjoint(blocked):
                continue
            first = line.waiters[0]
            contention = self.lines.blocked_by_another(first)
            if contention is not None:
                contention.parked_lines[line] = None
                to_park.append(line)
                continue
            blocked.update(counter for counter in first.blocks if not is_narrow(counter))
            if first.retry_timer is None:
                found = first
                break
            if _stops_everyone(blocked):
                break
        for line in to_park:
            self.lines.park(line)
        return found

    def _place_of(self, waiter: Waiter) -> Place:
        tokens = 0
        if self._tokens_are_scarce:
            estimate = waiter.call.estimate()
            tokens = estimate.input_tokens + min(estimate.most_output_tokens, MAX_EXPECTED_OUTPUT) + 1
        return Place(waiter.call.team, waiter.line.team.share, tokens, len(waiter.line.waiters))

    def _advance_tag(self, waiter: Waiter, tokens: int) -> None:
        team = waiter.line.team
        waiter.start_tag = max(team.tag, self.virtual_time)
        waiter.tag_advance = waiter.start_tag - team.tag + self._size_of(tokens) / team.share
        team.tag += waiter.tag_advance

    def _size_of(self, tokens: int) -> float:
        """A call's size in average calls, so that tags stay comparable when another kind of limit binds."""
        if not tokens:
            return 1
        if self._average_tokens:
            self._average_tokens += (tokens - self._average_tokens) / _CALLS_IN_AVERAGE
        else:
            self._average_tokens = tokens
        return tokens / self._average_tokens

    # Acting on the store's answers.

    def _apply_answers(self, picked: list[Waiter], answers: list[asyncio.Future[Reservation]]) -> int:
        """Admits, fails or puts back each waiter. Returns how many it was worth asking for together."""
        useful = 0
        refused = []
        blocked: set[CounterKey] = set()
        for waiter, answer in zip(picked, answers, strict=True):
            error = answer.exception()
            has_left = waiter.admission.done()
            self.lines.unblock(waiter)

            if error is None and not has_left:
                waiter.admission.set_result(answer.result())
                if self._store.shared:  # otherwise there is no round trip to spare
                    useful += 1
                else:
                    self.virtual_time = max(self.virtual_time, waiter.start_tag)
                continue

            waiter.line.team.tag -= waiter.tag_advance
            if error is None:  # it was admitted, but has left
                self._store.withdraw(answer.result())
                self.on_call_ended(waiter.call)
                continue
            if has_left:
                continue
            if not isinstance(error, Full) or error.retry_after is None:  # waiting won't help
                waiter.admission.set_exception(error)
                continue

            refused.append(waiter)
            # It blocks counters only if it isn't behind an earlier waiter that does.
            if waiter.line.counters.isdisjoint(blocked) and self.lines.blocked_by_another(waiter) is None:
                self._block_until_retry(waiter, error)
                blocked |= waiter.blocks
                if all(map(is_narrow, waiter.blocks)):  # the calls after it still had their chance
                    useful += 1
        for waiter in reversed(refused):
            self._put_back(waiter)
        return useful

    def _follow_shared_tags(self, picked: list[Waiter]) -> None:
        """Takes on the store's tags, which also count what other replicas have admitted."""
        for waiter in picked:
            if waiter.place is None or waiter.place.shared_tags is None:
                continue
            tag, virtual_time = waiter.place.shared_tags
            if virtual_time < self.virtual_time:  # the store's has begun again, after a quiet spell
                for team in self.lines.teams.values():
                    team.tag -= self.virtual_time - virtual_time
            self.virtual_time = virtual_time
            waiter.line.team.tag = tag

    def _block_until_retry(self, waiter: Waiter, refusal: Full) -> None:
        """Has a refused waiter block the narrowest counters that refused it, and sets when it asks again."""
        # Those that refused it before stay blocked, or it could be passed from one to another for ever.
        waiter.refused_by |= counters_of(waiter.call, refusal.limits)
        depth = max(limit.depth for limit in refusal.limits)
        narrowest = frozenset(counter for counter in waiter.refused_by if counter.limit.depth >= depth)
        self.lines.block(waiter, refusal, narrowest)
        seconds = self._seconds_until_retry(refusal, depth)
        waiter.retry_timer = self._clock.call_later(seconds, lambda: self.lines.wake(waiter))
        if depth == ORG_DEPTH:
            self._tokens_are_scarce = any(limit.measure != CALLS for limit in refusal.limits)

    def _seconds_until_retry(self, refusal: Full, depth: int) -> float:
        poll_seconds = _POLL_SECONDS
        if depth != ORG_DEPTH:
            poll_seconds = max(len(self.lines.contended) / _MAX_POLLS_A_SECOND, _POLL_SECONDS)
        seconds = refusal.retry_after or _POLL_SECONDS
        if any(limit.kind != "rate" for limit in refusal.limits):
            seconds = max(seconds, poll_seconds)  # only a rate's `retry_after` is more than a guess
        if self._store.shared:
            seconds = min(seconds, poll_seconds)
        return max(seconds, _MIN_RETRY_SECONDS)

    def _put_back(self, waiter: Waiter) -> None:
        self.lines.put_back(waiter)
        if not waiter.blocks.isdisjoint(self._freed):
            self.lines.wake(waiter)  # room was made while it asked
        elif waiter.blocks and all(map(is_narrow, waiter.blocks)):
            self.lines.park(waiter.line)


def _stops_everyone(blocked: set[CounterKey]) -> bool:
    """Whether any of these counters of the org covers every model, so that no call can get past it."""
    return any(not counter.limit.rule.models for counter in blocked)
