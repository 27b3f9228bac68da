"""A coding agent's call through the gateway, with everything on, beside two Rust gateways and nginx.

The proxies take turns on one core, in a network namespace that has only loopback. Each reaches the provider
over TLS.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import uvloop

from bench import agent_work, chart, ends, peers
from bench.peers import Proxy
from bench.processes import CORES, cpu_microseconds, launch_gateway, pin
from bench.proxy import require_booked, start_provider_over_tls
from tests.support.isolation import ISOLATED, bring_up_loopback
from tests.support.servers import Server

_JOB = agent_work.job()
_PEERS_READY_SECONDS = 3
"""SMG listens before it has asked the provider for its models."""
_HASTY_GAP_SECONDS = 0.002


class Round(NamedTuple):
    cpu_microseconds: float
    first_byte_ms: float


async def send(proxy, job):
    if not proxy.name.startswith("Scallion"):
        job = replace(job, others=None, exact=proxy.exact)
    proxy.served += job.calls
    return await ends.load(proxy.port, job)


async def one_round(proxy):
    # Idle connections to the provider may have closed during the others' turns, and this opens them again.
    await send(proxy, replace(_JOB, calls_each=1, spread_seconds=0, gap_seconds=_HASTY_GAP_SECONDS))
    before = cpu_microseconds(proxy.process)
    waits = await send(proxy, _JOB)
    spent = cpu_microseconds(proxy.process) - before
    return Round(spent / _JOB.calls, 1000 * statistics.median(waits))


def print_table(rounds_by_name):
    print("Medians of the rounds, and of their ratios to SMG's")
    print(f"{'':22}{'CPU, µs':>9}{'ratio':>7}{'first byte p50, ms':>21}{'ratio':>7}")
    for name, rounds in rounds_by_name.items():
        cpu, first_byte = map(statistics.median, zip(*rounds, strict=True))
        pairs = list(zip(rounds, rounds_by_name["SMG"], strict=True))
        cpu_ratio = statistics.median(own.cpu_microseconds / smg.cpu_microseconds for own, smg in pairs)
        wait_ratio = statistics.median(own.first_byte_ms / smg.first_byte_ms for own, smg in pairs)
        print(f"{name:22}{cpu:9,.0f}{cpu_ratio:7.2f}{first_byte:21.2f}{wait_ratio:7.2f}")


async def main(rounds, chart_file):
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        provider = await start_provider_over_tls(folder, ends.StreamingProvider)
        redis = running.enter_context(Server(folder, "appendonly yes"))
        gateways = {}
        for name, store in (("Scallion", redis.url), ("Scallion, embedded", "sqlite:///scallion.db")):
            log_path = folder / f"{len(gateways)}.log"
            log = running.enter_context(log_path.open("wb"))
            config = agent_work.config(provider) | {"store": store}
            gateway = await launch_gateway(running, folder, config, CORES[-1], log)
            gateways[Proxy(name, gateway.process, gateway.port)] = (gateway.admin_port, log_path)
        upstream = provider["base_url"].removesuffix("/v1")
        proxies = [*gateways, *await peers.start_for_messages(running, folder, upstream)]
        pin(redis.process.pid, CORES[0])
        pin(os.getpid(), CORES[0])
        await asyncio.sleep(_PEERS_READY_SECONDS)

        for proxy in proxies:  # Each key calls once, to warm up.
            await send(proxy, replace(_JOB, calls_each=10, spread_seconds=0, gap_seconds=0))
        results = {proxy.name: [] for proxy in proxies}
        for _ in range(rounds):
            for proxy in proxies:
                results[proxy.name].append(await one_round(proxy))
        for proxy, (admin_port, log_path) in gateways.items():
            await require_booked(admin_port, log_path, proxy.served)

    print_table(results)
    if chart_file:
        cpu = {name: statistics.median(each[0] for each in its) for name, its in results.items()}
        waits = {name: statistics.median(each[1] for each in its) for name, its in results.items()}
        panels = {"CPU for a call, ms": {name: cost / 1000 for name, cost in cpu.items()}}
        panels["First byte at p50, ms"] = waits
        chart_file.write_text(chart.as_linear_svg("A coding agent's call", panels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", nargs="?", type=Path, help="an SVG file to draw")
    parser.add_argument("--rounds", type=int, default=_JOB.rounds)
    arguments = parser.parse_args()
    # The first run installs the peers, and runs this again as process 1 of a namespace with no network.
    if os.getpid() != 1:
        peers.install("smg", "litellm-gateway")
        isolated = subprocess.run([*ISOLATED, sys.executable, "-m", "bench.agent_call", *sys.argv[1:]])
        sys.exit(isolated.returncode)
    bring_up_loopback()
    uvloop.run(main(arguments.rounds, arguments.chart))
