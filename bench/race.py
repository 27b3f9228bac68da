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
CALLS_A_SECOND, LATENCY_SECONDS = 200, 5


async def cpu_for(proxy, job):
    own, before = proxy.version_of(job), cpu_microseconds(proxy.process)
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


async def compare_latency(direct, proxies):
    small, _, large, stream = work.WORKS
    mix = random.Random(0).choices((small, large, stream), (80, 15, 5), k=CALLS_A_SECOND * LATENCY_SECONDS)
    rounds = {each.name: [] for each in (direct, *proxies)}
    for _ in range(LATENCY_ROUNDS):
        for proxy in (direct, *proxies):
            own = {job.name: proxy.version_of(job) for job in work.WORKS}
            waits = await ends.at_a_fixed_rate(proxy.port, [own[job.name] for job in mix], CALLS_A_SECOND)
            proxy.served += len(waits)
            cuts = statistics.quantiles(waits, n=100)
            rounds[proxy.name].append((cuts[49], cuts[98]))
    print(f"\nMilliseconds added to a first byte, at {CALLS_A_SECOND} a second\n{'':15}{'p50':>8}{'p99':>8}")
    medians = {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in rounds.items()}
    for proxy in proxies:
        added = (own - floor for own, floor in zip(medians[proxy.name], medians[direct.name], strict=True))
        print(f"{proxy.name:15}{''.join(f'{1000 * each:8.2f}' for each in added)}")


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
        medians = await compare_cpu(proxies)
        direct = Proxy("direct", None, int(upstream.rpartition(":")[2]))
        await compare_latency(direct, [each for each in proxies if each.streams and each.keeps_up])
        await require_booked(ports[1], folder / "access.log", proxies[0].served)
    if chart_file:
        Path(chart_file).write_text(chart.of(medians))


if __name__ == "__main__":
    if os.getpid() != 1:
        peers.install()
        sys.exit(subprocess.run([*ISOLATED, sys.executable, "-m", "bench.race", *sys.argv[1:]]).returncode)
    bring_up_loopback()
    uvloop.run(main("".join(sys.argv[1:2])))
