"""The gateway as a process: its signals, its log and its limits."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress

from gateway.app import Gateway

log = logging.getLogger("scallion")


class _Scrubbing(logging.Formatter):
    """A layer's exception can say anything."""

    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text


def log_to_stderr(secrets: Sequence[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Scrubbing(secrets))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    log.setLevel(logging.INFO)


async def serve(gateway: Gateway, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or SIGINT, and then until drained. A second signal stops the wait."""
    _allow_more_sockets()
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, log.warning, "SIGHUP ignored: restart to apply a changed config")
    async with gateway.running():
        # What exists now lasts for good, and a call frees its objects without the collector's help.
        gc.freeze()
        gc.set_threshold(20_000)
        # Once glibc has freed a block this large, it keeps bodies' memory instead of faulting it in anew.
        bytes(16 * 2**20)
        on_ready()
        await stop.wait()
        stop.clear()
        log.info("stopping once the calls in flight have ended")
        waits = [asyncio.create_task(gateway.drain()), asyncio.create_task(stop.wait())]
        await asyncio.wait(waits, timeout=gateway.config.drain, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()


def _allow_more_sockets() -> None:
    """Each call takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536 if hard < 0 else hard), hard))
