"""The compiled chain does exactly what `Layer.__call__`, the reference, does."""

import asyncio
import random
import traceback
from functools import partial

import pytest

from middleware import Layer, ModelCall, Stack, Tap
from middleware.layer import undoing_edits
from middleware.testing import FakeClock

HOOKS = ("before", "enter", "tap", "again", "after", "exit")
STYLES = ("absent", "sync", "async")


class Injected(Exception):
    pass


class Run:
    """Notes every step, and fails at one of them."""

    def __init__(self, fail_at=None, how=None):
        self.trace, self.fail_at, self.how = [], fail_at, how

    def step(self, *what):
        self.trace.append(what)
        if len(self.trace) - 1 == self.fail_at:
            if self.how == "error":
                raise Injected(self.fail_at)
            if self.how == "cancel here":
                raise asyncio.CancelledError
            asyncio.current_task().cancel()  # lands on the next await that really waits


class Marking(Tap):
    def __init__(self, inner, run, number):
        super().__init__(inner)
        self.run, self.number = run, number

    def write(self, event):
        self.run.step("write", self.number, event)
        super().write(event + 1)


def hook_layer(number, styles, answers, repeats):
    def before(ctx):
        ctx.run.step("before", number, ctx.model)
        ctx.model += f"+{number}"
        return f"early {number}" if answers else None

    def enter(ctx):
        ctx.run.step("enter", number)
        return f"token {number}"

    def tap(ctx, sink):
        ctx.run.step("tap", number, type(sink).__name__)
        return Marking(sink, ctx.run, number)

    def again(ctx, outcome):
        ctx.run.step("again", number, ctx.model, outcome.attempt, outcome.result, repr(outcome.error))
        return 0.5 if outcome.attempt == 1 and (repeats or outcome.error) else None

    def after(ctx, result):
        ctx.run.step("after", number, result, getattr(ctx.sink, "number", None))
        return f"{result}>{number}"

    def exit(ctx, token, error):
        ctx.run.step("exit", number, token, repr(error), getattr(ctx.sink, "number", None))

    def method(hook, style):
        async def waiting(self, *arguments):
            await asyncio.sleep(0)
            return hook(*arguments)

        return waiting if style == "async" else lambda self, *arguments: hook(*arguments)

    hooks = zip((before, enter, tap, again, after, exit), styles, strict=True)
    methods = {hook.__name__: method(hook, style) for hook, style in hooks if style != "absent"}
    return type("Random", (Layer,), methods | {"_clock": FakeClock()})()


def function_layer(number, repeats):
    async def layer(ctx, next):
        ctx.run.step("in", number, ctx.model)
        try:
            if repeats:
                await next(ctx)
            return f"{await next(ctx)}){number}"
        finally:
            ctx.run.step("out", number)

    layer.repeats = repeats
    return layer


def random_layers(chance, count):
    # Few layers may repeat, since each doubles the run.
    repeating = chance.sample(range(count), min(count, 2))
    function_share = chance.choice((0, 0.2))
    absent = chance.choice((0.2, 2, 6))
    layers = []
    for number in range(count):
        repeats = number in repeating and chance.random() < 0.4
        styles = chance.choices(STYLES, (absent, 1, 0.3), k=len(HOOKS))
        styles[HOOKS.index("again")] = chance.choice(STYLES[1:]) if number in repeating else "absent"
        answers = chance.random() < 0.2 / count
        is_function = chance.random() < function_share
        layers.append(
            function_layer(number, repeats) if is_function else hook_layer(number, styles, answers, repeats)
        )
    return layers


class Traced(ModelCall, kw_only=True):
    run: Run


async def terminal(ctx):
    ctx.run.step("terminal", ctx.model)
    await asyncio.sleep(0)
    ctx.sink.write(0)
    return "result"


def reference(layers):
    chain = terminal
    for layer in reversed(layers):
        chain = partial(layer, next=undoing_edits(chain) if layer.repeats else chain)
    return chain


def compiled(layers):
    stack = Stack()
    for layer in layers:
        stack.use(layer)
    return stack.run(terminal)


async def trace_of(chain, *failure):
    ctx = Traced(run=Run(*failure))
    sink = ctx.sink
    (outcome,) = await asyncio.gather(chain(ctx), return_exceptions=True)
    return [*ctx.run.trace, repr(outcome), ctx.model, ctx.sink is sink]


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1, 2, 3, 5, 8, 13, 21, 34, 50])
async def test_same_trace_with_an_error_or_a_cancellation_at_every_hook(count):
    for seed in range(40 if count < 10 else 3):
        layers = random_layers(random.Random(f"{count} {seed}"), count)
        flat = compiled(layers)
        nested = reference(layers)
        clean = await trace_of(nested)
        assert await trace_of(flat) == clean
        for step in range(len(clean) - 3):
            for how in ("error", "cancel here", "cancel the task"):
                assert await trace_of(flat, step, how) == await trace_of(nested, step, how), (seed, step, how)


@pytest.mark.parametrize("present", [HOOKS, ("before",), ("exit",), ("again",), ("tap", "before")])
async def test_stacks_too_deep_for_one_function_still_compile(present):
    styles = ["sync" if hook in present else "absent" for hook in HOOKS]
    layers = [hook_layer(number, styles, False, False) for number in range(120)]
    assert await trace_of(compiled(layers)) == await trace_of(reference(layers))


def test_the_source_has_only_overridden_hooks_and_no_outside_text():
    class Audit(Layer):
        name = "audit\nimport os"

        def before(self, ctx): ...

        async def after(self, ctx, result): ...

    assert Stack().use(Layer()).use(Audit()).source() == (
        "async def chain(ctx):\n"
        "    result = auditimportos_1_before(ctx)\n"
        "    if result is None:\n"
        "        result = await terminal(ctx)\n"
        "        result = await auditimportos_1_after(ctx, result)\n"
        "    return result\n"
    )


async def test_a_traceback_shows_the_compiled_line():
    with pytest.raises(Injected) as caught:
        await Stack().run(terminal)(Traced(run=Run(0, "error")))
    assert "result = await terminal(ctx)" in "".join(traceback.format_tb(caught.tb))
