"""The CPU for a 100 KB chat request that is translated, beside the same one passed through, in one run."""

import os
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import uvloop

from bench import work
from bench.processes import CORES, launch_gateway, pin
from bench.proxy import compare, config, start_provider


async def main():
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        gateways = {}
        for dialect in ("chat", "messages", "responses"):
            settings = config(upstream) | {"store": f"sqlite:///{dialect}.db"}
            settings["providers"]["p"]["dialects"] = [dialect]
            gateways[dialect] = await launch_gateway(running, folder, settings, CORES[-1])
        pin(os.getpid(), CORES[0])

        print("Microseconds of CPU, medians")
        print(f"{'':14}{'translated':>12}{'passed through':>15}  ratio   its quartiles")
        for dialect in ("messages", "responses"):
            print(f"chat to {dialect}")
            for job in work.WORKS[:3]:
                await compare(gateways[dialect], gateways["chat"], replace(job, exact=False, rounds=9))


if __name__ == "__main__":
    uvloop.run(main())
