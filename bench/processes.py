"""Starts the processes under test, and reads their CPU."""

import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

ADMIN_KEY = "bench-admin"
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]


def pin(pid, core):
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, {core})


async def launch(running, core, log, *command):
    process = await asyncio.create_subprocess_exec(
        *command, stdout=log, stderr=asyncio.subprocess.PIPE, env={}
    )
    running.push_async_callback(process.wait)
    running.callback(kill, process)
    said = b""
    while not (ports := re.findall(rb"http://127.0.0.1:(\d+)", said)):
        if not (line := await process.stderr.readline()):
            raise SystemExit(f"{command[0]} did not start: {said.decode()}")
        said += line
    if core is not None:
        pin(process.pid, core)
    return psutil.Process(process.pid), [int(port) for port in ports]


def cpu_microseconds(process):
    """User and system time, over all threads. Linux has it to the nanosecond, and psutil to 10 ms."""
    if sys.platform == "linux":
        return time.clock_gettime_ns(~process.pid << 3 | 2) / 1000  # as clock_getcpuclockid(3) names it
    return sum(process.cpu_times()[:2]) * 1e6


async def launch_gateway(running, folder, config, core=None, log=subprocess.DEVNULL):
    path = folder / f"{secrets.token_hex(4)}.json"
    listeners = {"listen": "127.0.0.1:0", "admin": {"listen": "127.0.0.1:0", "key": ADMIN_KEY}}
    path.write_text(json.dumps(listeners | config))
    return await launch(
        running, core, log, Path(sys.executable).with_name("scallion"), "serve", "--config", path
    )


def kill(process):
    with suppress(ProcessLookupError):
        process.kill()


async def fetch(port, path, key=ADMIN_KEY):
    url, headers = f"http://127.0.0.1:{port}{path}", {"authorization": f"Bearer {key}"}
    async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as response:
        return await response.json()
