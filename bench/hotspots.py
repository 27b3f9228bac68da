"""Where the gateway's time goes for the 100 KB request, by py-spy."""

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


async def main():
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        gateway, ports = await launch_gateway(running, folder, config(await start_provider()), CORES[-1])
        pin(os.getpid(), CORES[0])
        options = f"record --nonblocking -F -r 200 -d {SECONDS} -f raw -p {gateway.pid} -o stacks".split()
        spy = await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name("py-spy"), *options, cwd=folder, stdout=subprocess.DEVNULL
        )
        while spy.returncode is None:
            await ends.load(ports[0], work.WORKS[2])
        if spy.returncode:
            print("There is no profile: py-spy needs leave to read another process, as root has.")
            return
        samples = Counter()
        for function, count in re.findall(r"(?m)([^;\n]+) (\d+)$", (folder / "stacks").read_text()):
            samples[function] += int(count)
    print("Share of the samples in each function, with the native code that it calls")
    for function, count in samples.most_common(15):
        print(f"{count / samples.total():6.1%}  {function}")


if __name__ == "__main__":
    uvloop.run(main())
