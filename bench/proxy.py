"""CPU per request and per stream event: the gateway beside a bare aiohttp proxy, in one run."""

import asyncio
import json
import os
import platform
import re
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import psutil
import uvloop

from bench import ends, work

ADMIN_KEY = "bench-admin"


def config(upstream):
    level = {
        "limits": {"requests": "100M/min", "tokens": "100B/min", "concurrency": 10_000},
    }
    return {
        "listen": "127.0.0.1:0",
        "admin": {"listen": "127.0.0.1:0", "key": ADMIN_KEY},
        "providers": {"p": {"base_url": f"{upstream}/v1", "dialects": ["chat"], "api_key": "sk-made-up"}},
        "models": {
            "fast": {"targets": [{"provider": "p", "model": "model-1"}], "price": {"input": 1, "output": 4}}
        },
        "org": level,
        "teams": {
            "team": level | {"budget": {"usd": "1M/month"}, "keys": {"key": level | {"secret": work.KEY}}}
        },
    }


def pin(pid, core):
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, {core})


async def launch(running, core, log, *command):
    process = await asyncio.create_subprocess_exec(
        *command, stdout=log, stderr=asyncio.subprocess.PIPE, env={}
    )
    running.push_async_callback(process.wait)
    running.callback(process.kill)
    said = (await process.stderr.readline()).decode()
    if not (ports := re.findall(r"http://127.0.0.1:(\d+)", said)):
        raise SystemExit(f"{command[0]} did not start: {said}")
    pin(process.pid, core)
    return psutil.Process(process.pid), [int(port) for port in ports]


def cpu_microseconds(process):
    """User and system time, over all threads. Linux has it to the nanosecond, and psutil to 10 ms."""
    if threads := list(Path(f"/proc/{process.pid}/task").glob("*/schedstat")):
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1000
    return sum(process.cpu_times()[:2]) * 1e6


async def one_round(proxies, job):
    """Each proxy's CPU for a unit of work. What one does later, such as logging, falls to it too."""
    before = [cpu_microseconds(process) for process, _ in proxies]
    for _, ports in proxies:
        await ends.load(ports[0], job)
    units = job.calls * job.units_a_call
    return [
        (cpu_microseconds(process) - was) / units for (process, _), was in zip(proxies, before, strict=True)
    ]


async def main():
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    provider = await asyncio.get_running_loop().create_server(ends.Provider, "127.0.0.1", 0, backlog=1024)
    upstream = f"http://127.0.0.1:{provider.sockets[0].getsockname()[1]}"
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(config(upstream)))
        log = running.enter_context((folder / "access.log").open("wb"))
        scallion = Path(sys.executable).with_name("scallion")
        ours = await launch(running, cores[-1], log, scallion, "serve", "--config", folder / "config.json")
        bare = await launch(
            running, cores[-1], log, sys.executable, Path(__file__).with_name("bare_proxy.py"), upstream
        )
        pin(os.getpid(), cores[0])

        print(f"Microseconds of CPU, medians; Python {platform.python_version()}")
        print(f"{'':16}{'Scallion':>10}{'bare aiohttp':>14}{'ratio':>8}   its quartiles")
        served = 0
        for job in work.WORKS:
            _warm_up, *rounds = [await one_round((ours, bare), job) for _ in range(job.rounds + 1)]
            served += job.calls * (job.rounds + 1)
            our_cpu, bare_cpu = (statistics.median(column) for column in zip(*rounds, strict=True))
            low, ratio, high = statistics.quantiles(one / other for one, other in rounds)
            print(f"{job.name:16}{our_cpu:10.1f}{bare_cpu:14.1f}{ratio:8.2f}   {low:.2f} {high:.2f}")

        await asyncio.sleep(0.5)  # for the last lines of the log
        url, headers = f"http://127.0.0.1:{ours[1][1]}/admin/usage", {"authorization": f"Bearer {ADMIN_KEY}"}
        async with aiohttp.request("GET", url, headers=headers) as response:
            booked = (await response.json())["org"]
        logged = (folder / "access.log").read_bytes().count(b"\n")
    if (booked["requests"], booked["output_tokens"], logged) != (served, 100 * served, served):
        raise SystemExit(f"{served} calls were served, but {logged} were logged and the ledger has {booked}")


if __name__ == "__main__":
    uvloop.run(main())
