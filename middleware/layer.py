"""The layer contract.

A layer is `async (ctx, next) -> result`: the onion form. It has one concern, mutates `ctx` without
replacing it, and calls `next` once, or not at all to answer by itself. One that calls `next` again
must declare `repeats`; what its inside did to the request is then undone after each run.

`Layer` is the same thing cut into hooks, which lets a stack compile it flat. `Layer.__call__` puts the
onion back together and so defines what the hooks mean: the compiler must do exactly as it does.

Easy mistakes:
- A layer serves many calls at once. State of one call goes in the token or in `ctx.state`, not on `self`.
- `after` must return the result, and runs only on success. Clean up in `exit`.
- `exit` also runs on cancellation, where an `await` can be cancelled in turn. Keep it sync.
- When `next` returns, a stream has already left. To see or change its events, use `tap`.
"""

from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from msgspec import Struct

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.sink import Sink

Next = Callable[[Any], Awaitable[Any]]
Middleware = Callable[[Any, Next], Awaitable[Any]]


class Outcome(Struct, frozen=True):
    """How one run of a layer's inside ended. Attempts count from 1."""

    attempt: int
    result: Any = None
    error: Exception | None = None


class Layer:
    """Override any of the hooks; each may be sync or async. They are listed in the order that they run."""

    provides: Sequence[str | type] = ()
    """Context fields, or `ctx.state` types, that this layer fills for those inside it."""
    requires: Sequence[str | type] = ()
    outside_of: Sequence[str] = ()
    """Names of layers that, if they are in the stack, must be inside this one."""
    repeats: bool = False
    """For a subclass that overrides `__call__`. Overriding `again` says so already."""

    # Underscored so as not to collide with a subclass's own attributes.
    _clock: Clock = SYSTEM_CLOCK
    _companion: "Callable[[Sequence[Any]], Layer] | None" = None
    """Given all the layers of a stack that have it, makes one more, to run just inside the last of them."""

    def before(self, ctx: Any) -> Any:
        """Mutate `ctx`, raise, or return a result, which skips the inside and this layer's other hooks."""

    def enter(self, ctx: Any) -> Any:
        """Acquire something. What is returned comes back to `exit` as its token."""

    def tap(self, ctx: Any, sink: Sink) -> Sink | Awaitable[Sink]:
        """Return the sink that the inside writes to."""
        return sink

    def again(self, ctx: Any, outcome: Outcome) -> float | Awaitable[float | None] | None:
        """Return the seconds to wait before running the inside once more, or None to accept the outcome."""
        return None

    def after(self, ctx: Any, result: Any) -> Any:
        """Return the result, or another."""
        return result

    def exit(self, ctx: Any, token: Any, error: BaseException | None) -> Awaitable[None] | None:
        """Release what `enter` acquired, however the call ended. Raising replaces the outcome."""
        return None

    async def __call__(self, ctx: Any, next: Next) -> Any:
        result = await _call(self.before, ctx)
        if result is not None:
            return result
        token = await _call(self.enter, ctx)
        try:
            result = await _call(self.after, ctx, await _run_tapped(self, ctx, next))
        except BaseException as error:
            await _call(self.exit, ctx, token, error)
            raise
        await _call(self.exit, ctx, token, None)
        return result


async def _run_tapped(layer: Layer, ctx: Any, next: Next) -> Any:
    if not overrides(layer, "tap"):
        return await _run_repeated(layer, ctx, next)
    sink = ctx.sink
    ctx.sink = await _call(layer.tap, ctx, sink)
    try:
        return await _run_repeated(layer, ctx, next)
    finally:
        ctx.sink = sink


async def _run_repeated(layer: Layer, ctx: Any, next: Next) -> Any:
    if not overrides(layer, "again"):
        return await next(ctx)
    attempt = 0
    while True:
        attempt += 1
        try:
            result = await undoing_edits(next)(ctx)
        except Exception as error:
            delay = await _call(layer.again, ctx, Outcome(attempt, None, error))
            if delay is None:
                raise
        else:
            delay = await _call(layer.again, ctx, Outcome(attempt, result))
            if delay is None:
                return result
        await layer._clock.sleep(delay)


async def _call(hook: Callable[..., Any], *arguments: Any) -> Any:
    return await hook(*arguments) if iscoroutinefunction(hook) else hook(*arguments)


async def call_hook(function: Callable[..., Any], *arguments: Any) -> Any:
    """A user's function, sync or async."""
    result = function(*arguments)
    return await result if isawaitable(result) else result


def undoing_edits(next: Next) -> Next:
    async def attempt(ctx: Any) -> Any:
        saved = ctx.checkpoint()
        try:
            return await next(ctx)
        finally:
            ctx.restore(saved)

    return attempt


def overrides(layer: Layer, hook: str) -> bool:
    return getattr(getattr(layer, hook), "__func__", None) is not getattr(Layer, hook)


def name_of(layer: object) -> str:
    name = getattr(layer, "name", None)
    return name if isinstance(name, str) else getattr(layer, "__name__", type(layer).__name__)
