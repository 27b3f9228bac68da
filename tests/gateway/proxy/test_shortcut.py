"""Events that come one to a read are spared their decoding, and nothing that a user sees depends on that."""

import asyncio
import copy
import json
import random
import re
from contextlib import asynccontextmanager

import pytest

from gateway.dialects import CONVERSATION_DIALECTS, sse
from gateway.dialects.common.meter import Kind
from middleware import Layer, Request, Tap
from tests.support import wire
from tests.support.gateway import NO_RETRY
from tests.support.wire import DIALECTS, PATHS

WORDS = ("Hello", ' "there",\n', " naïve \\", " world", "")
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
seen_by_the_tap = []


class Noting(Tap):
    def write(self, event):
        seen_by_the_tap.append(event)
        super().write(event)


class Note(Layer):
    def tap(self, ctx, sink):
        return Noting(sink)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def meter_after_a_start(dialect):
    request = Request(json.dumps(wire.request(dialect, stream=True)).encode())
    _, meter = CONVERSATION_DIALECTS[dialect].prepare(request, CONVERSATION_DIALECTS[dialect].params(request))
    meter.event(*sse.parse(wire.events(dialect)[0]))
    return meter


@pytest.fixture
async def streaming(start):
    """Opens a stream, and gives `send`, which has the provider write and waits until the client has read."""
    connected = asyncio.get_running_loop().create_future()

    async def handle(reader, writer):
        await reader.readuntil(b"}")
        connected.set_result(writer)

    @asynccontextmanager
    async def open_stream(dialect, **config):
        gateway = await start(base_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", **config)
        opening = asyncio.ensure_future(gateway.open(PATHS[dialect], wire.request(dialect, stream=True)))
        writer = await connected
        first = wire.events(dialect)[0]
        writer.write(HEAD + chunk(first))
        response = await opening
        assert await response.content.readexactly(len(first)) == first

        async def send(event, on_the_wire=None):
            writer.write(on_the_wire or chunk(event))
            assert await response.content.readexactly(len(event)) == event

        yield gateway, send, response, writer
        response.close()
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        yield open_stream


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_hang_up_is_charged_for_each_event(streaming, dialect):
    word = wire.events(dialect, words=["x" * 400])
    delta = next(event for event in word if b"x" * 400 in event)
    assert re.fullmatch(meter_after_a_start(dialect).text_event.encode(), delta)
    async with streaming(dialect) as (gateway, send, _, _):
        for _ in range(10):
            await send(delta)
    assert (await gateway.settled())["output_tokens"] == 1000


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_tap_sees_every_event(streaming, dialect):
    seen_by_the_tap.clear()
    events = wire.before_usage(dialect, wire.events(dialect, words=WORDS))
    async with streaming(dialect, stack=[*NO_RETRY, f"{__name__}:Note"]) as (_, send, _, _):
        for event in events[1:]:
            await send(event)
    assert seen_by_the_tap == events


async def test_only_silence_times_a_stream_out(streaming, clock):
    word = wire.events("chat")[1]
    async with streaming("chat", stack=[*NO_RETRY[:-1], {"timeout": {"idle": "4s"}}]) as (_, send, reply, _):
        for _ in range(5):
            await send(word)
            clock.advance(3.9)
        await send(word)
        clock.advance(4.2)
        assert b"silent for 4 s" in await reply.content.readuntil(b"\n\n")


async def test_what_only_looks_like_a_chunk_is_read_as_it_is_framed(streaming):
    word = wire.events("chat")[1]
    comment = b": a comment\n\n"
    inner = chunk(word)
    async with streaming("chat") as (_, send, _, _):
        await send(word)
        await send(comment, b"%x\r\n%b" % (len(comment + inner) + 1, comment))
        await send(inner.removesuffix(b"\r\n"), inner)
        await send(b"\r\n\n" + word, b"\n\r\n" + chunk(word))


async def test_a_chunk_of_the_wrong_length_breaks_the_stream(streaming):
    word = wire.events("chat")[1]
    async with streaming("chat") as (_, send, reply, provider):
        await send(word)
        provider.write(b"%x\r\n%b\r\n" % (len(word) - 5, word))
        assert b"not valid HTTP" in await reply.read()


INSERTS = (
    *(b'"', b"\\", b"\n", b"\r", b" ", b",", b"}", b"0", b"\xff", b"\\u12", b'"x":1,', b'"x":null,'),
    *(b'"usage":{"prompt_tokens":1,"output_tokens":5},', b'"error":"no",', b'"finish_reason":"stop",'),
    *(b'"type":"error",', b'"refusal":"no",', b'"reasoning":"hm",', b'"item":{"id":"i"},', b'"delta":null,'),
)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_event_that_matches_would_only_have_added_its_text(dialect):
    begun = meter_after_a_start(dialect)
    pattern = re.compile(begun.text_event.encode())
    events = wire.events(dialect, words=WORDS) + wire.events(dialect, tool=("f", {"a": 1}))
    rng = random.Random(0)
    matched = 0
    for _ in range(10_000):
        event = rng.choice(events)
        for _ in range(rng.randrange(3)):
            after_a_comma = [found.end() for found in re.finditer(rb"[,{]", event)]
            at = rng.choice([rng.randrange(len(event)), *after_a_comma])
            event = event[:at] + rng.choice(INSERTS) + event[at + rng.choice([0, 0, 0, 1]) :]
        found = pattern.fullmatch(event)
        if found is None or b"\xff" in found[found.lastindex]:
            continue
        matched += 1
        assert sse.Framer().feed(event) == [event]
        meter = copy.copy(begun)
        assert meter.event(*sse.parse(event)) is Kind.CONTENT, event
        assert vars(meter) == vars(begun) | {"text_bytes": len(found[found.lastindex])}, event
    assert matched > 500
