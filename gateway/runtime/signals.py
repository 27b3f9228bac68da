"""What a serving process has been asked to do: drain, stop at once, or reload its config.

The requests come from the operating system's signals, from the config watcher, or from a worker's supervisor.
A request to stop is never taken back, and a later one can only make the stop sooner.
"""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Self


class Signals:
    """The requests, as events for the serving code to wait on."""

    def __init__(self) -> None:
        self.drain = asyncio.Event()
        """Stop once the calls in flight have ended."""
        self.force_stop = asyncio.Event()
        """Stop waiting for the calls in flight, and cut them off."""
        self.reload = asyncio.Event()
        """Read the config again."""
        self.use_drain_delay = True
        """Whether a drain goes on accepting connections for `drain_delay`, while load balancers notice."""

    @classmethod
    def install(cls) -> Self:
        """Returns an instance that this process's signals set, on the running loop.

        SIGTERM drains, SIGINT drains without the delay, and a second of either forces the stop.
        SIGHUP reloads.
        """
        signals = cls()
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, signals._on_stop_signal, number)
        loop.add_signal_handler(signal.SIGHUP, signals.reload.set)
        return signals

    def drain_without_delay(self) -> None:
        self.use_drain_delay = False
        self.drain.set()

    async def handle_reloads(self, reload: Callable[[], Awaitable[object]]) -> None:
        """Awaits `reload` for each request, until cancelled. Requests during a reload cause just one more."""
        while True:
            await self.reload.wait()
            self.reload.clear()
            await reload()

    def _on_stop_signal(self, number: int) -> None:
        if self.drain.is_set():
            self.force_stop.set()
        if number == signal.SIGTERM:
            self.drain.set()
        else:
            self.drain_without_delay()
