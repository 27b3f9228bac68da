"""The CPU for a chat request that is translated, beside the same one passed through, in one run."""

import os
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import uvloop

from bench import work
from bench.processes import CORES, launch_gateway, pin
from bench.proxy import compare, config, start_provider

_ROUNDS = 9


async def launch_gateway_to(dialect, running, folder, upstream):
    """Starts a gateway whose provider speaks only `dialect`."""
    settings = config(upstream) | {"store": f"sqlite:///{dialect}.db"}
    settings["providers"]["p"]["dialects"] = [dialect]
    return await launch_gateway(running, folder, settings, CORES[-1])


async def main():
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        passing = await launch_gateway_to("chat", running, folder, upstream)
        translating = {
            dialect: await launch_gateway_to(dialect, running, folder, upstream)
            for dialect in ("messages", "responses")
        }
        pin(os.getpid(), CORES[0])

        print("Microseconds of CPU, medians")
        print(f"{'':14}{'translated':>12}{'passed through':>15}  ratio   its quartiles")
        for dialect, gateway in translating.items():
            print(f"chat to {dialect}")
            for job in (work.SMALL, work.LARGE_PROSE, work.LARGE_CODE):
                await compare(gateway, passing, replace(job, exact=False, rounds=_ROUNDS))


if __name__ == "__main__":
    uvloop.run(main())
