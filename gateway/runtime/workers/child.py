"""One worker process, as its supervisor sees it."""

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
from gateway.telemetry.scrape import SNAPSHOT_TYPE, Snapshot, read_snapshot

HURRY, INTERRUPT, RELOAD = b"!", b".", b"r"
_STARTING_SECONDS = 120
_HUNG_SECONDS = 30
_PROBE_SECONDS, _SCRAPE_SECONDS = 1, 3


class Assignment(msgspec.Struct):
    path: bytes
    config: bytes
    descriptors: list[list[int]]
    """Of the traffic sockets, which all workers share, and of its own admin socket."""


class Child:
    def __init__(self, process: asyncio.subprocess.Process, url: str, http: aiohttp.ClientSession) -> None:
        self.process = process
        self.url = url
        self.serving = False
        self.snapshot: Snapshot = {}
        self.missed = 0
        """Scrapes in a row that it didn't answer."""
        self._http = http

    @classmethod
    async def spawn(
        cls, loaded: Loaded, traffic: Sequence[socket.socket], http: aiohttp.ClientSession
    ) -> Self:
        with bound(Address("127.0.0.1", 0)) as (admin,):
            descriptors = [[each.fileno() for each in sockets] for sockets in (traffic, admin)]
            # -P keeps the working folder off the path, where a user's middleware.py would shadow ours.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "gateway.runtime.workers"),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[*descriptors[0], *descriptors[1]],
            )
            child = cls(process, url_of(admin[0]), http)
        child._tell(
            msgspec.json.encode(Assignment(os.fsencode(loaded.path), loaded.source, descriptors)) + b"\n"
        )
        return child

    async def start(self) -> bool:
        """Its socket is open already, so this is answered as soon as it serves, and fails if it exits."""
        self.serving = await self._get("/healthz", _STARTING_SECONDS) is not None
        return self.serving

    async def is_hung(self) -> bool:
        return self.missed > 0 and await self._get("/healthz", _HUNG_SECONDS) is None

    async def is_ready(self) -> bool:
        return await self._get("/readyz", _PROBE_SECONDS) is not None

    async def take_snapshot(self) -> None:
        """If it can't be reached, the last one stands."""
        if (body := await self._get("/metrics", _SCRAPE_SECONDS)) is not None:
            self.snapshot = read_snapshot(body)
        self.missed = 0 if body is not None else self.missed + 1

    def reload(self) -> None:
        self._tell(RELOAD)

    def drain(self, lingers: bool) -> None:
        if self.serving and not lingers:
            self._tell(INTERRUPT)
            return
        with suppress(ProcessLookupError):
            self.process.terminate()

    def hurry(self) -> None:
        self._tell(HURRY)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()

    def _tell(self, data: bytes) -> None:
        if self.process.stdin is not None and not self.process.stdin.is_closing():
            self.process.stdin.write(data)

    async def _get(self, path: str, seconds: float) -> bytes | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(seconds),
                self._http.get(self.url + path, headers={"accept": SNAPSHOT_TYPE}) as response,
            ):
                return await response.read() if response.ok else None
        return None
