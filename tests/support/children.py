"""Jobs for child processes, and a way to keep one team's job from ending."""

import os
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from middleware import offload as offloading
from middleware.offload import LARGE, offload
from tests.support.gateway import until


@asynccontextmanager
async def next_child_frozen():
    """Stops the child that gets the next large job. Yields a function that waits until it has one."""
    child = psutil.Process(await offload("", LARGE + 1, os.getpid))
    idle = len(offloading._idle_children)
    child.suspend()
    try:
        yield lambda: until(lambda: len(offloading._idle_children) < idle)
    finally:
        with suppress(psutil.NoSuchProcess):
            child.resume()


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return os.getpid()


def never_end(pid_file):
    Path(pid_file).write_text(str(os.getpid()))
    time.sleep(60)
