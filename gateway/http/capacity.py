"""What the connections of one listener share: calls in flight, bytes in memory, and sockets.

Each connection has a `Holding`, which belongs to the `Share` of the team that last called on it.

- A team that is alone may use all of a bound. At the bound, the team that holds most is refused.
- Any other team gets in on an overdraft. When that is used up too, the team that holds most is cut back.
- A reply is paid for, so it waits for room and is not refused. One at a time may pass the bound, or replies
  that had each come in part would wait for one another for ever.
- Only bytes that have come are counted. A length that is declared counts against its own team alone.
"""

import asyncio
import resource
import sys
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from gateway.http.pacer import Pacer
from middleware.clock import SECOND
from middleware.errors import Refusal

_OVERDRAFT_BYTES = 32 * 2**20
_LEAST_OVERDRAFT_CALLS = 32
_IDLE_CONNECTIONS = 5_000
"""How many connections there may be besides one for each of `max_calls`."""
_OTHER_FILES = 128
"""The descriptors to leave for stores, tools, logs and the other listener."""
_ONE_READ = 256 * 1024
_LARGE_REPLY = 2**20
_PATIENCE = 2 * SECOND
"""How long a client may stall, or a reply wait behind another team's, while room is short."""
_BUFFERED = attrgetter("buffered")
_CALLS = attrgetter("calls")


@dataclass(frozen=True, slots=True, kw_only=True)
class ListenerLimits:
    """The config's keys of the same names. The timeouts are in seconds."""

    read_timeout: float
    write_timeout: float
    max_calls: int = sys.maxsize
    max_buffered: int = sys.maxsize


class Holder(Protocol):
    """A `Holding`, as the capacity sees it."""

    share: "Share"
    admitted: bool
    buffered: int
    unsent: int
    to_come: int

    @property
    def has_reply(self) -> bool: ...
    def stalled_since(self) -> int | None: ...
    def cut(self, refusal: Refusal) -> None: ...


class Share:
    """What one team holds. That of the team "" has the connections on which no team has called."""

    __slots__ = ("team", "calls", "buffered", "declared", "holdings", "pacer", "inflating")

    def __init__(self, team: str) -> None:
        self.team = team
        self.calls = 0
        self.buffered = 0
        self.declared = 0
        """The bytes that its uploads have declared, and not yet sent."""
        self.holdings: OrderedDict[Holder, None] = OrderedDict()
        self.pacer = Pacer()
        self.inflating = asyncio.Lock()
        """Its bodies are inflated one at a time, so that they don't all grow until none has room."""


class Capacity:
    """The totals of one listener, and the decisions about who gives way."""

    def __init__(self, limits: ListenerLimits) -> None:
        self.calls = 0
        self.buffered = 0
        self.connections = 0
        self.draining = False
        """Whether each reply closes its connection."""
        self.passing: Holder | None = None
        """The connection whose reply may pass `max_buffered`."""
        self.waiting: dict[asyncio.Future[None], Holder] = {}
        """The replies that wait for room."""
        self._waiting_since: dict[asyncio.Future[None], int] = {}
        self._shares: dict[str, Share] = {}
        self.set_limits(limits)

    def set_limits(self, limits: ListenerLimits) -> None:
        """A call takes two sockets, so a low limit on open files lowers `max_calls`."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most_clients = sys.maxsize if files < 0 else max(files - _OTHER_FILES, files // 2) // 2
        self.limits = limits
        self.max_calls = min(limits.max_calls, most_clients * 4 // 5)
        self.max_buffered = limits.max_buffered
        self._overdraft_calls = max(self.max_calls // 10, _LEAST_OVERDRAFT_CALLS)
        self._max_connections = min(self.max_calls + self._overdraft_calls + _IDLE_CONNECTIONS, most_clients)

    def share_of(self, team: str) -> Share:
        if team not in self._shares:
            self._shares[team] = Share(team)
        return self._shares[team]

    def make_room_for_connection(self) -> None:
        """Past the bound, closes an old connection of the team that has most without a call."""
        if self.connections <= self._max_connections:
            return
        holdings = max(self._shares.values(), key=lambda share: len(share.holdings) - share.calls).holdings
        for _ in range(len(holdings)):
            holding = next(iter(holdings))
            if not holding.admitted:
                holding.cut(_overloaded(f"{self._max_connections:,} connections"))
                return
            holdings.move_to_end(holding)  # so that the next search needn't pass it again

    def make_room_for_call(self, share: Share) -> None:
        """Is called at `max_calls`. Raises `Refusal` if no team has more calls than this one."""
        heaviest = max(self._shares.values(), key=_CALLS)
        if share.calls < heaviest.calls and self.calls < self.max_calls + self._overdraft_calls:
            return
        holdings = []
        if share.calls + 1 < heaviest.calls:
            holdings = [holding for holding in heaviest.holdings if holding.admitted]
        if not holdings:
            raise self._too_many_calls()
        _first_to_cut(holdings).cut(self._too_many_calls())

    def require_a_heavier_team(self, holding: Holder, more: int, is_alone: bool = True) -> None:
        """Is called if `more` bytes of a body would pass `max_buffered`. Raises `Refusal` if they may not."""
        if is_alone and self.buffered == holding.buffered:  # a body that is alone may have any size
            return
        if holding.share.buffered + more > self._heaviest().buffered:
            raise self.too_many_bytes()

    def cut_back(self, more: int = 0, but: Holder | None = None) -> None:
        """Cuts the team that holds most, until the overdraft has room for `more` bytes."""
        while self._counted() + more > self.max_buffered + _OVERDRAFT_BYTES:
            heaviest = max(self._shares.values(), key=self._counted_of)
            spared = (but, self.passing)
            holdings = [each for each in heaviest.holdings if each.buffered and each not in spared]
            if not holdings:
                return
            _first_to_cut(holdings).cut(self.too_many_bytes())

    def lets_reply_grow(self, holding: Holder) -> bool:
        if holding is self.passing or self._has_room_for_reply(holding):
            return True
        if self.passing is None:
            self.passing = holding
        return holding is self.passing

    def _has_room_for_reply(self, holding: Holder) -> bool:
        if self.buffered + holding.to_come <= self.max_buffered:
            return True
        half_overdrawn = self._counted() + holding.to_come > self.max_buffered + _OVERDRAFT_BYTES // 2
        return not half_overdrawn and holding.share is not self._heaviest()

    def note_unsent(self, holding: Holder) -> None:
        """Is called past `max_buffered`, for a reply that is whole in memory and can't wait any more."""
        passing = self.passing
        if holding.unsent > _LARGE_REPLY and (passing is None or passing.buffered < holding.buffered):
            self.passing = holding
        self.cut_back()

    def wake_replies(self) -> None:
        """Is called when bytes were freed. The replies of the teams that hold least go first."""
        if self.passing is not None and not self.passing.has_reply:
            self.passing = None
        spare = self.max_buffered - self.buffered
        if spare < 0 and self.passing is not None:
            return
        waiting = [(waiter, holding) for waiter, holding in self.waiting.items() if not waiter.done()]
        waiting.sort(key=lambda entry: (entry[1].share.buffered, -entry[1].buffered))
        for waiter, holding in waiting:
            needed = max(holding.to_come, _ONE_READ)
            if needed <= spare:
                spare -= needed
            elif self.passing is None:
                self.passing = holding
            else:
                continue
            waiter.set_result(None)

    def cut_what_holds_up_replies(self, now: int) -> None:
        """The watchdog calls this. It cuts a client that has stalled, or that keeps another team waiting."""
        self._waiting_since = {waiter: self._waiting_since.get(waiter, now) for waiter in self.waiting}
        self.wake_replies()
        if not self.waiting:
            return
        kept_waiting = {
            self.waiting[waiter].share
            for waiter, since in self._waiting_since.items()
            if now - since >= _PATIENCE
        }
        holdings = list(self._heaviest().holdings)
        if self.passing is not None:
            holdings.insert(0, self.passing)
        for holding in holdings:
            stalled_since = holding.stalled_since()
            if stalled_since is None or not holding.buffered:
                continue
            if all(waiter.done() for waiter in self.waiting):
                return
            if now - stalled_since >= _PATIENCE or kept_waiting - {holding.share}:
                holding.cut(self.too_many_bytes())

    def too_many_bytes(self) -> Refusal:
        return _overloaded(f"{self.max_buffered:,} bytes of requests and replies in flight (max_buffered)")

    def _too_many_calls(self) -> Refusal:
        cause = "max_calls" if self.max_calls == self.limits.max_calls else "its limit on open files"
        return _overloaded(f"{self.max_calls:,} calls in flight ({cause})")

    def _heaviest(self) -> Share:
        return max(self._shares.values(), key=_BUFFERED)

    def _counted(self) -> int:
        """The bytes that the overdraft must cover, which are all but those of the reply that may pass."""
        return self.buffered - (self.passing.buffered if self.passing else 0)

    def _counted_of(self, share: Share) -> int:
        if self.passing is not None and self.passing.share is share:
            return share.buffered - self.passing.buffered
        return share.buffered


def _first_to_cut(holdings: list[Holder]) -> Holder:
    """The client that has stalled longest. If the gateway waits for none, the newest."""
    stalled = {}
    for holding in holdings:
        since = holding.stalled_since()
        if since is not None:
            stalled[holding] = since
    return min(stalled, key=stalled.__getitem__) if stalled else holdings[-1]


def _overloaded(most: str) -> Refusal:
    return Refusal(f"This gateway process takes at most {most}. Try again.", code="overloaded", retry_after=1)
