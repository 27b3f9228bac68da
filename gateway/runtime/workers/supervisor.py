"""Starts the workers, replaces any that exits or hangs, and stops them.

All the workers accept from the same sockets, which the supervisor keeps open. So a worker's death loses no
connection that was waiting to be accepted. The supervisor itself serves only the admin listener.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any

import aiohttp

from gateway.config import ConfigError, Loaded
from gateway.http.capacity import ListenerLimits
from gateway.http.listener import Listener
from gateway.http.sockets import ListenError, bound, url_of
from gateway.runtime.config_watcher import watch_config_file
from gateway.runtime.gateway import Gateway
from gateway.runtime.signals import Signals
from gateway.runtime.workers.admin_proxy import AdminProxy
from gateway.runtime.workers.worker_process import WorkerProcess
from middleware.clock import SYSTEM_CLOCK

_MAX_BUFFERED_ADMIN_BYTES = 64 * 2**20
"""The bound on the bodies of admin requests, which are read before a worker has checked their keys."""
_WORKER_READ_TIMEOUT_SECONDS = 150

_STABLE_SECONDS = 10
"""A worker that ran for this long was not in a crash loop, and is replaced at once."""
_BACKOFF_STEP_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 10
_HUNG_SECONDS = 10
"""A probe that takes longer than this to fail was left waiting, and not refused."""
_EXIT_GRACE_SECONDS = 20
"""How long a worker has to exit once its calls have been cut off."""

_SCRAPE_INTERVAL_MULTIPLE = 50
"""The pause between scrapes as a multiple of what one took, so that scraping takes about 2% of the time."""
_MIN_SCRAPE_INTERVAL_SECONDS = 1
_MAX_SCRAPE_INTERVAL_SECONDS = 15

log = logging.getLogger("scallion")


class WorkerError(Exception):
    """One of the first workers could not start. It has printed the cause itself."""


async def supervise(loaded: Loaded, *, on_ready: Callable[[str, str], None]) -> None:
    """Serves the config with workers until a signal stops it, and returns when they have all exited.

    Once every worker serves, it calls `on_ready` with the gateway's URL and the admin listener's.
    Raises `ListenError` if a port can't be bound, and `WorkerError` if a worker can't start.
    """
    config = loaded.config
    signals = Signals.install()
    async with AsyncExitStack() as opened:
        traffic_sockets, admin_sockets = opened.enter_context(bound(config.listen, config.admin.listen))
        url = url_of(traffic_sockets[0])
        admin_url = url_of(admin_sockets[0])

        timeout = aiohttp.ClientTimeout(sock_read=_WORKER_READ_TIMEOUT_SECONDS)
        http = await opened.enter_async_context(aiohttp.ClientSession(timeout=timeout, auto_decompress=False))
        supervisor = Supervisor(loaded=loaded, signals=signals, traffic_sockets=traffic_sockets, http=http)

        limits = ListenerLimits(
            read_timeout=config.read_timeout,
            write_timeout=config.write_timeout,
            max_buffered=_MAX_BUFFERED_ADMIN_BYTES,
        )
        listener = Listener(supervisor.admin_proxy.handle, SYSTEM_CLOCK, limits)
        await listener.listen(admin_sockets)
        opened.push_async_callback(listener.close)

        await supervisor.run(on_ready=lambda: on_ready(url, admin_url))


class _Backoff:
    """The growing pause before a restart, so that a worker in a crash loop can't take the others' CPU."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def reset(self) -> None:
        self._seconds = 0.0

    async def wait(self) -> None:
        await asyncio.sleep(self._seconds)
        self._seconds = min(2 * self._seconds + _BACKOFF_STEP_SECONDS, _MAX_BACKOFF_SECONDS)


class Supervisor:
    """Keeps the config's number of workers running on sockets that are already bound."""

    def __init__(
        self,
        *,
        loaded: Loaded,
        signals: Signals,
        traffic_sockets: Sequence[socket.socket],
        http: aiohttp.ClientSession,
    ) -> None:
        self._loaded = loaded
        """The last config that was good, which a new worker starts with."""
        self._signals = signals
        self._traffic_sockets = traffic_sockets
        self._http = http
        self._workers: list[WorkerProcess] = []
        """The living workers. The admin proxy reads this same list."""
        self.admin_proxy = AdminProxy(self._workers, http)

    async def run(self, *, on_ready: Callable[[], None]) -> None:
        """Runs the workers until a drain is asked for. However it ends, it stops them first."""
        try:
            await self._start_workers()
            if self._signals.drain.is_set():
                return
            with ExitStack() as background:
                for job in self._background_jobs():
                    task = asyncio.create_task(job)
                    background.callback(task.cancel)
                on_ready()
                await self._signals.drain.wait()
        finally:
            await self._stop_workers()

    async def _start_workers(self) -> None:
        """Returns when all the workers serve, or sooner if a drain is asked for."""
        for _ in range(self._loaded.config.workers):
            await self._spawn()
        started = asyncio.gather(*(worker.wait_until_serving() for worker in self._workers))
        interrupted = asyncio.create_task(self._signals.drain.wait())
        await asyncio.wait((started, interrupted), return_when=asyncio.FIRST_COMPLETED)
        interrupted.cancel()
        if not self._signals.drain.is_set() and not all(started.result()):
            raise WorkerError("a worker could not start")

    def _background_jobs(self) -> list[Coroutine[Any, Any, None]]:
        jobs = [self._keep_running(worker) for worker in self._workers]
        jobs.append(self._monitor_workers())
        jobs.append(self._signals.handle_reloads(self._reload))
        jobs.append(watch_config_file(lambda: self._loaded, on_change=self._signals.reload.set))
        return jobs

    async def _spawn(self) -> WorkerProcess:
        worker = await WorkerProcess.spawn(
            loaded=self._loaded, traffic_sockets=self._traffic_sockets, http=self._http
        )
        self._workers.append(worker)
        return worker

    async def _reload(self) -> None:
        """Keeps the file for later workers if it is good, and has each worker read it."""
        # An error is not logged here, since each worker reports what is wrong.
        with suppress(ConfigError):
            self._loaded = await asyncio.to_thread(_load_again_and_check, self._loaded)
        for worker in self._workers:
            if worker.serving:
                worker.reload()

    async def _keep_running(self, worker: WorkerProcess) -> None:
        """Replaces `worker` when it exits, and then each of its replacements."""
        backoff = _Backoff()
        while True:
            began = time.monotonic()
            status = await worker.process.wait()
            self._record_exit(worker, status)
            if time.monotonic() - began < _STABLE_SECONDS:
                await backoff.wait()
            else:
                backoff.reset()
            worker = await self._start_replacement(backoff)

    def _record_exit(self, worker: WorkerProcess, status: int) -> None:
        self._workers.remove(worker)
        self.admin_proxy.note_exit(worker)
        how = f"by signal {-status}" if status < 0 else f"with status {status}"
        log.error("worker %d ended %s, and is being replaced", worker.process.pid, how)

    async def _start_replacement(self, backoff: _Backoff) -> WorkerProcess:
        """Returns a new worker. One that fails to start is killed, and so is replaced in its turn."""
        started_with = self._loaded
        worker = await self._spawn_with_retries(backoff)
        if not await worker.wait_until_serving():
            worker.kill()
        elif self._loaded is not started_with:
            # A reload passed it by while it was starting.
            worker.reload()
        return worker

    async def _spawn_with_retries(self, backoff: _Backoff) -> WorkerProcess:
        while True:
            try:
                return await self._spawn()
            except (OSError, ListenError) as error:
                log.error("a worker can't be started: %s", error)
            await backoff.wait()

    async def _monitor_workers(self) -> None:
        """Scrapes the workers often, so that little is uncounted when one dies, and kills any that hangs."""
        while True:
            began = time.monotonic()
            await self.admin_proxy.take_snapshots()
            scrape_seconds = time.monotonic() - began
            await asyncio.gather(*(_kill_if_hung(worker) for worker in self._workers))
            interval = max(_SCRAPE_INTERVAL_MULTIPLE * scrape_seconds, _MIN_SCRAPE_INTERVAL_SECONDS)
            await asyncio.sleep(min(interval, _MAX_SCRAPE_INTERVAL_SECONDS))

    async def _stop_workers(self) -> None:
        """Stops the workers in three steps, each for any that the last has left: drain, force and kill."""
        self.admin_proxy.start_draining()
        # The port closes when its last holder lets go, which must be a worker that has stopped accepting.
        for listening in self._traffic_sockets:
            listening.close()

        for worker in self._workers:
            worker.drain(use_drain_delay=self._signals.use_drain_delay)
        all_exited = asyncio.gather(*(worker.process.wait() for worker in self._workers))
        forced = asyncio.create_task(self._signals.force_stop.wait())
        drain_seconds = self._loaded.config.drain
        await asyncio.wait((all_exited, forced), timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        forced.cancel()

        for worker in self._workers:
            worker.force_stop()
        await asyncio.wait((all_exited,), timeout=_EXIT_GRACE_SECONDS)

        for worker in self._workers:
            if worker.process.returncode is None:
                log.error("worker %d has not stopped, and is killed", worker.process.pid)
                worker.kill()
        await all_exited


def _load_again_and_check(loaded: Loaded) -> Loaded:
    """Reads the config file again. Raises `ConfigError` if a worker could not start with it."""
    reloaded = loaded.reload()
    Gateway(reloaded)  # Some errors show only when a gateway is built.
    return reloaded


async def _kill_if_hung(worker: WorkerProcess) -> None:
    began = time.monotonic()
    failed = await worker.fails_liveness_probe()
    # A worker that is draining refuses the probe at once, and is left to finish.
    if failed and time.monotonic() - began > _HUNG_SECONDS:
        log.error("worker %d has stopped answering, and is killed", worker.process.pid)
        worker.kill()
