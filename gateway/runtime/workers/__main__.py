"""A worker. Its supervisor writes the config to its standard input, so that a replacement has the same."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import msgspec
import uvloop

from gateway.config import ConfigError
from gateway.config.load import loads
from gateway.runtime import process
from gateway.runtime.gateway import Gateway
from gateway.runtime.workers.child import HURRY, RELOAD, Assignment
from middleware.store import StoreError


async def _serve(gateway: Gateway, assignment: Assignment) -> None:
    loop, signals = asyncio.get_running_loop(), process.Signals()

    def on_input() -> None:
        if (order := os.read(sys.stdin.fileno(), 1)) == RELOAD:
            signals.reload.set()
            return
        signals.stop(lingers=False)
        if order == HURRY:
            signals.hurry.set()
        elif not order:  # the supervisor has died
            loop.remove_reader(sys.stdin)

    loop.add_signal_handler(signal.SIGTERM, signals.drain.set)
    loop.add_reader(sys.stdin, on_input)
    sockets = [[socket.socket(fileno=number) for number in numbers] for numbers in assignment.descriptors]
    await process.serve(gateway, lambda: None, signals, sockets)


def main() -> int:
    # A terminal sends these to the whole group, and it is for the supervisor to act on them.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
    try:
        loaded = loads(assignment.config, Path(os.fsdecode(assignment.path)), os.environ)
        process.log_to_stderr(loaded.secrets())
        gateway = Gateway(loaded, log_to=process.raw_stdout())
        process.log_to_stderr(gateway.services.secrets)
        uvloop.run(_serve(gateway, assignment))
    except (ConfigError, StoreError) as error:
        print(f"scallion: {error}", file=sys.stderr)
        return 1
    return 0


sys.exit(main())
