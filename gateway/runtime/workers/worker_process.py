"""One worker process, as its supervisor sees it.

Commands go to the worker's standard input, and questions to its admin socket. Neither raises if the worker
has died: a command is dropped, and a question counts as unanswered.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import aiohttp
import msgspec

from gateway.config import Loaded
from gateway.config.values import Address
from gateway.http.sockets import bound, url_of
from gateway.runtime.workers.protocol import DRAIN_WITHOUT_DELAY, FORCE_STOP, RELOAD, WorkerSetup
from gateway.telemetry.scrape import SNAPSHOT_TYPE, Snapshot, add_to_snapshot

_START_TIMEOUT_SECONDS = 120
_LIVENESS_TIMEOUT_SECONDS = 30
_READINESS_TIMEOUT_SECONDS = 1
_SCRAPE_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=3, sock_read=3)
"""A busy worker takes its time over a large scrape, but it is never silent for long."""

# -P keeps the working folder off the import path, where a user's middleware.py would shadow ours.
_PYTHON_ARGUMENTS = ("-P", "-m", "gateway.runtime.workers")


class WorkerProcess:
    """A handle on one worker. Make one with `spawn`, and then await `wait_until_serving`."""

    def __init__(self, *, process: asyncio.subprocess.Process, url: str, http: aiohttp.ClientSession) -> None:
        self.process = process
        self.url = url
        """The URL of the worker's own admin listener."""
        self.serving = False
        """Whether it has finished starting."""
        self.snapshot: Snapshot = {}
        """Its metrics, as of the last scrape that it answered."""
        self.missed_scrapes = 0
        """How many scrapes in a row it has not answered."""
        self._http = http

    @classmethod
    async def spawn(
        cls, *, loaded: Loaded, traffic_sockets: Sequence[socket.socket], http: aiohttp.ClientSession
    ) -> Self:
        """Starts a worker on the config `loaded`. Raises `OSError` or `ListenError` if the system refuses."""
        # The supervisor closes its copy of the admin socket, so a call fails at once if the worker has died.
        with bound(Address("127.0.0.1", 0)) as (admin_sockets,):
            setup = WorkerSetup(
                config_path=os.fsencode(loaded.path),
                config_source=loaded.source,
                traffic_descriptors=[listening.fileno() for listening in traffic_sockets],
                admin_descriptors=[listening.fileno() for listening in admin_sockets],
            )
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                *_PYTHON_ARGUMENTS,
                stdin=asyncio.subprocess.PIPE,
                pass_fds=setup.traffic_descriptors + setup.admin_descriptors,
            )
            worker = cls(process=process, url=url_of(admin_sockets[0]), http=http)
        worker._send(msgspec.json.encode(setup) + b"\n")
        return worker

    async def wait_until_serving(self) -> bool:
        """Returns whether the worker started.

        Its socket is open already, so one request is answered as soon as it serves, and fails if it exits.
        """
        self.serving = await self._answers("/healthz", _START_TIMEOUT_SECONDS)
        return self.serving

    async def fails_liveness_probe(self) -> bool:
        """Returns whether it missed its last scrape, and now fails a more patient probe too."""
        if self.missed_scrapes == 0:
            return False
        return not await self._answers("/healthz", _LIVENESS_TIMEOUT_SECONDS)

    async def is_ready(self) -> bool:
        return await self._answers("/readyz", _READINESS_TIMEOUT_SECONDS)

    async def take_snapshot(self) -> None:
        """Scrapes the worker's metrics into `snapshot`. If it doesn't answer, the last snapshot stays."""
        headers = {"accept": SNAPSHOT_TYPE}
        snapshot: Snapshot = {}
        try:
            async with self._http.get(
                f"{self.url}/metrics", headers=headers, timeout=_SCRAPE_TIMEOUT, raise_for_status=True
            ) as response:
                rest = b""
                async for data in response.content.iter_any():
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        add_to_snapshot(snapshot, line)
        except (aiohttp.ClientError, TimeoutError):
            self.missed_scrapes += 1
            return
        self.snapshot = snapshot
        self.missed_scrapes = 0

    def reload(self) -> None:
        """Tells the worker to read the config file again."""
        self._send(RELOAD)

    def drain(self, *, use_drain_delay: bool) -> None:
        """Tells the worker to exit once its calls have ended. One that is still starting gets SIGTERM."""
        if self.serving and not use_drain_delay:
            self._send(DRAIN_WITHOUT_DELAY)
            return
        with suppress(ProcessLookupError):
            self.process.terminate()

    def force_stop(self) -> None:
        """Tells the worker to cut its calls off, charge them and exit."""
        self._send(FORCE_STOP)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()

    def _send(self, data: bytes) -> None:
        stdin = self.process.stdin
        if stdin is not None and not stdin.is_closing():
            stdin.write(data)

    async def _answers(self, path: str, timeout_seconds: float) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(timeout_seconds), self._http.get(self.url + path) as response:
                await response.read()
                return response.ok
        return False
