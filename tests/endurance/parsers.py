"""What must hold of each parser that we wrote, whatever bytes it is given. Each has inputs to start from."""

import gzip
import json
from contextlib import suppress
from types import SimpleNamespace

from gateway.config import values
from gateway.dialects import CONVERSING, sse
from gateway.dialects.translation import Translation, TranslationTarget
from gateway.proxy.exchange import Exchange
from gateway.transport.connection import Connection
from middleware import Refusal, Reply, Request, Sink, UpstreamError, units
from middleware.request import without_surrogates
from tests.support import wire

_WIRES = list(CONVERSING.values())


def _pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def framer(data):
    """However it is cut, no byte is lost and the events say the same."""
    readings = []
    for size in (len(data) or 1, 1, 7):
        cutter = sse.Framer()
        events = [
            *(event for piece in _pieces(data, size) for event in cutter.feed(piece)),
            bytes(cutter.rest),
        ]
        assert b"".join(events) == data
        readings.append([each for each in map(sse.parse, events) if any(each)])
    assert readings[0] == readings[1] == readings[2]


def reply(data):
    """A provider's bytes end as a reply or as its failure, with usage that can be booked."""
    choice, data = data[:1].ljust(1)[0], data[1:]
    dialect, streams = _WIRES[choice % 3], bool(choice & 4)
    request = Request(json.dumps(wire.request(dialect.name, stream=streams)).encode())
    reading = dialect.prepare(request, dialect.params(request))[1]
    exchange = Exchange(SimpleNamespace(name="p", scrub=bytes), reading, Sink(), streams)
    connection = exchange._connection = Connection(lambda _: None)
    quiet = dict.fromkeys(("writelines", "abort", "is_closing", "get_write_buffer_size"), lambda *_: 0)
    connection.connection_made(SimpleNamespace(**quiet))
    exchange._body, exchange._closing_timer = [], True
    connection.send(b"", [], exchange)
    for piece in _pieces(data, 11 if choice & 8 else len(data) or 1):
        if connection.open:
            connection.data_received(piece)
    connection.connection_lost(None)
    if not isinstance(exchange._result, Reply | UpstreamError):
        raise AssertionError(f"it ended as {exchange._result!r}") from exchange._result
    counts = (
        [getattr(reading.usage, name) for name in reading.usage.__struct_fields__] if reading.usage else []
    )
    assert all(type(each) is int and 0 <= each < 2**53 for each in counts)


def envelope(data):
    """A body is refused, or read as the standard library reads it, by both of our ways."""
    try:
        request = Request(data)
    except Refusal:
        assert not any(_skimmed(each, data) for each in _WIRES)
        return
    with suppress(RecursionError):
        members = json.loads(without_surrogates(data), object_pairs_hook=list, parse_int=str)
        assert [name for name, _ in members] == list(request)
        assert json.loads(request.replace(model="x").body, parse_int=str) == json.loads(
            data, parse_int=str
        ) | {"model": "x"}
    for dialect in _WIRES:
        if (skimmed := _skimmed(dialect, data)) is not None:
            assert skimmed.sorted_fields() == request.sorted_fields()
        assert dialect.estimator.estimate(request) >= 0
        with suppress(Refusal):
            dialect.resource_refs(request)
            dialect.prepare(request, terms := dialect.params(request))
            for other in CONVERSING.keys() - {dialect.name}:
                Translation(data, terms, dialect.name, TranslationTarget(other, "m", 100))


def _skimmed(dialect, data):
    with suppress(Refusal):
        skimmed = dialect.estimator.skim(data)
        return skimmed and skimmed[0]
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


def _replies():
    for choice, dialect in enumerate(CONVERSING):
        body, events = json.dumps(wire.whole(dialect)).encode(), wire.events(dialect)
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in (*events, b""))
        head = b"HTTP/1.1 200 OK\r\n"
        for flags, rest in (
            (0, b"content-length: %d\r\n\r\n%b" % (len(body), body)),
            (0, b"content-encoding: gzip\r\n\r\n" + gzip.compress(body, mtime=0)),
            (12, b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n" + chunks),
            (4, b"\r\n" + b"".join(events)),
            (4, b'\r\nevent: error\ndata: {"error":{"code":429,"message":"No."}}\n\n'),
        ):
            yield bytes([next(n for n in range(256) if (n % 3, n & 12) == (choice, flags))]) + head + rest
    yield b"\0HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 429 No\r\nretry-after: 15 Jan 2030 12:00:00 GMT\r\n\r\n{}"


_ASKED = {"stream": True, "max_tokens": 5, "stream_options": {}, "tools": [{"type": "function", "name": "f"}]}
TARGETS = {
    "framer": (framer, [b"".join(wire.events("messages")[:3]), b"data:a\r\n\r\n: b\r\rdata: c\r\n"]),
    "reply": (reply, list(_replies())),
    "envelope": (
        envelope,
        [json.dumps(wire.request(each, "é\ud83d", **_ASKED)).encode() for each in CONVERSING],
    ),
    "units": (
        amounts,
        [b"1,000 per Minute", b"$1.5k/month", b"1h 30m", b"32MiB", b"20%", b"redis://:a@b:1/2?prefix=c"],
    ),
}
