"""The gateway beside itself: with ten times as much of something, and with more to do. Then its memory."""

import asyncio
import json
import os
import resource
import ssl
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path

import trustme
import uvloop

from bench import ends, work
from bench.peers import Proxy
from bench.processes import CORES, cpu_microseconds, fetch, launch_gateway, pin
from bench.proxy import config, start_provider
from gateway.dialects import CHAT
from gateway.dialects.translation import Translation, TranslationTarget
from middleware import Request
from tests.support.servers import Server

SMALL, PROSE, LARGE, STREAM = work.WORKS
CACHED = ["metrics", "cache", "team", "rate_limit", "budget", "retry", "timeout"]


class Lab:
    def __init__(self, running, upstream):
        self.running, self.upstream, self._names = running, upstream, count()
        self.folder = Path(running.enter_context(tempfile.TemporaryDirectory()))

    async def gateway(self, provider=(), **changes):
        settings = config(self.upstream) | {"store": f"sqlite:///{next(self._names)}.db"} | changes
        settings["providers"]["p"] |= provider
        process, ports = await launch_gateway(self.running, self.folder, settings, CORES[-1])
        (proxy := Proxy("", process, ports[0])).admin_port = ports[1]
        return proxy


async def compare(name, one, other, rounds=7, per=(1, 1)):
    """A round lasts until its gateway's next load, so that what it does later, such as saving, counts."""
    readings, step = [], 1 if one[0] is other[0] else 2
    for proxy, job in (one, other) * (rounds + 1):
        readings.append(cpu_microseconds(proxy.process))
        await ends.load(proxy.port, job)
    readings += [cpu_microseconds(proxy.process) for proxy, _ in (one, other)]
    sizes = cycle(
        [job.calls * job.units_a_call * size for (_, job), size in zip((one, other), per, strict=True)]
    )
    costs = [
        (after - before) / size for before, after, size in zip(readings, readings[step:], sizes, strict=False)
    ]
    pairs = list(zip(costs[2::2], costs[3::2], strict=False))  # the first is to warm up
    medians = "".join(f"{statistics.median(column):10.1f}" for column in zip(*pairs, strict=True))
    print(f"{name:44}{medians}{statistics.median(a / b for a, b in pairs):8.2f}", flush=True)


def in_dialect(dialect, job):
    """The same history, as a client of that dialect would send it."""

    def edit(body):
        return (
            Translation(body, CHAT.params(Request(body)), "chat", TranslationTarget(dialect, "fast", 200))
            .take_request()
            .body
        )

    return replace(job, request=work.edited(job.request, edit, f"/v1/{dialect}"), exact=False)


async def with_more_to_do(lab, plain):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(lab.folder / "ca.pem")
    server = await asyncio.get_running_loop().create_server(
        ends.Provider, "127.0.0.1", 0, ssl=tls, backlog=1024
    )
    secure = {"base_url": f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", "ca_file": "ca.pem"}
    redis = lab.running.enter_context(Server(lab.folder, "appendonly yes"))
    pin(redis.process.pid, CORES[0])
    for name, other in (
        ("over TLS to the provider", await lab.gateway(secure)),
        ("with Redis", await lab.gateway(store=redis.url)),
        ("a cache hit", await lab.gateway(stack=CACHED)),
    ):
        for job in (SMALL, LARGE, STREAM):
            await compare(f"{job.name}, {name}", (other, job), (plain, job), 3 if job is STREAM else 7)
    if (served := (await fetch(other.admin_port, "/admin/usage"))["org"]["output_tokens"] // 100) != 3:
        raise SystemExit(f"the cache let {served} calls through, for three requests")
    other = await lab.gateway({"dialects": ["messages", "responses"]})
    for dialect in ("messages", "responses"):
        for job in (SMALL, LARGE):
            await compare(f"{job.name}, in {dialect}", (other, in_dialect(dialect, job)), (plain, job))
        await compare(
            f"{STREAM.name}, in {dialect}", (other, in_dialect(dialect, STREAM)), (plain, STREAM), 3
        )


async def ten_times(lab, plain):
    huge = replace(
        LARGE,
        request=work.request(1_000_000, work.agent_history(work.CODE, 400), tools=work.TOOLS),
        calls_each=3,
    )
    await compare("1 MB against 100 KB, for a KB", (plain, huge), (plain, LARGE), per=(1_000, 100))
    crowds = []
    for size in (10_000, 1_000):
        team = json.dumps(config("")["teams"]["team"])
        teams = {f"t{n}": json.loads(team.replace(work.KEY, f"sk-{n:022}")) for n in range(size)}
        requests = cycle([work.edited(SMALL.request, key=f"sk-{n:022}") for n in range(size)])
        crowds.append(
            (await lab.gateway(teams=teams), job := replace(SMALL, others=requests, calls_each=100))
        )
        await ends.load(crowds[-1][0].port, replace(job, calls_each=size // job.connections + 1))
    await compare("10,000 teams and keys against 1,000", *crowds)
    # With as many events a second, since a busier loop wakes less often for each.
    many, few = (
        replace(STREAM, connections=size, gap_seconds=size / 7_000, spread_seconds=size / 1_000)
        for size in (2_000, 200)
    )
    await compare("2,000 open streams against 200, for an event", (plain, many), (plain, few), 3)


async def memory_and_start(lab):
    starts = []
    for _ in range(5):
        began = time.monotonic()
        await fetch((proxy := await lab.gateway()).admin_port, "/readyz")
        starts.append(time.monotonic() - began)
    idle, loop = proxy.process.memory_info().rss, asyncio.get_running_loop()
    print(f"\nStart to ready: {statistics.median(starts):.2f} s. Idle: {idle / 1e6:.0f} MB.")
    ends.Provider.gap_seconds, callers = 3_600, []
    request = work.edited(LARGE.request, lambda body: b'{"stream":true,' + body[1:])
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 100
    for size in (5_000, min(10_000, most)):
        while len(callers) < size:
            batch = [
                (await loop.create_connection(ends.Caller, "127.0.0.1", proxy.port))[1]
                for _ in range(min(50, size - len(callers)))
            ]
            calls = [asyncio.create_task(caller.call(request)) for caller in batch]
            while not all(b" word" in b"".join(caller.parts) for caller in batch):
                if ended := [each.result() for each in calls if each.done()]:
                    raise SystemExit(f"a stream ended early: {ended[0]}"[:1_000])
                await asyncio.sleep(0.005)
            callers += batch
        each = (proxy.process.memory_info().rss - idle) / size
        print(f"{size:,} open streams, each of a 100 KB request: {each / 1e3:.1f} KB each.")
    for caller in callers:
        caller.transport.abort()


async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with AsyncExitStack() as running:
        lab = Lab(running, await start_provider())
        plain = await lab.gateway()
        pin(os.getpid(), CORES[0])
        print(f"{'Microseconds of CPU, medians':44}{'this':>10}{'plain':>10}{'ratio':>8}")
        await with_more_to_do(lab, plain)
        await ten_times(lab, plain)
    # The others have ended, since their idle connections would take descriptors that this needs.
    async with AsyncExitStack() as running, asyncio.timeout(120):
        await memory_and_start(Lab(running, lab.upstream))


if __name__ == "__main__":
    uvloop.run(main())
