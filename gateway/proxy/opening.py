"""A relay that keeps a stream from beginning until it has content, so that the call can still fail over.

The wait is bounded in time and in size. Once the stream has begun, events take the plain relay's way.
"""

import asyncio
from collections.abc import Callable

from gateway.dialects import sse
from gateway.dialects.common.meter import Kind
from gateway.dialects.common.opening import glance_at
from gateway.proxy.failures import failed_ending
from gateway.proxy.relay import Relay
from middleware import Reply

HOLD_SECONDS = 5.0
"""The longest that opening events wait for content."""
HOLD_PINGS_SECONDS = 1.0
"""After this long a ping ends the wait, since the provider sends it to keep the client from giving up."""
_MAX_OPENING = 2**20
"""Responses repeats the request's instructions and tools in each of its opening events."""


class HoldingRelay(Relay):
    """Call `watch` before `feed`, and `stop_timer` however the stream ends."""

    # Class defaults, so that the constructor can stay the plain relay's.
    _timer: asyncio.TimerHandle | None = None
    _opened_at = 0.0
    _opening_size = 0
    _failure = ""
    """A finish reason that means failure. It is raised at the stream's end, since usage may follow it."""

    def watch(self, on_error: Callable[[Exception], None]) -> None:
        """`on_error` takes what is raised when the wait runs out, as no caller is there to catch it."""
        self._on_error = on_error

    @property
    def has_events(self) -> bool:
        """Whether an event has come, though it may still be held."""
        return self._opening_size > 0

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def finish(self) -> Reply:
        if self._failure:
            self._raise_failure()
        return super().finish()

    def _before_start(self, kind: Kind, event: bytes) -> None:
        name, data = sse.parse(event)
        if kind is Kind.FILLER:
            self._hold(event)
            if self._timer is not None and (name or data) and self._seconds_held() >= HOLD_PINGS_SECONDS:
                self._start()
            return
        glance = glance_at(data)
        self._failure = self._failure or glance.failure
        self._held.append(event)
        self._opening_size += len(event)
        if kind is Kind.LAST:
            self.closing = True
        elif glance.has_content or self._opening_size > _MAX_OPENING:
            self._start()
        elif self._timer is None:
            loop = asyncio.get_running_loop()
            self._opened_at = loop.time()
            self._timer = loop.call_later(HOLD_SECONDS, self._stop_waiting)
            self._sink.opened()

    def _seconds_held(self) -> float:
        return asyncio.get_running_loop().time() - self._opened_at

    def _stop_waiting(self) -> None:
        if self.closing:  # `finish` is about to be called
            return
        try:
            self._start()
        except Exception as error:
            self._on_error(error)

    def _start(self) -> None:
        self.stop_timer()
        if self._failure:
            self._raise_failure()
        super()._start()

    def _raise_failure(self) -> None:
        self._meter.error = {}  # so that it is charged as a failure
        raise failed_ending(self._account, self._failure)
