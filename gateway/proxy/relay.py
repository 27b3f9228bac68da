"""Carries a provider's event stream into a sink, one whole event at a time.

The head is held back until the first real event, because a 200 can open with an error, and until then the
call can still fail over. The last event is held back until `finish`, because a client acts on it at once,
and by then the call must be about to settle.
"""

from collections.abc import Callable
from typing import NoReturn

from gateway.dialects import sse
from gateway.dialects.common.meter import Kind, Malformed, UsageMeter
from gateway.http.client_sink import ClientSink
from gateway.providers.accounts import ProviderAccount
from gateway.proxy.shortcut import Shortcut
from gateway.transport.errors import BadReply
from middleware import Reply, Sink

MAX_EVENT = 64 * 2**20
_MAX_HELD = 64 * 1024
"""Bounds what is kept of the filler before the first event, and of whatever follows the last."""
_BLANK_LINES = (b"\n\n", b"\r\r", b"\r\n\r\n")
_NAMES_OF_CONTENT = (b"response.", b"message", b"content_block", b"error")
"""How the names begin of the events that clients read. One by another name may hold anything."""
_CONTENT = Kind.CONTENT  # for speed: it is read for every event, and a global is quicker than a member


class ErrorEvent(Exception):
    """The provider sent `event`, which holds the error that the meter now has."""

    def __init__(self, event: bytes) -> None:
        self.event = event


class Relay:
    """One streamed reply. Call `feed` with its bytes as they come, and then `finish`.

    Both raise `ErrorEvent`, `BadReply` or `Malformed`.
    """

    __slots__ = (
        "_account",
        "_head",
        "_meter",
        "_sink",
        "_on_start",
        "_framer",
        "_held",
        "_held_size",
        "_shortcut",
        "started",
        "closing",
    )

    def __init__(
        self,
        account: ProviderAccount,
        head: Reply,
        meter: UsageMeter,
        sink: Sink,
        on_start: Callable[[], None],
    ) -> None:
        self._account = account
        self._head = head
        self._meter = meter
        self._sink = sink
        self._on_start = on_start
        self._framer = sse.Framer()
        self._held: list[bytes] = []
        self._held_size = 0
        self._shortcut: Shortcut | None = None
        self.started = False
        """Whether the sink has been given the head."""
        self.closing = False
        """Whether the last event has been read."""

    def feed(self, data: bytes) -> None:
        for event in self._framer.feed(data):
            self._on_event(event)
        if len(self._framer.rest) > MAX_EVENT:
            raise BadReply(f"sent an event of more than {MAX_EVENT >> 20} MiB")

    def bytes_held(self) -> int:
        """The size of the event that is not yet whole."""
        return len(self._framer.rest)

    def shortcut(self) -> Callable[[bytes], bool] | None:
        """Returns what may take the next HTTP chunk in place of `feed`, if no event is under way."""
        if not self.started or self.closing or self._framer.rest:
            return None
        if self._shortcut is None:
            client = self._sink.direct_sink()
            if not isinstance(client, ClientSink) or not self._meter.text_event:
                return None
            transport = client.connection.transport
            if transport is None:
                return None
            self._shortcut = Shortcut(self._meter, client, transport)
        return self._shortcut.take

    def finish(self) -> Reply:
        """Ends the sink's stream and returns its head. Raises `BadReply` if the reply was cut short."""
        if self._framer.rest:
            self._on_event(bytes(self._framer.rest))
        is_complete = self.closing or (self.started and self._meter.finished)
        if not is_complete:
            raise BadReply("ended its stream before the reply was complete")
        if not self.started:
            self._start()
        self._sink.closing()
        for event in self._held:
            self._sink.write(event)
        self._sink.end()
        return self._head

    def _on_event(self, event: bytes) -> None:
        """Meters one event, and then writes it, holds it back, or drops it if the meter withholds it."""
        name, data = sse.parse(event)
        if self.closing:
            self._hold(event)
            return
        try:
            kind = self._meter.event(name, data) if data and name != b"ping" else Kind.FILLER
        except Malformed:
            if not name or name.startswith(_NAMES_OF_CONTENT) or not event.endswith(_BLANK_LINES):
                raise
            kind = Kind.FILLER
        if kind is _CONTENT and self.started:
            self._sink.write(event)
        elif kind is Kind.ERROR:
            self._fail(event)
        elif kind is Kind.WITHHELD:
            return
        elif not self.started:
            self._before_start(kind, event)
        elif kind is Kind.LAST:
            self.closing = True
            self._held.append(event)
        else:
            self._sink.write(event)

    def _before_start(self, kind: Kind, event: bytes) -> None:
        """Takes content, filler or the last event, while the sink has had nothing."""
        if kind is Kind.FILLER:
            self._hold(event)
            return
        self._held.append(event)
        if kind is Kind.LAST:
            self.closing = True
        else:
            self._start()

    def _fail(self, event: bytes) -> NoReturn:
        if not event.endswith(_BLANK_LINES):
            event += b"\n\n"
        raise ErrorEvent(event)

    def _hold(self, event: bytes) -> None:
        self._held_size += len(event)
        if self._held_size <= _MAX_HELD:
            self._held.append(event)

    def _start(self) -> None:
        self.started = True
        self._on_start()
        self._sink.start(self._head)
        if not self.closing:
            for event in self._held:
                self._sink.write(event)
            self._held.clear()
            self._held_size = 0
