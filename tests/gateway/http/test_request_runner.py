"""The requests of one connection: their order, what they share, and when the connection ends."""

import asyncio
import gc
import json
import weakref
from contextvars import ContextVar

import pytest

from gateway.http import request_runner
from middleware import Layer
from tests.support import wire
from tests.support.gateway import NO_RETRY, raw_head, read_response, until
from tests.support.provider import answer, hang

GOOD = json.dumps(wire.request("chat")).encode()
CALL = raw_head(wire.PATHS["chat"], len(GOOD)) + GOOD
H2C = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAMAAABk")
calls_in_this_context = ContextVar("calls", default=0)
unwound = []
noted_tasks = weakref.WeakSet()


class CountsInItsContext(Layer):
    def after(self, ctx, result):
        calls_in_this_context.set(calls_in_this_context.get() + 1)
        result.headers["x-calls"] = str(calls_in_this_context.get())
        return result


class UnwindsSlowly(Layer):
    async def __call__(self, ctx, next):
        try:
            return await next(ctx)
        finally:
            await asyncio.sleep(0.1)
            unwound.append(ctx.team)


class NotesItsTask(Layer):
    def before(self, ctx):
        noted_tasks.add(asyncio.current_task())


async def test_pipelined_requests_are_answered_in_order_and_share_no_context(start):
    gateway = await start(stack=[*NO_RETRY, f"{__name__}:CountsInItsContext"])
    async with gateway.socket((CALL * 3 + raw_head("/v1/nothing", 0)) * 2) as (reader, writer):
        replies = [await read_response(reader) for _ in range(8)]
        assert [each.status for each in replies] == [200, 200, 200, 404] * 2
        assert {each.headers["x-calls"] for each in replies if each.status == 200} == {"1"}
        writer.write(b"nonsense\r\n\r\n")
        assert (await read_response(reader)).status == 400
        assert await reader.read() == b""


@pytest.mark.parametrize("lines", [(), H2C], ids=["plain", "an upgrade that is declined"])
async def test_a_connection_goes_on_after_a_call(start, lines):
    gateway = await start()
    async with gateway.socket(raw_head(wire.PATHS["chat"], len(GOOD), *lines) + GOOD) as (reader, writer):
        assert (await read_response(reader)).status == 200
        writer.write(CALL)
        assert (await read_response(reader)).status == 200


async def test_an_idle_connection_is_closed_and_a_busy_one_is_not(start, provider, clock, monkeypatch):
    gateway = await start()
    async with gateway.socket(CALL) as (idle, _):
        assert (await read_response(idle)).status == 200
        provider.will(answer(after=(go_on := asyncio.Event())))
        async with gateway.socket(CALL) as (busy, _):
            await until(lambda: provider.active)
            monkeypatch.setattr(request_runner, "_KEEP_ALIVE_SECONDS", 0)
            clock.advance(1)
            clock.advance(1)
            assert await asyncio.wait_for(idle.read(), 10) == b""
            go_on.set()
            assert (await read_response(busy)).status == 200


async def test_a_stop_waits_for_the_layers_of_a_call_that_it_cuts_off(start, provider):
    gateway = await start(stack=[*NO_RETRY, f"{__name__}:UnwindsSlowly"])
    provider.will(hang)
    async with gateway.socket(CALL):
        await until(lambda: provider.active)
        await start.stop()
    assert unwound == ["a"]


async def test_a_pipelined_request_whose_body_stalls_is_timed_out(gateway, clock):
    stalled = raw_head(wire.PATHS["chat"], len(GOOD), "expect: 100-continue")
    async with gateway.socket(CALL + stalled) as (reader, _):
        assert [(await read_response(reader)).status for _ in range(2)] == [200, 100]
        for _ in range(12):
            clock.advance(1)
        assert (await read_response(reader)).status == 408


@pytest.mark.parametrize("host", ["gateway", "xn--a"])
async def test_only_the_path_of_a_whole_url_counts(gateway, host):
    call = raw_head(f"http://{host}{wire.PATHS['chat']}", len(GOOD)) + GOOD
    async with gateway.socket(call) as (reader, _):
        assert (await read_response(reader)).status == 200


async def test_a_call_whose_client_left_is_freed_without_the_garbage_collector(start, provider):
    gateway = await start(stack=[*NO_RETRY, f"{__name__}:NotesItsTask"])
    provider.will(hang)
    gc.disable()
    try:
        async with gateway.socket(CALL):
            await until(lambda: provider.active)
            assert len(noted_tasks) == 1
        await until(lambda: not noted_tasks, seconds=2)
    finally:
        gc.enable()
