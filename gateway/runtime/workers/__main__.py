"""The entry point of a worker process, which only a supervisor starts.

A worker binds no port and watches no file. Its sockets, its config and its commands come from the supervisor,
as `protocol.py` describes, and it never outlives the supervisor by more than a drain.
"""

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
from gateway.runtime.process_log import queue_output, unbuffered_stdout
from gateway.runtime.signals import Signals
from gateway.runtime.workers.protocol import FORCE_STOP, RELOAD, WorkerSetup
from middleware.store import StoreError


def main() -> int:
    """Serves until told to stop, and returns the exit status."""
    # A terminal sends these to the whole process group, and it is for the supervisor to act on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    queue_output()
    setup = msgspec.json.decode(sys.stdin.buffer.readline(), type=WorkerSetup)
    try:
        loaded = loads(setup.config_source, Path(os.fsdecode(setup.config_path)), os.environ)
        # The supervisor has printed the config's warnings already.
        gateway = process.build_gateway(loaded, log_to=unbuffered_stdout(), print_warnings=False)
        uvloop.run(_serve(gateway, setup))
    except (ConfigError, StoreError) as error:
        print(f"scallion: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(gateway: Gateway, setup: WorkerSetup) -> None:
    signals = Signals()
    loop = asyncio.get_running_loop()
    # A second SIGTERM forces nothing here: systemd sends one to each process, and so does the supervisor.
    loop.add_signal_handler(signal.SIGTERM, signals.drain.set)
    loop.add_reader(sys.stdin, _read_command, signals)
    traffic_sockets = [socket.socket(fileno=descriptor) for descriptor in setup.traffic_descriptors]
    admin_sockets = [socket.socket(fileno=descriptor) for descriptor in setup.admin_descriptors]
    await process.serve(gateway, signals=signals, sockets=[traffic_sockets, admin_sockets])


def _read_command(signals: Signals) -> None:
    command = os.read(sys.stdin.fileno(), 1)
    if command == RELOAD:
        signals.reload.set()
        return
    # Every other command begins a drain, and so does the end of the input.
    signals.drain_without_delay()
    if command == FORCE_STOP:
        signals.force_stop.set()
    elif not command:
        asyncio.get_running_loop().remove_reader(sys.stdin)


sys.exit(main())
