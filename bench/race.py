"""The gateway beside nginx, a bare aiohttp proxy, TensorZero, Portkey and LiteLLM, in one run.

The proxies take turns on one core while the others are suspended. They run in a network namespace that has
only loopback, so that none can call home. With a file's name as its argument, this also draws the chart.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from bench import chart, ends, peers, work
from bench.peers import Proxy
from bench.processes import CORES, cpu_microseconds, launch_gateway, pin
from bench.proxy import config, launch_bare_proxy, require_booked, start_provider
from tests.support.isolation import ISOLATED, bring_up_loopback

REQUEST_ROUNDS = 15
STREAM_ROUNDS = 7

LATENCY_ROUNDS = 5
LATENCY_SECONDS = 4
CALLS_PER_SECOND = 200
LATENCY_JOBS = (work.SMALL, work.LARGE_CODE, work.STREAMS)
LATENCY_PERCENTAGES = (80, 15, 5)


async def cpu_for(proxy, job):
    """Runs one round of the job on a proxy, and returns its microseconds of CPU for a unit."""
    own_job = proxy.version_of(job)
    before = cpu_microseconds(proxy.process)
    async with proxy.awake():
        await ends.load(proxy.port, own_job)
    proxy.served += own_job.calls
    return (cpu_microseconds(proxy.process) - before) / own_job.units


async def cpu_by_round(proxies, job):
    """Returns, for each proxy that can do the job, its CPU in each round."""
    able = [proxy for proxy in proxies if proxy.streams or not job.is_streamed]
    for proxy in able:
        await cpu_for(proxy, job)  # This warms it up.
    costs = {proxy: [] for proxy in able}
    rounds = STREAM_ROUNDS if job.is_streamed else REQUEST_ROUNDS
    for _ in range(rounds):
        for proxy in able:
            costs[proxy].append(await cpu_for(proxy, job))
    return costs


async def compare_cpu(proxies):
    """Prints a table in which the first proxy is Scallion. Returns the medians, by job and then by proxy."""
    print("Microseconds of CPU, medians; in brackets, Scallion's as a part of it")
    print(f"{'':15}" + "".join(f"{proxy.name:>19}" for proxy in proxies))
    scallion = proxies[0]
    medians = {}
    for job in work.WORKS:
        costs = await cpu_by_round(proxies, job)
        medians[job.name] = {proxy.name: statistics.median(rounds) for proxy, rounds in costs.items()}
        cells = [cpu_cell(costs[scallion], costs.get(proxy)) for proxy in proxies]
        print(f"{job.name:15}" + "".join(f"{cell:>19}" for cell in cells), flush=True)
    return medians


def cpu_cell(scallions_rounds, rounds):
    if rounds is None:
        return ""
    ratios = [ours / theirs for ours, theirs in zip(scallions_rounds, rounds, strict=True)]
    return f"{statistics.median(rounds):,.0f} ({statistics.median(ratios):.3f})"


async def compare_latency(provider_port, proxies):
    """Prints what each proxy adds to the wait for a first byte, over calling the provider directly."""
    call_count = CALLS_PER_SECOND * LATENCY_SECONDS
    mix = random.Random(0).choices(LATENCY_JOBS, LATENCY_PERCENTAGES, k=call_count)
    direct = []
    proxied = {proxy: [] for proxy in proxies}
    for _ in range(LATENCY_ROUNDS):
        direct.append(await ends.at_a_fixed_rate(provider_port, mix, CALLS_PER_SECOND))
        for proxy in proxies:
            versions = {job.name: proxy.version_of(job) for job in LATENCY_JOBS}
            own_mix = [versions[job.name] for job in mix]
            async with proxy.awake():
                proxied[proxy].append(await ends.at_a_fixed_rate(proxy.port, own_mix, CALLS_PER_SECOND))
            proxy.served += call_count

    print(f"\nMilliseconds added to a first byte, at {CALLS_PER_SECOND} a second")
    print(f"{'':15}{'p50':>8}{'p99':>8}")
    for proxy, rounds in proxied.items():
        p50 = percentile(rounds, 50) - percentile(direct, 50)
        p99 = percentile(rounds, 99) - percentile(direct, 99)
        print(f"{proxy.name:15}{1000 * p50:8.2f}{1000 * p99:8.2f}")


def percentile(rounds, rank):
    """Returns the median, over the rounds, of a round's percentile."""
    return statistics.median(statistics.quantiles(waits, n=100)[rank - 1] for waits in rounds)


async def main(chart_file):
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        log_path = folder / "access.log"
        log = running.enter_context(log_path.open("wb"))
        gateway = await launch_gateway(running, folder, config(upstream), CORES[-1], log)
        bare = await launch_bare_proxy(running, upstream, log)
        scallion = Proxy("Scallion", gateway.process, gateway.port)
        others = await peers.start(running, folder, upstream)
        proxies = [scallion, Proxy("bare aiohttp", bare.process, bare.port), *others]
        pin(os.getpid(), CORES[0])
        for proxy in proxies:
            proxy.process.suspend()

        medians = await compare_cpu(proxies)
        able = [proxy for proxy in proxies if proxy.streams and proxy.keeps_up]
        await compare_latency(urlsplit(upstream).port, able)
        async with scallion.awake():
            await require_booked(gateway.admin_port, log_path, scallion.served)
    if chart_file:
        title = "Microseconds of CPU, on a logarithmic scale"
        Path(chart_file).write_text(chart.as_logarithmic_svg(title, medians))


if __name__ == "__main__":
    # The first run installs the peers, and runs this again as process 1 of a namespace with no network.
    if os.getpid() != 1:
        peers.install("tensorzero", "litellm", "portkey")
        isolated = subprocess.run([*ISOLATED, sys.executable, "-m", "bench.race", *sys.argv[1:]])
        sys.exit(isolated.returncode)
    bring_up_loopback()
    uvloop.run(main(chart_file=sys.argv[1] if len(sys.argv) > 1 else None))
