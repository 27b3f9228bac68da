"""The gateway as a process: its signals, its log and its limits."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import BinaryIO

from gateway.config import ConfigError, Loaded
from gateway.config.load import read, scrub
from gateway.http.sockets import Sockets
from gateway.runtime.gateway import Gateway
from middleware.guardrails import Secrets

_WATCH_SECONDS = 0.5

log = logging.getLogger("scallion")


class _Scrubbing(logging.Formatter):
    """A layer's, a check's or a tool's exception can say anything."""

    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._secrets, self._scanner = secrets, Secrets()

    def format(self, record: logging.LogRecord) -> str:
        return self._scanner.redacted(scrub(self._secrets, super().format(record)))


def log_to_stderr(secrets: Sequence[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Scrubbing(secrets))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(logging.INFO)
    logging.getLogger("mcp").setLevel(logging.CRITICAL)  # its tracebacks quote URLs and what servers sent


class Signals:
    """To stop once the calls in flight have ended, to stop waiting for them, and to reload."""

    def __init__(self) -> None:
        self.drain, self.hurry, self.reload = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.lingers = True
        """Whether to go on accepting while load balancers notice."""

    def stop(self, lingers: bool) -> None:
        self.lingers &= lingers
        self.drain.set()

    @classmethod
    def from_signals(cls) -> "Signals":
        """SIGTERM or SIGINT gives the first, and a second signal the second."""
        loop, signals = asyncio.get_running_loop(), cls()

        def on_signal(number: int) -> None:
            if signals.drain.is_set():
                signals.hurry.set()
            signals.stop(lingers=number == signal.SIGTERM)

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal, number)
        loop.add_signal_handler(signal.SIGHUP, signals.reload.set)
        return signals

    async def reload_with(self, reload: Callable[[], Awaitable[object]]) -> None:
        while await self.reload.wait():
            self.reload.clear()
            await reload()

    async def watch(self, loaded: Loaded) -> None:
        """By content, which also sees a symlink swapped. A file must hold still: it may be half written."""
        taken = seen = loaded.source
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                now = await asyncio.to_thread(read, loaded.path)
            except ConfigError:
                now = b""
            if now == seen != taken:
                taken = now
                self.reload.set()
            seen = now


def raw_stdout() -> BinaryIO:
    """Without a buffer, whose lock a blocked writer would hold while the interpreter exits."""
    return open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)


async def serve(
    gateway: Gateway,
    on_ready: Callable[[], None],
    signals: Signals | None = None,
    sockets: Sockets | None = None,
    watch: bool = False,
) -> None:
    _allow_more_sockets()
    signals = signals or Signals.from_signals()
    async with gateway.running(sockets):
        # What exists now lasts, and a call frees its objects without the collector's help.
        gc.freeze()
        gc.set_threshold(20_000)
        # Once glibc has freed a block this large, it keeps bodies' memory instead of faulting it in anew.
        bytes(16 * 2**20)
        chores = [asyncio.create_task(signals.reload_with(lambda: _reload(gateway)))]
        if watch and gateway.current.loaded.path.is_file():  # and not a pipe
            chores.append(asyncio.create_task(signals.watch(gateway.current.loaded)))
        on_ready()
        await signals.drain.wait()
        log.info("stopping once the calls in flight have ended")
        config = gateway.config
        draining = gateway.drain(min(config.drain_delay, config.drain / 2) if signals.lingers else 0)
        waits = [asyncio.create_task(draining), asyncio.create_task(signals.hurry.wait())]
        await asyncio.wait(waits, timeout=config.drain, return_when=asyncio.FIRST_COMPLETED)
        for task in (*waits, *chores):
            task.cancel()
        await asyncio.wait(chores)


async def _reload(gateway: Gateway) -> None:
    gc.unfreeze()  # or the first generation would never be freed
    gc.collect()
    await gateway.reload()


def _allow_more_sockets() -> None:
    """Each call takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536 if hard < 0 else hard), hard))
