"""The layer contract.

A layer is `async (ctx, next) -> result`, which is called function middleware. It has one concern, mutates
`ctx` without replacing it, and calls `next` once, or not at all to answer by itself. One that calls `next`
again must declare `repeats`; what the inner layers did to the request is then undone after each run.

`Layer` is the same thing cut into hooks, which lets a stack compile it flat. `Layer.__call__` puts the
function back together and so defines what the hooks mean: the compiler must do exactly as it does.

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
"""The rest of a chain: the inner layers and the terminal."""
Middleware = Callable[[Any, Next], Awaitable[Any]]
"""A layer in either form: a `Layer`, or an async function of `(ctx, next)`."""
CompanionFactory = Callable[[Sequence[Any]], "Layer"]
"""Given all the layers of a stack that share this factory, makes one layer to run just inside the last."""


class Outcome(Struct, frozen=True):
    """How one run of the inner layers ended, as `Layer.again` is told.

    Attributes:
        attempt: The number of the run, from 1.
        result: What it returned, or None if it raised.
        error: What it raised, or None if it returned.
    """

    attempt: int
    result: Any = None
    error: Exception | None = None


class Layer:
    """A layer that is written as hooks. Subclass it, and override only the hooks that you need.

    The hooks are listed in the order that they run. Each may be sync, which is faster, or async. `ctx` is a
    `ModelCall`, a `ToolCall` or a `Turn`, depending on the stack that the layer is in.

        class Stopwatch(Layer):
            def enter(self, ctx):
                return time.monotonic()

            def exit(self, ctx, token, error):
                print(ctx.model, "took", time.monotonic() - token)

        chain = Stack().use(Stopwatch()).run(terminal)

    One instance serves many calls at once, so keep a call's state in the token or in `ctx.state`. A layer's
    name, in errors and in `outside_of`, is its `name` attribute if it has one, and otherwise its class's.
    """

    provides: Sequence[str | type] = ()
    """Context fields, or `ctx.state` types, that this layer fills for those inside it."""
    requires: Sequence[str | type] = ()
    """Context fields, or `ctx.state` types, that a layer outside this one must provide."""
    outside_of: Sequence[str] = ()
    """Names of layers that, if they are in the stack, must be inside this one."""
    repeats: bool = False
    """Set it if you override `__call__` and call `next` more than once. Overriding `again` implies it."""

    # Built-in layers set these. They are underscored so as not to collide with a subclass's own attributes.
    _clock: Clock = SYSTEM_CLOCK
    _companion: CompanionFactory | None = None
    """Given all of a stack's layers that have it, it makes one more, to run just inside the last of them."""

    def before(self, ctx: Any) -> Any:
        """Mutate `ctx`, raise a `Refusal`, or answer the call.

        Returning anything but None makes that the result, and skips the inner layers and this layer's
        other hooks.
        """

    def enter(self, ctx: Any) -> Any:
        """Acquire something for this call. What is returned comes back to `exit` as its token.

        If this raises, `exit` does not run.
        """

    def tap(self, ctx: Any, sink: Sink) -> Sink | Awaitable[Sink]:
        """Return the sink that the inner layers write a stream to, usually a `Tap` around `sink`."""
        return sink

    def again(self, ctx: Any, outcome: Outcome) -> float | Awaitable[float | None] | None:
        """Return the seconds to wait before running the inner layers again, or None to accept the outcome.

        Their edits to the request have been undone by now. Don't repeat once `ctx.sink.started`.
        """
        return None

    def after(self, ctx: Any, result: Any) -> Any:
        """Return the result, or another in its place. This runs only on success."""
        return result

    def exit(self, ctx: Any, token: Any, error: BaseException | None) -> Awaitable[None] | None:
        """Release what `enter` acquired, however the call ended.

        `error` is None on success, and may be a cancellation. Raising replaces the call's outcome.
        """
        return None

    async def __call__(self, ctx: Any, next: Next) -> Any:
        """Run the hooks around `next`. A subclass that overrides this is run as function middleware."""
        result = await _call(self.before, ctx)
        if result is not None:
            return result
        token = await _call(self.enter, ctx)
        try:
            result = await _run_tapped(self, ctx, next)
            result = await _call(self.after, ctx, result)
        except BaseException as error:
            await _call(self.exit, ctx, token, error)
            raise
        await _call(self.exit, ctx, token, None)
        return result


async def _run_tapped(layer: Layer, ctx: Any, next: Next) -> Any:
    """Run the inner layers with the sink that `tap` returns."""
    if not overrides(layer, "tap"):
        return await _run_repeated(layer, ctx, next)
    sink = ctx.sink
    ctx.sink = await _call(layer.tap, ctx, sink)
    try:
        return await _run_repeated(layer, ctx, next)
    finally:
        ctx.sink = sink


async def _run_repeated(layer: Layer, ctx: Any, next: Next) -> Any:
    """Run the inner layers until `again` accepts their outcome."""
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
        await clock_of(layer).sleep(delay)


async def _call(hook: Callable[..., Any], *arguments: Any) -> Any:
    """Call a hook. As in compiled code, only an `async def` is awaited, so a token may be a future."""
    if iscoroutinefunction(hook):
        return await hook(*arguments)
    return hook(*arguments)


async def call_hook(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, and await its result if that is awaitable."""
    result = function(*arguments)
    if isawaitable(result):
        return await result
    return result


def undoing_edits(next: Next) -> Next:
    """Wrap `next` so that its edits to the request are undone when it ends, and a repeat starts afresh."""

    async def attempt(ctx: Any) -> Any:
        saved = ctx.checkpoint()
        try:
            return await next(ctx)
        finally:
            ctx.restore(saved)

    return attempt


def overrides(layer: Layer, hook: str) -> bool:
    """Whether the layer has its own version of the named hook, on its class or on itself."""
    method = getattr(layer, hook)
    return getattr(method, "__func__", None) is not getattr(Layer, hook)


def name_of(layer: object) -> str:
    """A layer's `name` attribute, or else the name of its function or class."""
    name = getattr(layer, "name", None)
    if isinstance(name, str):
        return name
    return getattr(layer, "__name__", type(layer).__name__)


def clock_of(layer: Layer) -> Clock:
    """The clock that times the waits that the layer's `again` asks for."""
    return layer._clock


def companion_factory_of(layer: Middleware) -> CompanionFactory | None:
    """What makes the layer's companion, if it has one. The limit layers share one, which admits the call."""
    return getattr(layer, "_companion", None)
