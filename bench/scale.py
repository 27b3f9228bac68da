"""The gateway beside itself: with more to do, and with ten times as much of something. Then its memory."""

import asyncio
import json
import os
import resource
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

import uvloop

from bench import ends, work
from bench.processes import CORES, Launched, cpu_microseconds, fetch, launch_gateway, pin
from bench.proxy import column_medians, config, start_provider, start_provider_over_tls
from bench.work import LARGE_CODE, SMALL, STREAMS, Work
from gateway.dialects import CHAT
from gateway.dialects.translation import Translation, TranslationTarget
from middleware import Request
from tests.support.servers import Server

_JOBS = (SMALL, LARGE_CODE, STREAMS)
_STACK_WITH_CACHE = ["metrics", "cache", "team", "rate_limit", "budget", "retry", "timeout"]
_REQUEST_ROUNDS = 7
_STREAM_ROUNDS = 3
_STARTS = 5
_STREAMS_OPENED_AT_ONCE = 50
_MAX_ERROR_LENGTH = 1_000


class Lab:
    """Starts gateways in front of one provider. They run until `running` closes."""

    def __init__(self, running, upstream):
        self.running = running
        self.upstream = upstream
        self.folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = count()

    async def gateway(self, provider=(), **changes):
        """`provider` changes the provider's entry, and `changes` the top level of the config."""
        settings = config(self.upstream) | {"store": f"sqlite:///{next(self._numbers)}.db"} | changes
        settings["providers"]["p"].update(provider)
        return await launch_gateway(self.running, self.folder, settings, CORES[-1])


class Side(NamedTuple):
    """One side of a comparison."""

    gateway: Launched
    job: Work
    kilobytes: int = 1
    """If given, CPU is reported for each of a request's kilobytes."""


async def compare(name, one, other):
    """Prints the two sides' median CPU for a unit of their jobs, and the median of its ratio.

    A round lasts until its gateway's next load, so that what it does later, such as saving, counts.
    """
    rounds = _STREAM_ROUNDS if one.job.is_streamed else _REQUEST_ROUNDS
    turns = [one, other] * (rounds + 1)
    readings = []
    for side in turns:
        readings.append(cpu_microseconds(side.gateway.process))
        await ends.load(side.gateway.port, side.job)
    readings += [cpu_microseconds(side.gateway.process) for side in (one, other)]

    turns_to_next_load = 1 if one.gateway is other.gateway else 2
    costs = []
    for turn, side in enumerate(turns):
        spent = readings[turn + turns_to_next_load] - readings[turn]
        costs.append(spent / (side.job.units * side.kilobytes))
    pairs = list(zip(costs[2::2], costs[3::2], strict=True))  # The first pair is to warm up.
    ones_cpu, others_cpu = column_medians(pairs)
    ratio = statistics.median(first / second for first, second in pairs)
    print(f"{name:44}{ones_cpu:10.1f}{others_cpu:10.1f}{ratio:8.2f}", flush=True)


def in_dialect(dialect, job):
    """Returns the job with the same history, as a client of that dialect would send it."""

    def translate(body):
        target = TranslationTarget(dialect, "fast", 200)
        translation = Translation(body, CHAT.params(Request(body)), "chat", target)
        return translation.take_request().body

    path = f"/v1/{dialect}"
    reply = b"".join(work.EVENTS_BY_PATH[path.encode()]) if job.is_streamed else job.reply
    return replace(job, request=work.edited(job.request, translate, path), reply=reply, exact=False)


async def with_more_to_do(lab, plain):
    redis = lab.running.enter_context(Server(lab.folder, "appendonly yes"))
    pin(redis.process.pid, CORES[0])
    caching = await lab.gateway(stack=_STACK_WITH_CACHE)
    gateways = {
        "over TLS to the provider": await lab.gateway(await start_provider_over_tls(lab.folder)),
        "with Redis": await lab.gateway(store=redis.url),
        "a cache hit": caching,
    }
    for name, gateway in gateways.items():
        for job in _JOBS:
            await compare(f"{job.name}, {name}", Side(gateway, job), Side(plain, job))
    usage = await fetch(caching.admin_port, "/admin/usage")
    served = usage["org"]["output_tokens"] // work.OUTPUT_TOKENS
    if served != len(_JOBS):
        raise SystemExit(f"the cache let {served} calls through, for three requests")


async def in_other_dialects(lab, plain):
    gateway = await lab.gateway({"dialects": ["messages", "responses"]})
    for dialect in ("messages", "responses"):
        for job in _JOBS:
            await compare(
                f"{job.name}, in {dialect}", Side(gateway, in_dialect(dialect, job)), Side(plain, job)
            )


async def with_many_teams(lab, size):
    """Returns a gateway with `size` teams that have each made a call, and a job that uses all their keys."""
    team = json.dumps(config("")["teams"]["team"])
    keys = [f"sk-{number:022}" for number in range(size)]
    teams = {f"t{number}": json.loads(team.replace(work.KEY, key)) for number, key in enumerate(keys)}
    requests = cycle([work.edited(SMALL.request, key=key) for key in keys])
    gateway = await lab.gateway(teams=teams)
    job = replace(SMALL, others=requests, calls_each=100)
    await ends.load(gateway.port, replace(job, calls_each=size // job.connections + 1))
    return Side(gateway, job)


def open_streams(size):
    """Any size has as many events a second, since a busier loop wakes less often for each."""
    return replace(STREAMS, connections=size, gap_seconds=size / 7_000, spread_seconds=size / 1_000)


async def ten_times(lab, plain):
    request = work.request(1_000_000, work.agent_history(work.CODE, 400), tools=work.TOOLS)
    huge = replace(LARGE_CODE, request=request, calls_each=3)
    await compare(
        "1 MB against 100 KB, for a KB",
        Side(plain, huge, kilobytes=1_000),
        Side(plain, LARGE_CODE, kilobytes=100),
    )
    await compare(
        "10,000 teams and keys against 1,000",
        await with_many_teams(lab, 10_000),
        await with_many_teams(lab, 1_000),
    )
    await compare(
        "2,000 open streams against 200, for an event",
        Side(plain, open_streams(2_000)),
        Side(plain, open_streams(200)),
    )


async def time_to_start(lab):
    """Starts several gateways. Returns the last, and the median of the seconds until one was ready."""
    seconds = []
    for _ in range(_STARTS):
        began = time.monotonic()
        gateway = await lab.gateway()
        await fetch(gateway.admin_port, "/readyz")
        seconds.append(time.monotonic() - began)
    return gateway, statistics.median(seconds)


async def begin_streams(port, request, number):
    """Opens `number` streams, and returns their callers once each has had its first word."""
    callers = [await ends.connect(port) for _ in range(number)]
    calls = [asyncio.create_task(caller.call(request)) for caller in callers]
    while not all(b" word" in b"".join(caller.parts) for caller in callers):
        for call in calls:
            if call.done():
                raise SystemExit(f"a stream ended early: {call.result()}"[:_MAX_ERROR_LENGTH])
        await asyncio.sleep(0.005)
    return callers


async def memory_and_start(lab):
    gateway, seconds = await time_to_start(lab)
    idle = gateway.process.memory_info().rss
    print(f"\nStart to ready: {seconds:.2f} s. Idle: {idle / 1e6:.0f} MB.")

    ends.Provider.gap_seconds = 3_600  # So each stream stays open after its first event.
    request = work.edited(LARGE_CODE.request, lambda body: b'{"stream":true,' + body[1:])
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = descriptors // 3  # A stream has a socket at each end, and the gateway keeps some to spare.
    callers = []
    for size in (5_000, min(10_000, most)):
        while len(callers) < size:
            number = min(_STREAMS_OPENED_AT_ONCE, size - len(callers))
            callers += await begin_streams(gateway.port, request, number)
        per_stream = (gateway.process.memory_info().rss - idle) / size
        print(f"{size:,} open streams, each of a 100 KB request: {per_stream / 1e3:.1f} KB each.")
    for caller in callers:
        caller.transport.abort()


async def main():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        lab = Lab(running, upstream)
        plain = await lab.gateway()
        pin(os.getpid(), CORES[0])
        print(f"{'Microseconds of CPU, medians':44}{'this':>10}{'plain':>10}{'ratio':>8}")
        await with_more_to_do(lab, plain)
        await in_other_dialects(lab, plain)
        await ten_times(lab, plain)
    # The others have ended, since their idle connections would take descriptors that this needs.
    async with AsyncExitStack() as running, asyncio.timeout(120):
        await memory_and_start(Lab(running, upstream))


if __name__ == "__main__":
    uvloop.run(main())
