import asyncio
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from middleware.clock import SECOND, SYSTEM_CLOCK, Clock
from middleware.context import Context, ModelCall, ToolCall
from middleware.errors import UpstreamError
from middleware.layer import Layer, Next
from middleware.layers.cache.entry import Entry, pack, unpack
from middleware.layers.cache.flight import Allowance, Flight, copy_of
from middleware.layers.cache.key import ANYTHING, Keys, wishes_of
from middleware.layers.timeout import TIMED_OUT
from middleware.patterns import matches_any
from middleware.reply import Reply
from middleware.store.cache import Entries, MemoryCache
from middleware.units import parse_positive_duration, parse_size

_MOST_FLIGHTS_JOINED = 2
"""If those fail for reasons of their leaders' own, a call goes by itself."""


class Cache(Layer):
    """Answers a model call, or a tool call that is `cacheable`, with the result of an equal one.

    Equal calls in flight become one. It runs in a task of its own, with the context of the first caller,
    who pays for it. If that caller leaves while others wait, its chain unwinds once the call has ended.
    """

    name = "cache"

    def __init__(
        self,
        entries: Entries | None = None,
        *,
        ttl: str | float = "5m",
        models: Iterable[str] = (),
        shared: bool = False,
        max_entry: str | int = "8MiB",
        ignore_headers: Iterable[str] = (),
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        if isinstance(models, str) or isinstance(ignore_headers, str):
            raise ValueError("`models` and `ignore_headers` are lists of names")
        self._entries = MemoryCache() if entries is None else entries
        self._ttl = parse_positive_duration(ttl)
        self._models = tuple(models)
        self._keys = Keys(shared, ignore_headers)
        self._max_entry = parse_size(max_entry)
        self._clock = clock
        self._flights: dict[str, Flight] = {}
        self._allowance = Allowance(self._entries.size)

    async def __call__(self, ctx: Any, next: Next) -> Any:
        key, wishes = None, ANYTHING
        if isinstance(ctx, ModelCall):
            ctx.follow_edits()
            if not self._models or matches_any(self._models, ctx.model):
                ctx.cache, wishes = "miss", wishes_of(ctx.headers)
                key = self._keys.of_model_call(ctx) if wishes.write else None
        elif isinstance(ctx, ToolCall) and ctx.cacheable:
            ctx.cache, key = "miss", self._keys.of_tool_call(ctx)
        if key is None:
            return await next(ctx)

        for _ in range(_MOST_FLIGHTS_JOINED if wishes.read else 0):
            if self._flight_of(key) is None and (entry := await self._look_up(key, wishes.max_age)):
                return await self._replay(ctx, entry)
            if (flight := self._flight_of(key)) is None:
                break
            ctx.cache, joined_at = "coalesced", self._clock.now()
            await flight.ride(ctx.sink)
            if _holds_for_all(flight):
                return _result_for_another(ctx, flight)
            if isinstance(ctx, ModelCall):
                ctx.waited_ns += self._clock.now() - joined_at  # it counts towards a limit's `wait`
            ctx.cache = "miss"
        return await self._lead(ctx, next, key)

    def _flight_of(self, key: str) -> Flight | None:
        flight = self._flights.get(key)
        return flight if flight is not None and flight.joinable else None

    async def _look_up(self, key: str, max_age: float) -> Entry | None:
        if (packed := await self._entries.get(key)) is None or (entry := unpack(packed)) is None:
            return None
        return entry if self._clock.wall() - entry.stored_at < min(self._ttl, max_age) * SECOND else None

    async def _replay(self, ctx: Context, entry: Entry) -> Any:
        ctx.cache, ctx.saved, sink = "hit", (entry.tokens, entry.cost), ctx.sink
        if entry.events is not None:
            if entry.head is not None:
                sink.start(entry.head.thaw())
            for event in entry.events[:-1]:
                sink.write(event)
                if sink.blocked:
                    await sink.drain()
            sink.closing()
            for event in entry.events[-1:]:
                sink.write(event)
            sink.end()
        return entry.result.thaw()

    async def _lead(self, ctx: Context, next: Next, key: str) -> Any:
        sink = ctx.sink
        flight = self._flights[key] = ctx.sink = Flight(ctx, self._max_entry, self._allowance)
        flight.launch(asyncio.create_task(self._fly(ctx, next, key, flight)))
        try:
            await flight.ride(sink)
            result = flight.task.result()
            return copy_of(result) if isinstance(result, Reply) else result
        except asyncio.CancelledError as cancelled:
            if cancelled.args == (TIMED_OUT,):
                flight.abandon(TIMED_OUT)
            raise
        finally:
            # The inside still uses this context, and the layers outside must see what it is charged.
            while not flight.task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait((flight.task,))
            if self._flights.get(key) is flight:
                del self._flights[key]
            ctx.sink = sink

    async def _fly(self, ctx: Any, next: Next, key: str, flight: Flight) -> Any:
        tokens_before, cost_before = _spent(ctx)
        result = await next(ctx)
        tokens, cost = _spent(ctx)
        flight.tokens, flight.cost = tokens - tokens_before, cost - cost_before
        went_well = not isinstance(result, Reply) or result.status == 200
        if went_well and ctx.reusable and flight.events is not None and flight.ended == flight.started:
            events = flight.events if flight.started else None
            flight.packed = pack(self._clock.wall(), result, flight.head, events, flight.tokens, flight.cost)
        if flight.packed is not None and len(flight.packed) <= self._max_entry:
            keep = partial(self._entries.put, key, flight.packed, self._ttl)
            if isinstance(ctx, ModelCall) and ctx.once_vetted is not None:
                ctx.once_vetted.append(keep)
            else:
                await keep()
        return result


def _spent(ctx: Context) -> tuple[int, int]:
    return (
        (ctx.usage.prompt_tokens + ctx.usage.output_tokens, ctx.cost)
        if isinstance(ctx, ModelCall)
        else (0, 0)
    )


def _holds_for_all(flight: Flight) -> bool:
    """A refusal may be for the leader's own limits, and a reply for it alone. If so, each asks anew."""
    if flight.started:
        return flight.shared
    task = flight.task
    return (
        flight.leader.reusable and not task.cancelled() and isinstance(task.exception(), UpstreamError | None)
    )


def _result_for_another(ctx: Context, flight: Flight) -> Any:
    if flight.task.cancelled():
        raise UpstreamError("The equal call that this one had joined was cut off.", retryable=False)
    result = flight.task.result()
    ctx.saved = flight.tokens, flight.cost
    if isinstance(result, Reply):
        return copy_of(result)
    entry = flight.packed and unpack(flight.packed)
    return entry.result.thaw() if entry else deepcopy(result)
