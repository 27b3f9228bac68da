"""CPU per request and per stream event: the gateway beside a bare aiohttp proxy, in one run."""

import asyncio
import os
import platform
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from bench import ends, work
from bench.processes import CORES, cpu_microseconds, fetch, launch, launch_gateway, pin


def config(upstream):
    level = {
        "limits": {"requests": "100M/min", "tokens": "100B/min", "concurrency": 10_000},
    }
    return {
        "providers": {"p": {"base_url": f"{upstream}/v1", "dialects": ["chat"], "api_key": "sk-made-up"}},
        "models": {
            "fast": {"targets": [{"provider": "p", "model": "model-1"}], "price": {"input": 1, "output": 4}}
        },
        "org": level,
        "teams": {
            "team": level | {"budget": {"usd": "1M/month"}, "keys": {"key": level | {"secret": work.KEY}}}
        },
    }


async def one_round(proxies, job):
    """Each proxy's CPU for a unit of work. What one does later, such as logging, falls to it too."""
    before = [cpu_microseconds(process) for process, _ in proxies]
    for _, ports in proxies:
        await ends.load(ports[0], job)
    units = job.calls * job.units_a_call
    return [
        (cpu_microseconds(process) - was) / units for (process, _), was in zip(proxies, before, strict=True)
    ]


async def compare(one, other, job):
    """Prints their medians, and the quartiles of their ratio."""
    _warm_up, *rounds = [await one_round((one, other), job) for _ in range(job.rounds + 1)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    low, ratio, high = statistics.quantiles(first / second for first, second in rounds)
    print(f"{job.name:16}{medians[0]:10.1f}{medians[1]:14.1f}{ratio:8.2f}   {low:.2f} {high:.2f}")


async def require_booked(admin_port, log, served):
    await asyncio.sleep(0.5)  # for the last lines of the log
    booked, logged = (await fetch(admin_port, "/admin/usage"))["org"], log.read_bytes().count(b"\n")
    if (booked["requests"], booked["output_tokens"], logged) != (served, 100 * served, served):
        raise SystemExit(f"{served} calls were served, but {logged} were logged and the ledger has {booked}")


async def start_provider():
    provider = await asyncio.get_running_loop().create_server(ends.Provider, "127.0.0.1", 0, backlog=1024)
    return f"http://127.0.0.1:{provider.sockets[0].getsockname()[1]}"


async def main():
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        log = running.enter_context((folder / "access.log").open("wb"))
        ours = await launch_gateway(running, folder, config(upstream), CORES[-1], log)
        bare = await launch(
            running, CORES[-1], log, sys.executable, Path(__file__).with_name("bare_proxy.py"), upstream
        )
        pin(os.getpid(), CORES[0])

        print(f"Microseconds of CPU, medians; Python {platform.python_version()}")
        print(f"{'':16}{'Scallion':>10}{'bare aiohttp':>14}{'ratio':>8}   its quartiles")
        for job in work.WORKS:
            await compare(ours, bare, job)
        served = sum(job.calls * (job.rounds + 1) for job in work.WORKS)
        await require_booked(ours[1][1], folder / "access.log", served)


if __name__ == "__main__":
    uvloop.run(main())
