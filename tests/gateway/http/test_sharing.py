"""One team can't take a process's calls, memory, sockets or event loop from another."""

import asyncio
import json
import resource
import socket
import zlib
from contextlib import AsyncExitStack

import pytest

from gateway.http.pacer import Pacer
from tests.support import wire
from tests.support.gateway import OTHER_KEY, raw_head, read_response, until
from tests.support.oversight import guarded
from tests.support.provider import HANG, answer, reply, stream

MIB = 2**20
CHAT = wire.PATHS["chat"]
WHOLE = json.dumps(wire.whole("chat")).encode()


def call(**fields):
    body = json.dumps(wire.request("chat", **fields)).encode()
    return raw_head(CHAT, len(body)) + body


@pytest.fixture
async def leave():
    """Sends bytes on a new connection, whose reader takes next to nothing until it is asked."""
    async with AsyncExitStack() as opened:

        async def leave(gateway, data):
            reader, writer = await opened.enter_async_context(gateway.socket(data))
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            return reader

        yield leave


async def until_buffered(gateway, least, most=2**40):
    async def is_so():
        return least <= await gateway.metric("gateway_buffered_bytes") <= most

    await until(is_so)


async def b_is_served(gateway, **fields):
    return await gateway.statuses(1, key=OTHER_KEY, **fields) == [200]


async def test_a_declared_length_takes_no_room(start, leave):
    gateway = await start(team={"limits": {"concurrency": 1}})
    for _ in range(32):
        await leave(gateway, raw_head(CHAT, 32 * MIB) + b"{")
    await until_buffered(gateway, 32, 32)
    assert (await read_response(await leave(gateway, raw_head(CHAT, 32 * MIB)))).code == "overloaded"
    assert await b_is_served(gateway, prompt="x" * MIB)


async def test_a_teams_stalled_uploads_make_way_for_anothers_calls(start, provider, leave):
    gateway = await start(max_calls=50)
    uploads = [await leave(gateway, raw_head(CHAT, 1000) + b"{") for _ in range(50)]
    await until_buffered(gateway, 50)
    assert (await gateway.call()).code == "overloaded"
    provider.otherwise = answer(after=(go_on := asyncio.Event()))
    calls = [asyncio.create_task(gateway.call(key=OTHER_KEY)) for _ in range(35)]
    await until(lambda: provider.active == 35)
    assert [(await read_response(each)).code for each in uploads[:3]] == ["overloaded"] * 3
    await until_buffered(gateway, 47)
    go_on.set()
    assert {got.status for got in await asyncio.gather(*calls)} == {200}


async def test_another_team_gets_in_without_ending_calls_in_progress(start, provider):
    gateway = await start(max_calls=2, max_buffered="100KB")
    provider.will(*[answer(after=(go_on := asyncio.Event()))] * 2)
    held = [asyncio.create_task(gateway.call(prompt="x" * 49_000)) for _ in range(2)]
    await until(lambda: provider.active == 2)
    assert (await b_is_served(gateway, prompt="x" * 12_000), await gateway.statuses(1)) == (True, [503])
    go_on.set()
    assert [got.status for got in await asyncio.gather(*held)] == [200, 200]


@pytest.mark.slow
async def test_past_the_overdraft_a_stalled_upload_is_cut(start, leave):
    gateway = await start(max_buffered="40MiB", max_body="64MiB")
    upload = await leave(gateway, raw_head(CHAT, 40 * MIB) + bytes(39 * MIB))
    await until_buffered(gateway, 39 * MIB)
    assert await b_is_served(gateway, prompt="x" * 34 * MIB)
    assert (await read_response(upload)).code == "overloaded"


@pytest.mark.slow
async def test_unread_replies_are_bounded_and_cut_for_those_that_wait(start, provider, clock, leave):
    gateway = await start(max_buffered="8MiB")
    provider.will(*[reply(WHOLE.ljust(10 * MIB))] * 5)
    readers = [await leave(gateway, call()) for _ in range(4)]
    await until(lambda: len(provider.seen) == 4 and start.records)
    assert (len(start.records), await gateway.metric("gateway_buffered_bytes") < 13 * MIB) == (1, True)
    large = asyncio.create_task(gateway.call(key=OTHER_KEY))
    await until(lambda: len(provider.seen) == 5)
    assert await b_is_served(gateway)

    def time_passes():
        clock.advance(1)
        return large.done()

    await until(time_passes)
    assert len(large.result().body) == 10 * MIB
    got = await asyncio.gather(*map(read_response, readers), return_exceptions=True)
    assert any(isinstance(each, asyncio.IncompleteReadError | ConnectionError) for each in got)
    await until_buffered(gateway, 0, 0)


@pytest.mark.parametrize("declared", [True, False])
async def test_replies_that_do_not_fit_together_all_arrive(start, provider, declared):
    async def chunked(request, seen):
        response = await reply(body)(request, seen)
        response.enable_chunked_encoding()
        return response

    gateway, body = await start(max_buffered="1MiB"), WHOLE.ljust(2 * MIB)
    provider.will(*[reply(body) if declared else chunked] * 6)
    go = [gateway.call(key=OTHER_KEY), *(gateway.call() for _ in range(5))]
    assert {got.body == body for got in await asyncio.gather(*go)} == {True}
    await until_buffered(gateway, 0, 0)


async def test_an_unread_reply_is_a_call_in_flight_and_holds_back_the_next(start, provider, leave):
    gateway = await start(max_calls=1)
    provider.will(reply(WHOLE.ljust(8 * MIB)))
    reader = await leave(gateway, call() * 3)
    await until(lambda: start.records)
    assert ((await gateway.call()).code, len(provider.seen)) == ("overloaded", 1)
    assert [(await read_response(reader)).status for _ in range(3)] == [200] * 3


async def test_a_stream_that_a_guardrail_holds_is_counted(start, provider, leave):
    gateway = await start(**guarded(at=["output"]))
    provider.will(stream(*wire.events("chat", words=["word " * 20_000] * 10)[:11], HANG))
    await leave(gateway, call(stream=True))
    await until_buffered(gateway, 900_000)


async def test_a_fast_stream_arrives_whole_with_the_failure_that_ends_it(start, provider):
    async def pours_and_closes(request, seen):
        request.transport.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + begun)
        request.transport.close()
        await asyncio.Event().wait()

    gateway = await start()
    begun = b"".join(wire.events("chat", words=[f"{n} " for n in range(3_000)])[:2_900])
    provider.will(pours_and_closes)
    got = await gateway.call(stream=True)
    assert (got.body.startswith(begun), b"before the reply was complete" in got.body) == (True, True)


async def test_another_teams_call_passes_thirty_fast_streams(start, provider, leave):
    async def pours(request, seen):
        await go_on.wait()
        request.transport.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + events)
        request.transport.close()
        await asyncio.Event().wait()

    gateway, go_on = await start(), asyncio.Event()
    events = b"".join(wire.events("chat", words=["word "] * 400))
    provider.will(*[pours] * 30)
    for _ in range(30):
        await leave(gateway, call(stream=True))
    await until(lambda: len(provider.seen) == 30)
    go_on.set()
    assert await b_is_served(gateway)
    await until(lambda: len(start.records) == 31)
    assert [(each.team, each.outcome) for each in start.records] == [("b", "ok")] + [("a", "ok")] * 30


async def test_a_job_that_took_long_is_made_up_for_over_many_passes():
    pacer = Pacer()
    pacer.charge(0.05)
    next_job = asyncio.create_task(pacer.spend(0.001))
    for _ in range(20):
        await asyncio.sleep(0)
    assert not next_job.done()
    await next_job


@pytest.mark.parametrize("were_refused", [True, False])
async def test_a_burst_of_refused_calls_on_idle_connections_takes_turns(start, were_refused):
    gateway = await start(team={"limits": {"requests": "1/day"}})
    await gateway.call()
    await gateway.call(key=OTHER_KEY)
    async with AsyncExitStack() as opened:
        sockets = [await opened.enter_async_context(gateway.socket(b"")) for _ in range(200)]
        for reader, writer in sockets if were_refused else ():
            writer.write(call())
            await read_response(reader)
        before = len(start.records)
        for _, writer in sockets:
            writer.write(call())
        assert await b_is_served(gateway)
        assert {(await read_response(reader)).status for reader, _ in sockets} == {429}
    assert [each.team for each in start.records[before:]].index("b") < 190


async def test_heads_that_never_end_are_counted_and_cut(start, leave):
    gateway = await start(max_buffered="1MiB")
    head = b"POST / HTTP/1.1\r\n" + b"".join(b"x-%d: %b\r\n" % (n, b"x" * 30_000) for n in range(120))
    readers = [await leave(gateway, head) for _ in range(12)]
    ends = [asyncio.create_task(each.read()) for each in readers]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await until_buffered(gateway, 25 * MIB, 33 * MIB)
    assert await b_is_served(gateway)
    for each in ends:
        each.cancel()
    await asyncio.gather(*ends, return_exceptions=True)


async def test_connections_that_never_call_make_way(start, leave, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (168, 168))
    gateway = await start()
    readers = [await leave(gateway, b"") for _ in range(60)]
    assert (await readers[0].read(), await b_is_served(gateway), readers[-1].at_eof()) == (b"", True, False)


async def test_a_large_deflated_body_arrives_as_it_was(gateway, provider):
    body = json.dumps(wire.request("chat", " ".join(map(str, range(600_000))))).encode()
    got = await gateway.send(CHAT, zlib.compress(body, 1), headers={"content-encoding": "deflate"})
    assert (got.status, provider.seen[0].body == body) == (200, True)
