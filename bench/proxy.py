"""CPU per request and per stream event: the gateway beside a bare aiohttp proxy, in one run.

The other benchmarks use the config, the provider and the rounds that are defined here.
"""

import asyncio
import os
import platform
import ssl
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import trustme
import uvloop

from bench import ends, work
from bench.processes import CORES, cpu_microseconds, fetch, launch, launch_gateway, pin

_LOG_FLUSH_SECONDS = 0.5


def config(upstream):
    """Returns a config with limits for the org, the team and the key, all too high to refuse a call."""
    limits = {"requests": "100M/min", "tokens": "100B/min", "concurrency": 10_000}
    provider = {"base_url": f"{upstream}/v1", "dialects": ["chat"], "api_key": "sk-made-up"}
    model = {"targets": [{"provider": "p", "model": "model-1"}], "price": {"input": 1, "output": 4}}
    key = {"limits": limits, "secret": work.KEY}
    team = {"limits": limits, "budget": {"usd": "1M/month"}, "keys": {"key": key}}
    return {
        "providers": {"p": provider},
        "models": {"fast": model},
        "org": {"limits": limits},
        "teams": {"team": team},
    }


async def start_provider():
    """Serves the scripted provider from this process, and returns its URL."""
    server = await asyncio.get_running_loop().create_server(ends.Provider, "127.0.0.1", 0, backlog=1024)
    _, port = server.sockets[0].getsockname()
    return f"http://127.0.0.1:{port}"


async def start_provider_over_tls(folder, protocol=ends.Provider):
    """Serves the scripted provider over TLS, and returns what a provider's entry needs to reach it."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(protocol, "127.0.0.1", 0, ssl=tls, backlog=1024)
    _, port = server.sockets[0].getsockname()
    return {"base_url": f"https://127.0.0.1:{port}/v1", "ca_file": "ca.pem"}


async def launch_bare_proxy(running, upstream, log):
    script = Path(__file__).with_name("bare_proxy.py")
    return await launch(running, CORES[-1], log, sys.executable, script, upstream)


async def one_round(proxies, job):
    """Sends the job to each proxy in turn, and returns each one's microseconds of CPU for a unit of it.

    The clocks are read around the whole round, so that what a proxy does later, such as logging, counts too.
    """
    before = [cpu_microseconds(process) for process, _ in proxies]
    for _, ports in proxies:
        await ends.load(ports[0], job)
    after = [cpu_microseconds(process) for process, _ in proxies]
    return [(end - start) / job.units for start, end in zip(before, after, strict=True)]


async def all_rounds(proxies, job):
    """Returns the result of each of the job's rounds, after one more that warms the proxies up."""
    await one_round(proxies, job)
    return [await one_round(proxies, job) for _ in range(job.rounds)]


def column_medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


async def compare(one, other, job):
    """Prints a line with the two proxies' median CPU, and the median and quartiles of its ratio."""
    rounds = await all_rounds((one, other), job)
    ones_cpu, others_cpu = column_medians(rounds)
    low, ratio, high = statistics.quantiles(first / second for first, second in rounds)
    print(f"{job.name:16}{ones_cpu:10.1f}{others_cpu:14.1f}{ratio:8.2f}   {low:.2f} {high:.2f}")


async def require_booked(admin_port, log, served):
    """Exits unless the ledger and the access log have every call, as proof that no work was skipped."""
    await asyncio.sleep(_LOG_FLUSH_SECONDS)
    usage = (await fetch(admin_port, "/admin/usage"))["org"]
    logged = log.read_bytes().count(b"\n")
    ledger_agrees = usage["requests"] == served and usage["output_tokens"] == work.OUTPUT_TOKENS * served
    if not ledger_agrees or logged != served:
        raise SystemExit(f"{served} calls were served, but {logged} were logged and the ledger has {usage}")


async def main():
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        log_path = folder / "access.log"
        log = running.enter_context(log_path.open("wb"))
        gateway = await launch_gateway(running, folder, config(upstream), CORES[-1], log)
        bare = await launch_bare_proxy(running, upstream, log)
        pin(os.getpid(), CORES[0])

        print(f"Microseconds of CPU, medians; Python {platform.python_version()}")
        print(f"{'':16}{'Scallion':>10}{'bare aiohttp':>14}{'ratio':>8}   its quartiles")
        for job in work.WORKS:
            await compare(gateway, bare, job)
        served = sum(job.calls * (job.rounds + 1) for job in work.WORKS)
        await require_booked(gateway.admin_port, log_path, served)


if __name__ == "__main__":
    uvloop.run(main())
