"""Overload, stopping, restarts and what a process keeps."""

import asyncio
import gzip
import json
import signal
import socket
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp
import psutil
import pytest

from tests.support import wire
from tests.support.gateway import Client, new_session, raw_head, read_response, served, until
from tests.support.programs import debians, running
from tests.support.provider import DROP, HANG, answer, reply, stream
from tests.support.servers import free_port, on_both_stores, on_redis

pytestmark = [pytest.mark.usefixtures("agent_setup"), pytest.mark.slow]

NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream gateways { server 127.0.0.1:%d max_fails=0; server 127.0.0.1:%d max_fails=0; keepalive 8; }
  server {
    listen 127.0.0.1:%d;
    location / { proxy_pass http://gateways; proxy_http_version 1.1; proxy_set_header Connection ""; }
  }
}
"""


async def test_past_the_cap_on_calls_a_new_one_gets_503_at_once(start, provider):
    gateway = await start(max_calls=2)
    provider.otherwise = answer(after=(go_on := asyncio.Event()))
    held = [asyncio.create_task(gateway.call()) for _ in range(2)]
    await until(lambda: provider.active == 2)
    async with gateway.socket(raw_head("/v1/chat/completions", 1_000)) as (reader, _):
        got = await read_response(reader)
    assert (got.status, got.code, got.headers["retry-after"], "max_calls" in got.message) == (
        503,
        "overloaded",
        "1",
        True,
    )
    assert await gateway.metric("gateway_refusals_total", team="a", reason="overloaded") == 1
    held.pop().cancel()
    await until(lambda: provider.active == 1)
    go_on.set()
    assert (await gateway.statuses(1), (await held[0]).status) == ([200], 200)


@pytest.mark.parametrize("how", ["declared", "chunked", "inflated"])
async def test_past_the_cap_on_bytes_a_new_call_gets_503(start, provider, how):
    gateway, body = await start(max_buffered="100KB"), json.dumps(wire.request("chat", "x" * 60_000)).encode()
    provider.will(answer(after=(go_on := asyncio.Event())))
    held = asyncio.create_task(gateway.call(prompt="x" * 60_000))
    await until(lambda: provider.active)
    options = {"chunked": {"chunked": True}, "inflated": {"headers": {"content-encoding": "gzip"}}}.get(
        how, {}
    )
    got = await gateway.send(
        "/v1/chat/completions", gzip.compress(body) if how == "inflated" else body, **options
    )
    assert (got.status, "max_buffered" in got.message, await gateway.statuses(1)) == (503, True, [200])
    go_on.set()
    await held
    assert (
        await gateway.statuses(1, prompt="x" * 200_000),
        await gateway.metric("gateway_buffered_bytes"),
    ) == ([200], 0)


async def test_a_drain_fails_readiness_and_accepts_for_a_while(gateway, clock):
    draining = asyncio.create_task(gateway.app.drain(3))
    assert (await gateway.send(f"{gateway.admin_url}/readyz")).status == 503
    got = await gateway.call()
    assert (got.status, got.headers["connection"]) == (200, "close")
    clock.advance(3)
    await draining
    with pytest.raises(aiohttp.ClientConnectorError):
        await gateway.call()


async def test_connections_that_wait_to_be_accepted_at_a_stop_are_served(gateway):
    body = json.dumps(wire.request("chat")).encode()
    address = "127.0.0.1", int(gateway.url.rpartition(":")[2])
    # These block the loop, so only the kernel has seen them when the stop begins.
    waiting = [socket.create_connection(address) for _ in range(10)]
    for each in waiting:
        each.sendall(raw_head(wire.PATHS["chat"], len(body)) + body)
    await gateway.app.drain()
    for each in waiting:
        with each:
            assert each.recv(12, socket.MSG_DONTWAIT) == b"HTTP/1.1 200"


@on_redis
async def test_replicas_that_restart_in_turn_behind_nginx_lose_no_call_and_no_spend(
    write_config, provider, tmp_path
):
    async def slowly(request, seen):
        asyncio.get_running_loop().call_later(0.3, (go_on := asyncio.Event()).set)
        return await stream(*events[:2], go_on, *events[2:])(request, seen)

    async def call_on():
        while not done:
            got = await front.call(stream=True, stream_options={"include_usage": True})
            outcomes[got.status, got.body == b"".join(events)] += 1

    async def replica(port):
        path = write_config(listen=f"127.0.0.1:{port}", drain_delay="1s").rename(tmp_path / f"{port}.yaml")
        gateway = await opened.enter_async_context(served("serve", "--config", path))
        reading.append(asyncio.create_task(gateway.process.stdout.read()))
        return gateway

    events, outcomes, done, reading = wire.events("chat"), Counter(), False, []
    provider.otherwise, ports = slowly, [free_port() for _ in range(3)]
    (tmp_path / "nginx.conf").write_text(NGINX % tuple(ports))
    async with AsyncExitStack() as opened:
        opened.enter_context(
            running(debians("nginx", "nginx-light"), "-p", tmp_path, "-c", "nginx.conf", "-e", "errors")
        )
        replicas = [await replica(port) for port in ports[:2]]
        front = Client(f"http://127.0.0.1:{ports[2]}", "", await opened.enter_async_context(new_session()))
        callers = [asyncio.create_task(call_on()) for _ in range(20)]
        for place in range(2):
            await until(lambda each=replicas[place]: each.metric("gateway_in_flight"))
            replicas[place].process.send_signal(signal.SIGTERM)
            assert await replicas[place].process.wait() == 0
            replicas[place] = await replica(ports[place])
        done = True
        await asyncio.gather(*callers)
        usage = await replicas[0].settled(count := len(provider.seen))
        for each in replicas:
            each.process.kill()
        await asyncio.gather(*reading)
    assert (outcomes, count > 100) == ({(200, True): count}, True)
    assert (usage["requests"], usage["usd"], usage["estimated_usd"]) == (
        count,
        pytest.approx(count * 0.00022),
        0,
    )


@on_both_stores
async def test_memory_and_descriptors_level_off_over_equal_rounds(write_config, provider):
    events, large = wire.events("chat", words=["x" * 50_000] * 4), "y" * 500_000
    endings = {
        "whole": stream(*events),
        "left": stream(*events[:2], HANG),
        "broken": stream(*events[:2], DROP),
        "refused": reply({}, 400),
    }
    provider.otherwise = lambda request, seen: endings[seen.headers["x-ending"]](request, seen)

    async def one(ending):
        asked = wire.request("chat", large, stream=True)
        async with gateway.open("/v1/chat/completions", asked, headers={"x-ending": ending}) as response:
            await (response.content.readany() if ending == "left" else response.read())
            response.close()

    async with served("serve", "--config", write_config(access_log=False)) as gateway:
        process, levels = psutil.Process(gateway.process.pid), []
        for number in range(1, 6):
            for _ in range(5):
                await asyncio.gather(*map(one, [*endings] * 3))
            await gateway.settled(60 * number)
            levels.append((process.memory_info().rss, process.num_fds()))
    # A round's requests alone are 30 MB, and it makes 60 connections.
    assert (levels[4][0] - levels[1][0] < 15_000_000, levels[4][1] - levels[1][1] < 10) == (True, True), (
        levels
    )


async def test_an_open_stream_keeps_its_request_only_for_a_layer_that_may_read_it(start, provider):
    gateway = await start(team={"stack": [{"tests.support.toys:noting": {"label": "mine"}}]})
    provider.otherwise, held = stream(*wire.events("chat")[:2], HANG), []
    for key in ("team-a-secret", "team-b-secret"):
        async with gateway.open(
            "/v1/chat/completions", wire.request("chat", "x" * 40_000, stream=True), key=key
        ):
            held.append(await gateway.metric("gateway_buffered_bytes") > 40_000)
        await until(lambda: not provider.active)
    assert (held, (await gateway.usage("b"))["input_tokens"] > 10_000) == ([True, False], True)


async def test_an_admin_request_that_is_abandoned_gives_its_bytes_back(gateway):
    admin = Client(gateway.admin_url, gateway.admin_url, gateway.http)
    begun = raw_head("/admin/ledger", 10**6).replace(b"team-a-secret", b"admin-secret") + b"{"
    async with admin.socket(begun):
        await until(lambda: gateway.metric("gateway_buffered_bytes"))

    async def is_free():
        return not await gateway.metric("gateway_buffered_bytes")

    await until(is_free)


async def test_on_a_real_clock_a_new_bucket_is_full(write_config):
    async with served(
        "serve", "--config", write_config(team={"limits": {"requests": "1/hour", "tokens": "5/hour"}})
    ) as gateway:
        assert await gateway.statuses(2) == [200, 429]
