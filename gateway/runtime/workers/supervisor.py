"""Starts the workers, replaces any that exits, and stops them.

All accept from one socket, which the supervisor keeps open. So a death loses no connection that was
waiting to be accepted.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

import aiohttp

from gateway.config import ConfigError, Loaded
from gateway.http.connection import ListenerLimits
from gateway.http.listener import Listener
from gateway.http.sockets import ListenError, bound, url_of
from gateway.runtime.gateway import Gateway
from gateway.runtime.process import Signals, log
from gateway.runtime.workers.admin_proxy import AdminProxy
from gateway.runtime.workers.child import Child
from middleware.clock import SYSTEM_CLOCK

_LONGEST_PAUSE_SECONDS = 10
_MAX_ADMIN_BODIES = 64 * 2**20
"""Which are read before a worker has checked their keys."""
_SETTLING_SECONDS = 20
"""For a worker to exit once its calls have been cut off."""


class WorkerError(Exception):
    pass


class Supervisor:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._children: list[Child] = []

    async def run(self, announce: Callable[[str, str], None]) -> None:
        config, self._signals = self._loaded.config, Signals.from_signals()
        async with AsyncExitStack() as opened:
            self._traffic, admin = opened.enter_context(bound(config.listen, config.admin.listen))
            self._http = await opened.enter_async_context(
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=150), auto_decompress=False)
            )
            self._admin_proxy = AdminProxy(self._children, self._http)
            limits = ListenerLimits(
                read_timeout=config.read_timeout,
                write_timeout=config.write_timeout,
                max_buffered=_MAX_ADMIN_BODIES,
            )
            listener = Listener(self._admin_proxy.handle, SYSTEM_CLOCK, limits)
            url, admin_url = url_of(self._traffic[0]), url_of(admin[0])
            await listener.listen(admin)
            opened.push_async_callback(listener.close)
            opened.push_async_callback(self._stop)

            first = [await self._spawn() for _ in range(config.workers)]
            starting = asyncio.gather(*(child.start() for child in first))
            stopping = asyncio.create_task(self._signals.drain.wait())
            await asyncio.wait((starting, stopping), return_when=asyncio.FIRST_COMPLETED)
            if not self._signals.drain.is_set():
                if not all(starting.result()):
                    raise WorkerError("a worker could not start")
                chores = [self._keep_snapshots(), self._signals.reload_with(self._reload)]
                chores += [self._signals.watch(self._loaded)] if self._loaded.path.is_file() else []
                for work in (*map(self._keep_one_going, first), *chores):
                    opened.callback(asyncio.create_task(work).cancel)
                announce(url, admin_url)
            await stopping

    async def _reload(self) -> None:
        """Each worker reads the file, and says what is wrong. A replacement gets the last good one."""
        with suppress(ConfigError):
            self._loaded = await asyncio.to_thread(lambda: Gateway(self._loaded.again()).current.loaded)
        for child in self._children:
            if child.serving:
                child.reload()

    async def _spawn(self) -> Child:
        self._children.append(child := await Child.spawn(self._loaded, self._traffic, self._http))
        return child

    async def _keep_one_going(self, child: Child) -> None:
        pause = 0.0
        while True:
            began = time.monotonic()
            code = await child.process.wait()
            self._children.remove(child)
            self._admin_proxy.totals.retire(child.snapshot)
            self._admin_proxy.restarts += 1
            # One that keeps dying at once mustn't take the others' CPU.
            brief = time.monotonic() - began < _LONGEST_PAUSE_SECONDS
            how = f"by signal {-code}" if code < 0 else f"with status {code}"
            log.error("worker %d ended %s, and is being replaced", child.process.pid, how)
            while True:
                await asyncio.sleep(pause if brief else 0)
                pause, brief = min(2 * pause + 0.1, _LONGEST_PAUSE_SECONDS) if brief else 0, True
                try:
                    child = await self._spawn()
                    break
                except (OSError, ListenError) as error:
                    log.error("a worker can't be started: %s", error)
            started_with = self._loaded
            if not await child.start():
                child.kill()
            elif self._loaded is not started_with:
                child.reload()

    async def _keep_snapshots(self) -> None:
        """So that a worker that dies takes little with it that was never scraped."""
        while True:
            began = time.monotonic()
            await self._admin_proxy.take_snapshots()
            took = time.monotonic() - began
            await asyncio.gather(*map(self._kill_if_hung, self._children))
            await asyncio.sleep(min(max(1, 50 * took), 15))

    async def _kill_if_hung(self, child: Child) -> None:
        began = time.monotonic()
        # One that is draining refuses at once, and is left to finish.
        if await child.is_hung() and time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
            log.error("worker %d has stopped answering, and is killed", child.process.pid)
            child.kill()

    async def _stop(self) -> None:
        self._admin_proxy.draining = True
        for listening in self._traffic:
            listening.close()
        for child in self._children:
            child.drain(self._signals.lingers)
        ended = asyncio.gather(*(child.process.wait() for child in self._children))
        hurried = asyncio.create_task(self._signals.hurry.wait())
        await asyncio.wait(
            (ended, hurried), timeout=self._loaded.config.drain, return_when=asyncio.FIRST_COMPLETED
        )
        hurried.cancel()
        for child in self._children:
            child.hurry()
        await asyncio.wait((ended,), timeout=_SETTLING_SECONDS)
        for child in self._children:
            if child.process.returncode is None:
                log.error("worker %d has not stopped, and is killed", child.process.pid)
                child.kill()
        await ended
