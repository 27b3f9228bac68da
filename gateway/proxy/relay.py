"""Carries a provider's event stream into a sink, one whole event at a time."""

from collections.abc import Callable

from gateway.dialects import sse
from gateway.dialects.meter import Kind, UsageMeter
from gateway.providers.provider import Provider
from gateway.proxy.failures import StreamError, opening_error
from gateway.transport.connection import BadReply
from middleware import Reply, Sink

MAX_EVENT = 64 * 2**20
_MAX_HELD = 64 * 1024
_CONTENT = Kind.CONTENT


class Relay:
    """Holds the head back until the first real event, because a 200 can open with an error.

    It holds the last event back until `finish`, because a client acts on it at once, and by then the
    call must be about to settle.
    """

    __slots__ = (
        "_provider",
        "_head",
        "_meter",
        "_sink",
        "_on_start",
        "_framer",
        "_held",
        "_held_size",
        "started",
        "closing",
    )

    def __init__(
        self, provider: Provider, head: Reply, meter: UsageMeter, sink: Sink, on_start: Callable[[], None]
    ) -> None:
        self._provider = provider
        self._head = head
        self._meter = meter
        self._sink = sink
        self._on_start = on_start
        self._framer = sse.Framer()
        self._held: list[bytes] = []
        self._held_size = 0
        self.started = False
        self.closing = False
        """Whether the last event has been read."""

    def feed(self, data: bytes) -> None:
        for event in self._framer.feed(data):
            self._take(event)
        if len(self._framer.rest) > MAX_EVENT:
            raise BadReply(f"sent an event of more than {MAX_EVENT >> 20} MiB")

    def finish(self) -> Reply:
        """The provider has no more to send."""
        if self._framer.rest:
            self._take(bytes(self._framer.rest))
        if not self.closing and not (self.started and self._meter.finished):
            raise BadReply("ended its stream before the reply was complete")
        if not self.started:
            self._start()
        self._sink.closing()
        self._flush()
        self._sink.end()
        return self._head

    def _take(self, event: bytes) -> None:
        name, data = sse.parse(event)
        if self.closing:
            self._hold(event)
            return
        kind = self._meter.event(name, data) if data and name != b"ping" else Kind.FILLER
        if kind is _CONTENT:
            if not self.started:
                self._start()
                self._flush()
            self._sink.write(event)
        elif kind is Kind.FILLER:
            (self._sink.write if self.started else self._hold)(event)
        elif kind is Kind.LAST:
            self.closing = True
            self._held.append(event)
        elif kind is Kind.ERROR:
            error = self._meter.error or {}
            if not self.started:
                raise opening_error(self._provider, self._head.headers, error)
            if self._meter.error_is_readable:
                whole = event if event.endswith((b"\n\n", b"\r\r", b"\r\n\r\n")) else event + b"\n\n"
                self._sink.write(self._provider.scrub(whole))
            raise StreamError(self._provider, error, delivered=self._meter.error_is_framed)

    def _hold(self, event: bytes) -> None:
        self._held_size += len(event)
        if self._held_size <= _MAX_HELD:
            self._held.append(event)

    def _start(self) -> None:
        self.started = True
        self._on_start()
        self._sink.start(self._head)

    def _flush(self) -> None:
        for event in self._held:
            self._sink.write(event)
        self._held.clear()
        self._held_size = 0
