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

ROUNDS = 11
MOST_RATIO = 1.2
ADMIN_KEY = "bench-admin"


def config(upstream):
    level = {
        "limits": {"requests": "100M/min", "tokens": "100B/min", "concurrency": 10_000},
        "budget": {"usd": "1M/month"},
    }
    return {
        "listen": "127.0.0.1:0",
        "admin": {"listen": "127.0.0.1:0", "key": ADMIN_KEY},
        "providers": {"p": {"base_url": f"{upstream}/v1", "dialects": ["chat"], "api_key": "sk-made-up"}},
        "models": {
            "fast": {"targets": [{"provider": "p", "model": "model-1"}], "price": {"input": 1, "output": 4}}
        },
        "org": level,
        "teams": {"team": level | {"keys": {"key": level | {"secret": work.KEY}}}},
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


async def measure(process, port, job, calls_each):
    """Microseconds of user and system time a unit, over all of the process's threads, and the calls made."""
    before = sum(process.cpu_times()[:2])
    calls = await ends.load(port, job, calls_each)
    await asyncio.sleep(0.3)  # so that the log and the ledger are written on this account
    return (sum(process.cpu_times()[:2]) - before) * 1e6 / calls / job.units_a_call, calls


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

        print(f"Microseconds of CPU, medians of {ROUNDS}; Python {platform.python_version()}")
        print(f"{'':16}{'Scallion':>10}{'bare aiohttp':>14}{'ratio':>8}   lowest and highest")
        worst = served = 0
        for job in work.WORKS:
            rounds = []
            for calls_each in (max(job.calls_each // 10, 1), *[job.calls_each] * ROUNDS):
                our_cpu, calls = await measure(ours[0], ours[1][0], job, calls_each)
                bare_cpu, _ = await measure(bare[0], bare[1][0], job, calls_each)
                rounds.append((our_cpu, bare_cpu))
                served += calls
            del rounds[0]  # the warm-up
            our_cpu, bare_cpu = (statistics.median(column) for column in zip(*rounds, strict=True))
            ratios = sorted(one / other for one, other in rounds)
            each = f"{ratios[0]:.2f} {ratios[-1]:.2f}"
            print(f"{job.name:16}{our_cpu:10.1f}{bare_cpu:14.1f}{statistics.median(ratios):8.2f}   {each}")
            worst = max(worst, statistics.median(ratios))

        url, headers = f"http://127.0.0.1:{ours[1][1]}/admin/usage", {"authorization": f"Bearer {ADMIN_KEY}"}
        async with aiohttp.request("GET", url, headers=headers) as response:
            booked = (await response.json())["org"]
        logged = (folder / "access.log").read_bytes().count(b"\n")
    if (booked["requests"], booked["output_tokens"], logged) != (served, 100 * served, served):
        raise SystemExit(f"{served} calls were served, but {logged} were logged and the ledger has {booked}")
    if worst > MOST_RATIO:
        raise SystemExit(f"The gateway costs more than {MOST_RATIO}x the bare proxy.")


if __name__ == "__main__":
    uvloop.run(main())
