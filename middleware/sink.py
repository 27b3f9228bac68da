"""Streams are pushed: the terminal calls `start`, `write` for each event, and `end`.

None of the three awaits, so they can be called from a socket's read callback. A writer that finds
the sink `blocked` stops reading its source until `drain` returns.
"""

from typing import Any

from middleware.reply import Reply


class Sink:
    """Where a stream ends up. This one discards it; override `write` to keep it."""

    _started = False

    @property
    def started(self) -> bool:
        """Whether output has begun, after which the call can't be repeated."""
        return self._started

    @property
    def blocked(self) -> bool:
        return False

    def start(self, head: Reply) -> None:
        self._started = True

    def write(self, event: Any) -> None:
        self._started = True

    def closing(self) -> None:
        """What follows tells the reader that all went well, so a sink may hold it until that is certain."""

    def end(self) -> None:
        """The stream is whole. A failed one never ends: the terminal raises instead."""

    async def drain(self) -> None:
        """Wait until the sink is no longer blocked."""


class Tap(Sink):
    """Passes everything on to `inner`. Override what you want to watch, change or hold back."""

    def __init__(self, inner: Sink) -> None:
        self.inner = inner

    @property
    def started(self) -> bool:
        return self._started or self.inner.started

    @property
    def blocked(self) -> bool:
        return self.inner.blocked

    def start(self, head: Reply) -> None:
        self._started = True
        self.inner.start(head)

    def write(self, event: Any) -> None:
        self._started = True
        self.inner.write(event)

    def closing(self) -> None:
        self.inner.closing()

    def end(self) -> None:
        self.inner.end()

    async def drain(self) -> None:
        await self.inner.drain()
