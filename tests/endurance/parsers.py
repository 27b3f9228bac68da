"""What must hold of each parser that we wrote, whatever bytes it is given. Each has inputs to start from."""

import gzip
import json
from contextlib import suppress
from types import SimpleNamespace

from msgspec.structs import astuple

from gateway.config import values
from gateway.dialects import CONVERSATION_DIALECTS, sse
from gateway.dialects.agent_history import read_history
from gateway.dialects.translation import Translation, TranslationTarget
from gateway.proxy.exchange import Exchange
from gateway.transport.connection import Connection
from middleware import Refusal, Reply, Request, Sink, UpstreamError, units
from middleware.request import without_surrogates
from tests.support import wire

_DIALECTS = list(CONVERSATION_DIALECTS.values())
# The first byte of an input to `reply` has these flags, and its remainder picks the dialect.
_STREAMS = 4
_IN_PIECES = 8


def _pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def framer(data):
    """However it is cut, no byte is lost and the events say the same."""
    readings = []
    for size in (len(data) or 1, 1, 7):
        cutter = sse.Framer()
        events = []
        for piece in _pieces(data, size):
            events += cutter.feed(piece)
        events.append(bytes(cutter.rest))
        assert b"".join(events) == data
        readings.append([parsed for parsed in map(sse.parse, events) if any(parsed)])
    assert readings[0] == readings[1] == readings[2]


def reply(data):
    """A provider's bytes end as a reply or as its failure, with usage that can be booked."""
    choice = data[:1].ljust(1)[0]
    data = data[1:]
    dialect = _DIALECTS[choice % len(_DIALECTS)]
    streams = bool(choice & _STREAMS)
    request = Request(json.dumps(wire.request(dialect.name, stream=streams)).encode())
    _, meter = dialect.prepare(request, dialect.params(request))
    exchange = Exchange(SimpleNamespace(name="p", scrub=bytes), meter, Sink(), streams)
    connection = _connection_without_a_socket(exchange)
    size = 11 if choice & _IN_PIECES else len(data)
    for piece in _pieces(data, size or 1):
        if connection.open:
            connection.data_received(piece)
    connection.connection_lost(None)
    if not isinstance(exchange._result, Reply | UpstreamError):
        raise AssertionError(f"it ended as {exchange._result!r}") from exchange._result
    if meter.usage:
        assert all(type(count) is int and 0 <= count < 2**53 for count in astuple(meter.usage))


def _connection_without_a_socket(exchange):
    """Puts the exchange where `run` would have it once the request is sent, since a fuzzer has no loop."""
    connection = Connection(lambda _: None)
    quiet = dict.fromkeys(("writelines", "abort", "is_closing", "get_write_buffer_size"), lambda *_: 0)
    connection.connection_made(SimpleNamespace(**quiet))
    exchange._connection = connection
    exchange._body = []
    exchange._closing_timer = True
    connection.send(b"", [], exchange)
    return connection


def envelope(data):
    """A body is refused, or read as the standard library reads it, by both of our ways."""
    try:
        request = Request(data)
    except Refusal:
        assert not any(_skimmed(each, data) for each in _DIALECTS)
        return
    with suppress(RecursionError):
        members = json.loads(without_surrogates(data), object_pairs_hook=list, parse_int=str)
        assert [name for name, _ in members] == list(request)
        edited = json.loads(request.replace(model="x").body, parse_int=str)
        assert edited == json.loads(data, parse_int=str) | {"model": "x"}
    for dialect in _DIALECTS:
        skimmed = _skimmed(dialect, data)
        if skimmed is not None:
            assert skimmed.sorted_fields() == request.sorted_fields()
        assert dialect.estimator.estimate(request) >= 0
        with suppress(Refusal):
            read_history(request, dialect)
        with suppress(Refusal):
            dialect.resource_refs(request)
            params = dialect.params(request)
            dialect.prepare(request, params)
            for other in CONVERSATION_DIALECTS.keys() - {dialect.name}:
                Translation(data, params, dialect.name, TranslationTarget(other, "m", 100))


def _skimmed(dialect, data):
    with suppress(Refusal):
        skimmed = dialect.estimator.skim(data)
        if skimmed is not None:
            return skimmed[0]
    return None


def amounts(data):
    """A text is refused with a reason, or is a finite amount that is not negative."""
    parsers = [
        each
        for module in (units, values)
        for name, each in vars(module).items()
        if name.startswith("parse_") and each.__module__ == module.__name__
    ]
    for parse in parsers:
        try:
            value = parse(data.decode(errors="replace"))
        except ValueError:
            continue
        number = value[0] if type(value) is tuple else value
        assert not isinstance(number, int | float) or 0 <= number < float("inf"), parse


def _first_byte(dialect_index, flags):
    for value in range(256):
        if value % len(_DIALECTS) == dialect_index and value & (_STREAMS | _IN_PIECES) == flags:
            return bytes([value])
    raise AssertionError("no byte says both")


def _replies():
    for index, dialect in enumerate(CONVERSATION_DIALECTS):
        body = json.dumps(wire.whole(dialect)).encode()
        events = wire.events(dialect)
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in (*events, b""))
        chunked = b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n" + chunks
        for flags, rest in (
            (0, b"content-length: %d\r\n\r\n%b" % (len(body), body)),
            (0, b"content-encoding: gzip\r\n\r\n" + gzip.compress(body, mtime=0)),
            (_STREAMS | _IN_PIECES, chunked),
            (_STREAMS, b"\r\n" + b"".join(events)),
            (_STREAMS, b'\r\nevent: error\ndata: {"error":{"code":429,"message":"No."}}\n\n'),
        ):
            yield _first_byte(index, flags) + b"HTTP/1.1 200 OK\r\n" + rest
    yield b"\0HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 429 No\r\nretry-after: 15 Jan 2030 12:00:00 GMT\r\n\r\n{}"


_ASKED = {"stream": True, "max_tokens": 5, "stream_options": {}, "tools": [{"type": "function", "name": "f"}]}
TARGETS = {
    "framer": (framer, [b"".join(wire.events("messages")[:3]), b"data:a\r\n\r\n: b\r\rdata: c\r\n"]),
    "reply": (reply, list(_replies())),
    "envelope": (
        envelope,
        [json.dumps(wire.request(each, "é\ud83d", **_ASKED)).encode() for each in CONVERSATION_DIALECTS],
    ),
    "units": (
        amounts,
        [b"1,000 per Minute", b"$1.5k/month", b"1h 30m", b"32MiB", b"20%", b"redis://:a@b:1/2?prefix=c"],
    ),
}
