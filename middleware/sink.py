"""Streams are pushed: the terminal calls `start`, `write` for each event, and `end`.

None of the three awaits, so they can be called from a socket's read callback. A writer that finds
the sink `blocked` stops reading its source until `drain` returns.
"""

from typing import Any

from middleware.reply import Reply


class Sink:
    """Where a stream ends up. This one discards it; override `write` to keep it.

        class Printer(Sink):
            def write(self, event):
                super().write(event)
                print(event)

        await chain(ModelCall(stream=True, sink=Printer()))

    An override of `start` or `write` should call the base method, which sets `started`.
    """

    _started = False
    last_direct_write = 0
    """When, by the clock's `now`, an event last came by `direct_sink`, unseen by any tap."""

    @property
    def started(self) -> bool:
        """Whether output has begun, after which the call can't be repeated."""
        return self._started

    @property
    def blocked(self) -> bool:
        """Whether the reader is behind. `write` still works, but the writer should await `drain`."""
        return False

    def opened(self) -> None:
        """Note that the source has answered, though its first events are held back. Nothing has started."""

    def start(self, head: Reply) -> None:
        """Begin the stream, once and before any event. `head` has its status and headers, and no body."""
        self._started = True

    def write(self, event: Any) -> None:
        """Take one event. For a model call in the gateway, that is the bytes of one whole SSE event."""
        self._started = True

    def closing(self) -> None:
        """Note that the remaining events tell the reader that all went well.

        A sink may hold them back until that is certain.
        """

    def end(self) -> None:
        """Note that the stream is whole. A failed one never ends: the terminal raises instead."""

    async def drain(self) -> None:
        """Wait until the sink is no longer blocked."""

    def bytes_held(self) -> int:
        """How much of the stream the sink keeps in memory. The gateway counts it against `max_buffered`."""
        return 0

    def direct_sink(self) -> "Sink | None":
        """Return a sink that can take, in this one's place, events that only add text to a begun stream.

        It is None unless a subclass says otherwise, so a tap sees every event. A tap that has no use for
        those can speed a stream up with `return self.inner.direct_sink()`.
        """
        return None


class Tap(Sink):
    """A sink that passes everything on to `inner`. Override what you want to watch, change or hold back.

        class Shouting(Tap):
            def write(self, event):
                super().write(event.upper())

        class Shout(Layer):
            def tap(self, ctx, sink):
                return Shouting(sink)

    A tap serves one call, so it may keep state on `self`. If it raises, the stream ends with that error.

    Args:
        inner: The next sink on the way to the caller, which `Layer.tap` is given.
    """

    def __init__(self, inner: Sink) -> None:
        self.inner = inner

    @property
    def started(self) -> bool:
        """Whether output has begun, through this tap or past it."""
        return self._started or self.inner.started

    @property
    def blocked(self) -> bool:
        """Whether `inner` is blocked."""
        return self.inner.blocked

    def opened(self) -> None:
        """Pass on the notice that the source has answered."""
        self.inner.opened()

    def start(self, head: Reply) -> None:
        """Pass on the stream's status and headers."""
        self._started = True
        self.inner.start(head)

    def write(self, event: Any) -> None:
        """Pass on one event. An override may pass on another, several, or none."""
        self._started = True
        self.inner.write(event)

    def closing(self) -> None:
        """Pass on the notice that the last events are coming."""
        self.inner.closing()

    def end(self) -> None:
        """Pass on the end. An override must first write any events that it has held back."""
        self.inner.end()

    async def drain(self) -> None:
        """Wait until `inner` is no longer blocked."""
        await self.inner.drain()

    def bytes_held(self) -> int:
        """What `inner` keeps. An override that holds events back adds their size."""
        return self.inner.bytes_held()
