"""What one client's connection holds of its listener's capacity.

`buffered` is the sum of the parts below, and `_recount` is what passes a change on to the team's share and
to the listener. `reserve`, which every request calls, has that written out.
"""

import asyncio
from contextvars import ContextVar
from typing import Protocol

from gateway.http.capacity import Capacity
from middleware.errors import Refusal

CURRENT_HOLDING: ContextVar["Holding | None"] = ContextVar("holding", default=None)
"""That of the client whom the running task serves, so that every reply fetched for it is counted."""


class Client(Protocol):
    """A connection, as its holding sees it."""

    @property
    def writing_paused(self) -> bool: ...

    def stalled_since(self) -> int | None:
        """When the client last sent or read, if the gateway is waiting for it to do so."""

    def cut(self, refusal: Refusal) -> bool:
        """Ends an upload with the refusal, or else closes the connection. Returns whether it closed it."""


class Holding:
    """A call counts from `admit` until `end_call`, which comes once its reply has left."""

    __slots__ = (
        "capacity",
        "client",
        "share",
        "admitted",
        "blocked",
        "buffered",
        "unasked",
        "unsent",
        "to_come",
        "_body",
        "_declared",
        "_arriving",
        "_arrived",
        "_is_cut",
    )

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.client: Client | None = None
        """It is set only while the socket is open, since it refers back to us."""
        self.share = capacity.share_of("")
        self.admitted = False
        self.blocked = False
        """Whether a reply is held up on our side: by a client that is behind, or for lack of room."""
        self.buffered = 0
        self.unasked = 0
        """Bytes that no handler is reading: an unfinished head, or pipelined requests."""
        self.unsent = 0
        """Bytes that were written, and that the client has not taken."""
        self.to_come = 0
        """The room that the rest of a provider's reply is expected to need."""
        self._body = 0
        self._declared = 0
        """What is still to come of the body's declared length."""
        self._arriving = 0
        """Bytes of providers' replies that are on their way."""
        self._arrived = 0
        """Bytes of those that have ended, and are not yet written."""
        self._is_cut = False

    @property
    def has_reply(self) -> bool:
        return not self._is_cut and bool(self._arriving or self._arrived or self.unsent)

    def stalled_since(self) -> int | None:
        return None if self.client is None else self.client.stalled_since()

    # The connection.

    def open(self, client: Client) -> None:
        self.client = client
        self.share.holdings[self] = None
        self.capacity.connections += 1
        self.capacity.make_room_for_connection()

    def close(self, serving: bool) -> None:
        """The socket has gone. A handler that is still `serving` has its call and bytes until it ends."""
        if self.client is not None:
            self.client = None
            del self.share.holdings[self]
            self.capacity.connections -= 1
        self.unasked = 0
        self.unsent = 0
        if not serving:
            self.end_call()
        self._recount()

    def cut(self, refusal: Refusal) -> None:
        """Frees it all for another. The memory follows as soon as the handler has unwound."""
        self._is_cut = self.client is None or self.client.cut(refusal)
        self.end_call()
        self.free_request()
        if self._is_cut:
            self.close(serving=False)

    def count_unasked(self, size: int) -> None:
        self.unasked = size
        self._recount()
        self.capacity.cut_back()

    # The request.

    def admit(self, team: str) -> None:
        """Counts the request as one of the team's calls in flight, or raises `Refusal`."""
        capacity = self.capacity
        if team != self.share.team:
            self._change_team(team)
        share = self.share
        if capacity.calls >= capacity.max_calls:
            capacity.make_room_for_call(share)
        capacity.calls += 1
        share.calls += 1
        self.admitted = True

    def end_call(self) -> None:
        if self.admitted:
            self.admitted = False
            self.capacity.calls -= 1
            self.share.calls -= 1

    def declare(self, size: int) -> None:
        """Takes no room. It refuses at once a body that its team's earlier uploads will leave none for."""
        capacity = self.capacity
        share = self.share
        to_come = share.declared + size
        if capacity.buffered + to_come > capacity.max_buffered:
            capacity.require_a_heavier_team(self, to_come, is_alone=not share.declared)
        self._declared = size
        share.declared += size

    def reserve(self, size: int) -> None:
        """Counts the request's body as having this size, or raises `Refusal`."""
        more = size - self._body
        if more <= 0 or self._is_cut:
            return
        capacity = self.capacity
        if capacity.buffered + more > capacity.max_buffered:
            capacity.require_a_heavier_team(self, more)
            capacity.cut_back(more, but=self)
        if self._declared:
            self._settle_declared(min(more, self._declared))
        self._body = size
        self.buffered += more
        self.share.buffered += more
        capacity.buffered += more

    def free_request(self) -> None:
        """Gives back the body's room, once nothing refers to the body."""
        if self._declared:
            self._settle_declared(self._declared)
        self._body = 0
        self._recount()

    def end_request(self, reply_has_left: bool) -> None:
        """Gives back all that the handler had."""
        if reply_has_left and self.admitted:  # `end_call`, written out
            self.admitted = False
            self.capacity.calls -= 1
            self.share.calls -= 1
        if self._declared:
            self._settle_declared(self._declared)
        self._body = 0
        self._arrived = 0
        self._recount()

    # Replies.

    def count_arriving(self, more: int) -> None:
        """Notes that the gateway holds `more` bytes of a provider's reply, or fewer if that is negative."""
        self._arriving += more
        self._recount()
        if more > 0 and self.capacity.buffered > self.capacity.max_buffered:
            self.capacity.cut_back(but=self)

    def end_arriving(self, size: int) -> None:
        """A reply that has ended counts on until it is written, or its request ends."""
        self._arriving -= size
        if self.admitted:
            self._arrived += size
        self._recount()

    def reply_may_grow(self, to_come: int) -> bool:
        self.to_come = to_come
        return self.capacity.lets_reply_grow(self)

    async def wait_for_room(self) -> None:
        """Returns when a reply that could not grow may take one more read."""
        waiter = asyncio.get_running_loop().create_future()
        self.capacity.waiting[waiter] = self
        self.blocked = True  # so that the provider is not blamed for the silence
        try:
            await waiter
        finally:
            del self.capacity.waiting[waiter]
            self.blocked = self.client is not None and self.client.writing_paused

    def writing_reply(self) -> None:
        """The reply is about to count as unsent, and must not count twice."""
        self._arrived = 0

    def count_unsent(self, size: int) -> None:
        self.unsent = size
        self._recount()
        if size and self.capacity.buffered > self.capacity.max_buffered:
            self.capacity.note_unsent(self)

    def _settle_declared(self, size: int) -> None:
        self._declared -= size
        self.share.declared -= size

    def _change_team(self, team: str) -> None:
        """A load balancer sends the calls of many teams on one connection."""
        old = self.share
        new = self.capacity.share_of(team)
        if self.client is not None:
            del old.holdings[self]
            new.holdings[self] = None
        old.buffered -= self.buffered
        new.buffered += self.buffered
        self.share = new

    def _recount(self) -> None:
        total = 0
        if not self._is_cut:
            total = self.unasked + self._body + self._arriving + self._arrived + self.unsent
        more = total - self.buffered
        capacity = self.capacity
        self.buffered = total
        self.share.buffered += more
        capacity.buffered += more
        if more <= 0 and (capacity.waiting or capacity.passing is not None):
            capacity.wake_replies()
