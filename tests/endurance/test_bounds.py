"""The stated limits, from just below and from far above, on a gateway that can't have more than 1 GiB."""

import asyncio
import gzip
import json
import sys
from collections import Counter, deque
from contextlib import AsyncExitStack, suppress
from itertools import chain, repeat
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from tests.support import agents, wire
from tests.support.gateway import ADMIN_KEY, NO_RETRY, OTHER_KEY, raw_head, read_response, served, until
from tests.support.oversight import guarded, pending
from tests.support.provider import answer, reply

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit"), pytest.mark.slow]

KIB, MIB, GIB = 2**10, 2**20, 2**30
CHAT = wire.PATHS["chat"]
GOOD, WHOLE = json.dumps(wire.request("chat")).encode(), json.dumps(wire.whole("chat")).encode()
FIRST, *_, LAST = EVENTS = wire.events("chat")


@pytest.fixture
async def capped(write_config, provider):
    """Whatever a test has sent, the gateway then still serves, holds nothing, and has nothing to report."""
    async with AsyncExitStack() as running:

        async def start(**overrides):
            config = write_config(**{"stack": NO_RETRY, "read_timeout": 60} | overrides)
            start.gateway = await running.enter_async_context(served("serve", "-c", config))
            psutil.Process(start.gateway.process.pid).rlimit(psutil.RLIMIT_DATA, (GIB, GIB))
            draining = asyncio.create_task(start.gateway.process.stdout.read())
            running.push_async_callback(asyncio.wait, [draining])
            running.callback(draining.cancel)
            return start.gateway

        provider.otherwise = reply(WHOLE)
        yield start
        provider.script, provider.otherwise = deque(), reply(WHOLE)

        async def is_well():
            status = (await start.gateway.call(key=OTHER_KEY)).status
            return (status, (await start.gateway.usage(None))["held_tokens"]) == (200, 0)

        await until(is_well)
        start.gateway.process.kill()
        assert b"Traceback" not in await start.gateway.process.stderr.read()


def filler(size, piece=b" "):
    block = piece * (MIB // len(piece))
    return chain(repeat(block, size // MIB), [piece * (size % MIB // len(piece))])


def pours(*parts, kind="application/json"):
    """A provider's reply that is never all in memory."""

    async def action(request, seen):
        await (response := web.StreamResponse(headers={"content-type": kind})).prepare(request)
        for part in chain(*parts):
            await response.write(part)
        return response

    return action


def streams(*parts):
    return pours(*parts, kind="text/event-stream")


async def poured_in(gateway, *parts):
    """The answer to a client that goes on sending until it has one."""

    async def send():
        with suppress(ConnectionError):
            for part in chain(*parts):
                writer.write(part)
                await writer.drain()
                await asyncio.sleep(0)

    async with gateway.socket() as (reader, writer):
        sending = asyncio.create_task(send())
        try:
            return await read_response(reader)
        finally:
            sending.cancel()


async def test_a_body(capped):
    gateway = await capped()
    full = GOOD.ljust(32 * MIB)
    assert (await poured_in(gateway, [raw_head(CHAT, len(full)), full])).status == 200
    chunks = repeat(b"100000\r\n%b\r\n" % bytes(MIB), 4096)
    for got in (
        await poured_in(gateway, [raw_head(CHAT, 2**40)], filler(4 * GIB)),
        await poured_in(gateway, [raw_head(CHAT, None, "transfer-encoding: chunked")], chunks),
    ):
        assert (got.status, "max_body" in got.message) == (413, True)


async def test_a_body_once_inflated(capped):
    gateway, packed = await capped(), {"content-encoding": "gzip"}
    assert (await gateway.send(CHAT, gzip.compress(GOOD.ljust(32 * MIB), 1), headers=packed)).status == 200
    bomb = gzip.compress(b" " * 16 * MIB) * 256
    answers = await asyncio.gather(*(gateway.send(CHAT, bomb, headers=packed) for _ in range(40)))
    assert {(got.status, "once inflated" in got.message) for got in answers} == {(413, True)}


async def test_headers(capped):
    gateway = await capped()
    for lines in (["x-long: " + "x" * (32 * KIB - 10)], [f"x-{n}: 1" for n in range(125)]):
        assert (await poured_in(gateway, [raw_head(CHAT, len(GOOD), *lines), GOOD])).status == 200
    opening = raw_head(CHAT, None)[:-2]
    for start, piece in ((b"POST /", b"x"), (opening + b"x-long: ", b"x"), (opening, b"x-more: 1\r\n")):
        got = await poured_in(gateway, [start], filler(4 * GIB, piece))
        assert (got.status, got.code) == (431, "request_too_large")


def listing(item):
    return lambda count: b'{"model":"m","messages":[%b]}' % ((item + b",") * count)[:-1]


@pytest.mark.parametrize(
    ("body", "below", "far_above", "cause"),
    [
        (lambda n: json.dumps(dict.fromkeys(range(n), 0) | {"model": "m"}).encode(), 999, 400_000, "fields"),
        (listing(b"{}"), 499_990, 11_000_000, "too many"),
        (listing(b'""'), 999_990, 11_000_000, "too many"),
        (listing(b"1"), 3_999_990, 16_000_000, "too many"),
        (lambda n: b'{"model":"m","messages":%b%b}' % (b"[" * n, b"]" * n), 499, 490_000, "nested"),
    ],
    ids=["fields", "structure", "strings", "values", "nesting"],
)
@pytest.mark.parametrize("options", [{}, guarded()], ids=["plain", "guarded"])
async def test_the_shape_of_a_body(capped, options, body, below, far_above, cause):
    gateway = await capped(**options)
    assert (await poured_in(gateway, [raw_head(CHAT, len(sent := body(below))), sent])).status == 200
    got = await poured_in(gateway, [raw_head(CHAT, len(sent := body(far_above))), sent])
    assert (got.status, cause in got.message) == (400, True), got.body


async def test_a_providers_headers(capped, provider):
    async def endless(request, seen):
        for part in chain([b"HTTP/1.1 200 OK\r\n"], filler(4 * GIB, b"x-more: 1\r\n")):
            request.transport.write(part)
            await request.writer.drain()

    gateway = await capped()
    provider.will(reply(WHOLE, headers={f"x-{n}": "x" * 1_000 for n in range(63)}), endless)
    assert (await gateway.call()).status == 200
    got = await gateway.call()
    assert (got.status, "64 KiB of headers" in got.message) == (502, True)


async def test_a_whole_reply(capped, provider):
    gateway = await capped()
    provider.will(pours([WHOLE], filler(256 * MIB - len(WHOLE))), pours(filler(4 * GIB)))
    async with gateway.open(CHAT, GOOD) as response:
        assert sum([len(part) async for part in response.content.iter_any()]) == 256 * MIB
    got = await gateway.call()
    assert (got.status, "more than 256 MiB" in got.message) == (502, True)


async def test_an_event(capped, provider):
    gateway = await capped()
    padded = [FIRST, EVENTS[1][:-2]], filler(64 * MIB - KIB), [b"\n\n", *EVENTS[2:]]
    provider.will(streams(*padded), streams([FIRST, b"data: "], filler(4 * GIB)))
    got = await gateway.call(stream=True)
    assert (len(got.body) > 63 * MIB, got.body.endswith(LAST)) == (True, True)
    assert b"more than 64 MiB" in (await gateway.call(stream=True)).body


async def test_a_stream_that_a_guardrail_holds(capped, provider):
    gateway = await capped(**guarded(at=["output"]))
    said = wire.events("chat", words=["word " * 200_000])[1]
    provider.will(*(streams([FIRST], repeat(said, count), EVENTS[-3:]) for count in (66, 4_000)))
    assert (await gateway.call(stream=True)).body.endswith(LAST)
    assert b"hold more than 64 MiB" in (await gateway.call(stream=True)).body


async def test_a_cache_entry(capped, provider):
    gateway = await capped(team={"stack": ["cache"]})
    for size, second in ((8 * MIB - 10 * KIB, "hit"), (100 * MIB, "miss")):
        provider.will(*(pours([WHOLE], filler(size)) for _ in range(1 if second == "hit" else 2)))
        for result in ("miss", second):
            got = await gateway.call(prompt=str(size))
            assert (got.headers["x-gateway-cache"], len(got.body)) == (result, len(WHOLE) + size)


async def test_a_tools_reply(capped, provider):
    tool = {"python": None, "http": f"{provider.url}/tool", "max_output": 5_000_000}
    gateway = await capped(**agents.hosting({"read": tool}))
    ending = agents.says(lambda heard: heard.last_results[0][-30:])
    for size, end in ((4 * MIB, "xxx"), (4 * GIB, "past 4 MiB.]")):
        provider.will(agents.calls(("read", {})), pours(filler(size, b"x")), ending)
        assert (await agents.turn(gateway))["output"].endswith(end)


async def test_an_approval(capped, provider):
    tool = {"python": None, "http": f"{provider.url}/tool"}
    policy = [{"tool": "write", "effect": "require_approval"}]
    gateway = await capped(**agents.hosting({"write": tool}), policy=policy)
    provider.will(*(agents.calls(("write", {"text": "x" * size})) for size in (MIB - 2 * KIB, 20 * MIB)))
    provider.will(agents.says(lambda heard: heard.last_results[0]))
    assert (await agents.turn(gateway))["status"] == "paused"
    assert "too large to be held" in (await agents.turn(gateway))["output"]
    assert len(await pending(gateway)) == 1


async def test_a_teams_pending_approvals(capped, provider):
    tool = {"python": None, "http": f"{provider.url}/tool"}
    gateway = await capped(**agents.hosting({"write": tool}), policy=[{"effect": "require_approval"}])
    held = []
    for batch in range(30):
        provider.script = deque([agents.calls(*(("write", {"n": [batch, n]}) for n in range(100)))])
        provider.otherwise = agents.says(lambda heard: heard.last_results[0])
        held.append(len((result := await agents.turn(gateway))["pending"]))
    assert (held, "1,000 pending" in result["output"]) == ([100] * 10 + [0] * 20, True)


async def test_an_mcp_servers_tools(capped, provider):
    command = [sys.executable, str(Path(__file__).parents[1] / "support/mcp_server.py")]
    gateway = await capped(
        **agents.hosting({"shop": {"python": None, "mcp": command, "env": {"ENDLESS": "1"}}})
    )
    provider.otherwise = agents.says(lambda heard: str(len(heard.tools)))

    async def tools_offered():
        return int((await agents.turn(gateway))["output"])

    await until(tools_offered, seconds=60)  # a turn doesn't wait long for a server's first listing
    assert await tools_offered() == 1000


async def test_the_queue(capped, provider):
    waits = [{"rate_limit": {"wait": "60s", "queue": 49}}]
    gateway = await capped(stack=waits, team={"limits": {"concurrency": 1}})
    provider.otherwise = answer(after=(let_go := asyncio.Event()))
    sent = [asyncio.create_task(gateway.call()) for _ in range(500)]
    await until(lambda: sum(each.done() for each in sent) == 450)
    let_go.set()
    assert Counter(got.status for got in await asyncio.gather(*sent)) == {200: 50, 429: 450}


async def test_a_session(capped, provider):
    gateway, statuses = await capped(**agents.hosting()), []
    provider.seen = deque(maxlen=0)
    for size in (31 * MIB, 31 * MIB, MIB, 31 * MIB, 31 * MIB):
        body = json.dumps({"input": "x" * size, "session": "long"}).encode()
        got = await poured_in(gateway, [raw_head("/v1/agents/helper/turns", len(body)), body])
        statuses.append(got.status)
    assert (statuses, "passed 64 MiB" in got.message) == ([200, 200, 200, 200, 413], True)


async def test_an_import(capped):
    gateway = await capped()
    ledger = f"{gateway.admin_url}/admin/ledger"
    header, end = (await gateway.send(ledger, key=ADMIN_KEY)).body.splitlines()
    for size, status in ((4 * MIB - KIB, 200), (100 * MIB, 413)):
        body = b"%b\n%b\n" % (header.ljust(size), end)
        assert (await gateway.send(ledger, body, key=ADMIN_KEY)).status == status


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"team": {"limits": {"requests": "50/day"}}}, "rate_limit_exceeded"),
        ({"team": {"limits": {"concurrency": 50}}}, "rate_limit_exceeded"),
        ({"team": {"limits": {"output_tokens": "50k/day"}}}, "rate_limit_exceeded"),
        ({"team": {"budget": {"usd": "0.505/month"}}}, "rate_limit_exceeded"),
        ({"max_calls": 50}, "overloaded"),
        ({"max_buffered": 50 * 100}, "overloaded"),
    ],
    ids=["requests", "concurrency", "tokens", "budget", "max_calls", "max_buffered"],
)
async def test_fifty_calls_fit_and_two_thousand_more_do_not(capped, provider, options, refusal):
    gateway, let_go = await capped(**options), asyncio.Event()
    provider.otherwise = answer(after=let_go)
    body = json.dumps(wire.request("chat", max_tokens=1_000)).encode().ljust(100)

    async def codes():
        return [(await gateway.send(CHAT, body)).code for _ in range(10)]

    admitted = asyncio.gather(*(gateway.send(CHAT, body) for _ in range(50)))
    await until(lambda: provider.active == 50)
    assert Counter(chain(*await asyncio.gather(*(codes() for _ in range(200))))) == {refusal: 2_000}
    let_go.set()
    assert {got.status for got in await admitted} == {200}


async def test_more_uploads_than_memory(capped, provider):
    gateway = await capped(max_buffered="256MiB")
    provider.seen, provider.otherwise = deque(maxlen=0), answer(after=(let_go := asyncio.Event()))
    uploads = [
        asyncio.create_task(
            poured_in(gateway, [raw_head(CHAT, 32 * MIB), GOOD], filler(32 * MIB - len(GOOD)))
        )
        for _ in range(64)
    ]
    await until(lambda: sum(each.done() for each in uploads) == 56)
    let_go.set()
    assert Counter(got.status for got in await asyncio.gather(*uploads)) == {200: 8, 503: 56}
