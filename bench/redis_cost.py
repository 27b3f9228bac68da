"""What Redis costs: its own CPU for a small call, and the gateway's beside that on the embedded store.

    python -m bench.redis_cost [../other-checkout]

Another checkout, with its own .venv, gets a Redis of its own, and the two take turns round by round.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from bench import agent_work, ends, proxy, work
from bench.processes import CORES, SCALLION, cpu_microseconds, kill, launch_gateway, pin
from tests.support.servers import Server

GATEWAY_ROUNDS = 31
REDIS_ROUNDS = 7
CONNECTIONS = (128, 32)


class Round(NamedTuple):
    """So many calls, each with another of the 1,000 keys."""

    name: str
    calls: int
    at_once: int
    longest_ms: int = 0


WARM_UP = Round("every key once", 1000, 128)
ROUNDS = (
    Round("1 at once", 100, 1),
    Round("16 at once", 1000, 16),
    Round("128 at once", 1000, 128),
    Round("500 at once, of up to 0.2 s", 1000, 500, longest_ms=200),
)


async def compare_gateway_cpu(running, folder, redis):
    """Prints the CPU of a gateway on Redis beside that of one on the embedded store."""
    config = proxy.config(await proxy.start_provider())
    configs = {"redis": config | {"store": redis.url}, "embedded": config}
    gateways = []
    logs = []
    for name, its_config in configs.items():
        log = folder / f"{name}.log"
        output = running.enter_context(log.open("wb"))
        gateways.append(await launch_gateway(running, folder, its_config, CORES[-1], output))
        logs.append(log)

    print("\nThe gateway's microseconds of CPU for a 275 B request")
    print(f"{'':16}{'Redis':>10}{'embedded':>14}{'ratio':>8}   its quartiles")
    calls_made = 0
    for connections, calls_each in ((128, 8), (32, 30), (1, 200)):
        job = replace(
            work.SMALL,
            name=f"{connections} at once",
            connections=connections,
            calls_each=calls_each,
            rounds=GATEWAY_ROUNDS,
        )
        await proxy.compare(*gateways, job)
        calls_made += job.calls * (job.rounds + 1)  # the first round warms up

    for gateway, log in zip(gateways, logs, strict=True):
        await proxy.require_booked(gateway.admin_port, log, calls_made)


async def start_ledger(running, folder, python):
    """Starts a Redis, and a load for it on this Python. Returns what measures a round."""
    redis = running.enter_context(Server(folder, "appendonly yes"))
    pipe = asyncio.subprocess.PIPE
    script = Path(__file__).with_name("ledger_load.py")
    load = await asyncio.create_subprocess_exec(
        python, "-P", script, redis.url, stdin=pipe, stdout=pipe, env={}
    )
    running.push_async_callback(load.wait)
    running.callback(kill, load)
    pin(redis.process.pid, CORES[-1])
    process = psutil.Process(redis.process.pid)

    async def cpu_per_call(job):
        before = cpu_microseconds(process)
        load.stdin.write(f"{job.calls} {job.at_once} {job.longest_ms}\n".encode())
        if not await load.stdout.readline():
            raise SystemExit("the load failed")
        return (cpu_microseconds(process) - before) / job.calls

    await cpu_per_call(WARM_UP)
    return cpu_per_call


async def compare_redis_cpu(running, folder, other):
    """Prints the CPU that Redis takes to admit and to settle one call."""
    pythons = [sys.executable, *([other / ".venv/bin/python"] if other else [])]
    ledgers = [await start_ledger(running, folder, python) for python in pythons]
    print("\nRedis's CPU for a small call, over 200 teams and 1,000 keys, with its append-only file on")
    print(f"{'':28}{'µs a call':>10}{'calls a second':>16}" + (f"{'other':>8}{'ratio':>7}" if other else ""))
    for job in ROUNDS:
        results = [[await cpu_per_call(job) for cpu_per_call in ledgers] for _ in range(REDIS_ROUNDS)]
        ours = statistics.median(result[0] for result in results)
        line = f"{job.name:28}{ours:10.0f}{1e6 / ours:16,.0f}"
        if other:
            theirs = statistics.median(result[1] for result in results)
            line += f"{theirs:8.0f}{statistics.median(this / that for this, that in results):7.2f}"
        print(line, flush=True)


def spread_job(connections):
    """A round of about 1,000 small calls, each with another key."""
    count = agent_work.TEAMS * agent_work.KEYS_A_TEAM
    keys = map(agent_work.key_of, random.Random(0).sample(range(count), count))
    requests = cycle([work.SMALL.request.replace(work.KEY.encode(), key.encode()) for key in keys])
    return replace(work.SMALL, connections=connections, calls_each=count // connections, others=requests)


async def start_gateway(running, folder, upstream, command):
    """Starts a Redis, and a gateway on it. Returns what measures the CPU of both for a call."""
    redis = running.enter_context(Server(folder, "appendonly yes"))
    company = agent_work.config({})
    config = proxy.config(upstream) | {"store": redis.url, "org": company["org"], "teams": company["teams"]}
    gateway = await launch_gateway(running, folder, config, CORES[-1], command=command)
    processes = (psutil.Process(redis.process.pid), gateway.process)

    async def cpu_per_call(job):
        before = [cpu_microseconds(process) for process in processes]
        await ends.load(gateway.port, job)
        after = [cpu_microseconds(process) for process in processes]
        return [(end - start) / job.calls for start, end in zip(before, after, strict=True)]

    await cpu_per_call(spread_job(CONNECTIONS[0]))
    return cpu_per_call


async def compare_behind_gateway(running, folder, other):
    """Prints Redis's CPU for a call through a busy gateway, and what part of the gateway's own that is."""
    upstream = await proxy.start_provider()
    commands = [SCALLION, *([other / ".venv/bin/scallion"] if other else [])]
    gateways = [await start_gateway(running, folder, upstream, command) for command in commands]
    print("\nThe same behind one busy worker, for the 275 B request")
    heading = f"{'':28}{'µs a call':>10}{'of the worker':>16}"
    print(heading + (f"{'other':>8}{'ratio':>7}" if other else ""))
    for connections in CONNECTIONS:
        job = spread_job(connections)
        results = [[await cpu_per_call(job) for cpu_per_call in gateways] for _ in range(REDIS_ROUNDS)]
        ours, workers = proxy.column_medians([result[0] for result in results])
        line = f"{f'{connections} connections':28}{ours:10.0f}{ours / workers:16.2f}"
        if other:
            theirs = statistics.median(that[0] for _, that in results)
            line += f"{theirs:8.0f}{statistics.median(this[0] / that[0] for this, that in results):7.2f}"
        print(line, flush=True)


async def main(arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Whatever is being measured has the last core to itself.
        pin(os.getpid(), CORES[0])
        if arguments.only != "gateway":
            async with AsyncExitStack() as running:
                await compare_redis_cpu(running, folder, arguments.other)
            async with AsyncExitStack() as running:
                await compare_behind_gateway(running, folder, arguments.other)
        if arguments.only != "redis":
            async with AsyncExitStack() as running:
                redis = running.enter_context(Server(folder, "appendonly yes"))
                await compare_gateway_cpu(running, folder, redis)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout, to compare Redis's CPU with")
    parser.add_argument("--only", choices=("redis", "gateway"), help="whose CPU to measure")
    uvloop.run(main(parser.parse_args()))
