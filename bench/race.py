"""The gateway beside nginx, a bare aiohttp proxy, TensorZero, Portkey and LiteLLM, in one run.

With a file's name as its argument, it also draws the chart.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from operator import truediv
from pathlib import Path

import uvloop

from bench import chart, ends, peers, work
from bench.peers import Proxy
from bench.processes import CORES, cpu_microseconds, launch, launch_gateway, pin
from bench.proxy import config, require_booked, start_provider
from tests.support.isolation import ISOLATED, bring_up_loopback

ROUNDS, STREAM_ROUNDS, LATENCY_ROUNDS = 15, 7, 5
CALLS_A_SECOND, LATENCY_SECONDS = 200, 4


async def cpu_for(proxy, job):
    own, before = proxy.version_of(job), cpu_microseconds(proxy.process)
    async with proxy.awake():
        await ends.load(proxy.port, own)
    proxy.served += own.calls
    return (cpu_microseconds(proxy.process) - before) / own.calls / own.units_a_call


async def compare_cpu(proxies):
    print("Microseconds of CPU, medians; in brackets, Scallion's as a part of it")
    print(f"{'':15}{''.join(f'{each.name:>19}' for each in proxies)}")
    medians = {}
    for job in work.WORKS:
        streamed = job.units_a_call > 1
        spent = {each: [] for each in proxies if each.streams or not streamed}
        for proxy in spent:
            await cpu_for(proxy, job)  # to warm it up
        for _ in range(STREAM_ROUNDS if streamed else ROUNDS):
            for proxy, rounds in spent.items():
                rounds.append(await cpu_for(proxy, job))
        medians[job.name] = {each.name: statistics.median(rounds) for each, rounds in spent.items()}
        cells = {
            each: f"{statistics.median(rounds):,.0f} "
            f"({statistics.median(map(truediv, spent[proxies[0]], rounds)):.3f})"
            for each, rounds in spent.items()
        }
        print(f"{job.name:15}{''.join(cells.get(each, '').rjust(19) for each in proxies)}", flush=True)
    return medians


async def compare_latency(provider_port, proxies):
    async def waits(port, jobs):
        return await ends.at_a_fixed_rate(port, [jobs[job.name] for job in mix], CALLS_A_SECOND)

    small, _, large, stream = work.WORKS
    mix = random.Random(0).choices((small, large, stream), (80, 15, 5), k=CALLS_A_SECOND * LATENCY_SECONDS)
    direct, rounds = [], {each: [] for each in proxies}
    for _ in range(LATENCY_ROUNDS):
        direct.append(await waits(provider_port, {job.name: job for job in work.WORKS}))
        for proxy, own in rounds.items():
            async with proxy.awake():
                own.append(await waits(proxy.port, {job.name: proxy.version_of(job) for job in work.WORKS}))
            proxy.served += len(mix)
    print(f"\nMilliseconds added to a first byte, at {CALLS_A_SECOND} a second\n{'':15}{'p50':>8}{'p99':>8}")
    for proxy, own in rounds.items():
        added = (percentile(own, rank) - percentile(direct, rank) for rank in (50, 99))
        print(f"{proxy.name:15}{''.join(f'{1000 * each:8.2f}' for each in added)}")


def percentile(rounds, rank):
    return statistics.median(statistics.quantiles(each, n=100)[rank - 1] for each in rounds)


async def main(chart_file):
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        log = running.enter_context((folder / "access.log").open("wb"))
        ours, ports = await launch_gateway(running, folder, config(upstream), CORES[-1], log)
        bare, (port,) = await launch(
            running, CORES[-1], log, sys.executable, Path(__file__).with_name("bare_proxy.py"), upstream
        )
        proxies = [
            Proxy("Scallion", ours, ports[0]),
            Proxy("bare aiohttp", bare, port),
            *await peers.start(running, folder, upstream),
        ]
        pin(os.getpid(), CORES[0])
        for proxy in proxies:
            proxy.process.suspend()
        medians = await compare_cpu(proxies)
        able = [each for each in proxies if each.streams and each.keeps_up]
        await compare_latency(int(upstream.rpartition(":")[2]), able)
        async with proxies[0].awake():
            await require_booked(ports[1], folder / "access.log", proxies[0].served)
    if chart_file:
        Path(chart_file).write_text(chart.of(medians))


if __name__ == "__main__":
    if os.getpid() != 1:
        peers.install()
        sys.exit(subprocess.run([*ISOLATED, sys.executable, "-m", "bench.race", *sys.argv[1:]]).returncode)
    bring_up_loopback()
    uvloop.run(main("".join(sys.argv[1:2])))
