"""The gateway as a process: its signals, its log and its limits."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import BinaryIO

from gateway.app import Gateway
from gateway.config.load import scrub
from gateway.http.sockets import Sockets
from middleware.guardrails import Secrets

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
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    log.setLevel(logging.INFO)
    logging.getLogger("mcp").setLevel(logging.CRITICAL)  # its tracebacks quote URLs and what servers sent


class Orders:
    """To stop once the calls in flight have ended, and to stop waiting for them."""

    def __init__(self) -> None:
        self.drain, self.hurry = asyncio.Event(), asyncio.Event()

    @classmethod
    def from_signals(cls) -> "Orders":
        """SIGTERM or SIGINT gives the first, and a second signal the second."""
        loop, orders = asyncio.get_running_loop(), cls()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(
                number, lambda: (orders.hurry if orders.drain.is_set() else orders.drain).set()
            )
        loop.add_signal_handler(
            signal.SIGHUP, log.warning, "SIGHUP ignored: restart to apply a changed config"
        )
        return orders


def raw_stdout() -> BinaryIO:
    """Without a buffer, whose lock a blocked writer would hold while the interpreter exits."""
    return open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)


async def serve(
    gateway: Gateway,
    on_ready: Callable[[], None],
    orders: Orders | None = None,
    sockets: Sockets | None = None,
) -> None:
    _allow_more_sockets()
    orders = orders or Orders.from_signals()
    async with gateway.running(sockets):
        # What exists now lasts for good, and a call frees its objects without the collector's help.
        gc.freeze()
        gc.set_threshold(20_000)
        # Once glibc has freed a block this large, it keeps bodies' memory instead of faulting it in anew.
        bytes(16 * 2**20)
        on_ready()
        await orders.drain.wait()
        log.info("stopping once the calls in flight have ended")
        waits = [asyncio.create_task(gateway.drain()), asyncio.create_task(orders.hurry.wait())]
        await asyncio.wait(waits, timeout=gateway.config.drain, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()


def _allow_more_sockets() -> None:
    """Each call takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536 if hard < 0 else hard), hard))
