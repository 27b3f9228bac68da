import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from middleware.context import Turn
from middleware.events import Event
from middleware.layer import Layer, Next
from middleware.sink import Sink, Tap

_BLOCKED_AT, _MAX_UNHANDLED = 1_000, 100_000
_CLOSING_SECONDS = 10

log = logging.getLogger("scallion.agents")


class EventHandler(Layer):
    """Gives each event of a turn, and of its sub-agents, to `handler(ctx, event)`, in order.

    An async handler runs beside the turn, which waits for it at the end. One that raises is logged.
    """

    name = "event_handler"

    def __init__(self, handler: Callable[[Turn, Event], Any]) -> None:
        self._handler = handler

    async def __call__(self, ctx: Turn, next: Next) -> Any:
        sink, ctx.stream = ctx.sink, True
        tap = ctx.sink = _Handled(
            sink, lambda event: self._handler(ctx, event), iscoroutinefunction(self._handler)
        )
        try:
            return await next(ctx)
        finally:
            ctx.sink = sink
            if tap.task is not None:
                try:
                    await asyncio.wait((tap.task,), timeout=_CLOSING_SECONDS)
                finally:
                    tap.task.cancel()


class _Handled(Tap):
    def __init__(self, inner: Sink, handle: Callable[[Event], Any], is_async: bool) -> None:
        super().__init__(inner)
        self._handle = handle
        self._is_async = is_async
        self._unhandled: deque[Event | Awaitable[Any]] = deque()
        self.task: asyncio.Task[None] | None = None

    @property
    def blocked(self) -> bool:
        return len(self._unhandled) >= _BLOCKED_AT or self.inner.blocked

    async def drain(self) -> None:
        if self.task is not None:
            await asyncio.wait((self.task,))
        await self.inner.drain()

    def write(self, event: Event) -> None:
        super().write(event)
        try:
            later = event if self._is_async else self._handle(event)
        except Exception:
            log.exception("an event handler failed")
            return
        if (self._is_async or isawaitable(later)) and len(self._unhandled) < _MAX_UNHANDLED:
            self._unhandled.append(later)
            if self.task is None or self.task.done():
                self.task = asyncio.create_task(self._handle_in_order())

    async def _handle_in_order(self) -> None:
        while self._unhandled:
            later = self._unhandled.popleft()
            try:
                await (self._handle(later) if isinstance(later, Event) else later)
            except Exception:
                log.exception("an event handler failed")
