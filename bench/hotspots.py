"""Where the gateway's time goes for the 100 KB request with source code, by py-spy."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from bench import ends, work
from bench.processes import CORES, launch_gateway, pin
from bench.proxy import config, start_provider

SECONDS = 30
SAMPLES_PER_SECOND = 200
FUNCTIONS_SHOWN = 15
# A line of py-spy's raw format is a stack, with semicolons between its frames, and then its count of samples.
INNERMOST_FRAME_AND_COUNT = re.compile(r"([^;\n]+) (\d+)$", re.MULTILINE)


async def profile(gateway, output):
    """Keeps the gateway under load while py-spy writes its stacks to `output`. Returns whether it could."""
    py_spy = Path(sys.executable).with_name("py-spy")
    options = f"--nonblocking --function --format raw --rate {SAMPLES_PER_SECOND} --duration {SECONDS}"
    command = [py_spy, "record", *options.split(), "--pid", str(gateway.process.pid), "--output", output]
    spy = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
    while spy.returncode is None:
        await ends.load(gateway.port, work.LARGE_CODE)
    return spy.returncode == 0


def print_shares(stacks):
    samples = Counter()
    for function, count in INNERMOST_FRAME_AND_COUNT.findall(stacks):
        samples[function] += int(count)
    print("Share of the samples in each function, with the native code that it calls")
    for function, count in samples.most_common(FUNCTIONS_SHOWN):
        print(f"{count / samples.total():6.1%}  {function}")


async def main():
    upstream = await start_provider()
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        gateway = await launch_gateway(running, folder, config(upstream), CORES[-1])
        pin(os.getpid(), CORES[0])
        stacks = folder / "stacks"
        if await profile(gateway, stacks):
            print_shares(stacks.read_text())
        else:
            print("There is no profile: py-spy needs permission to read another process, as root has.")


if __name__ == "__main__":
    uvloop.run(main())
