"""The contract as a user of the library meets it."""

import subprocess
import sys
from dataclasses import dataclass

import pytest

from middleware import Answer, Layer, ModelCall, Request, Stack, StackError, Tap, ToolCall, Turn
from middleware.layers import Budget, RateLimit, Retry
from middleware.store import EmbeddedStore
from middleware.testing import Lint, LintError, ScriptedModel


@pytest.mark.parametrize("kind", [Turn, ModelCall, ToolCall])
async def test_both_forms_work_in_every_scope(kind):
    @dataclass
    class Seen:
        team: str = ""

    async def shout(ctx, next):
        return (await next(ctx)).upper()

    class Audit(Layer):
        def before(self, ctx):
            ctx.state(Seen).team = ctx.team

        def after(self, ctx, result):
            return f"{result} for {ctx.state(Seen).team}"

    async def terminal(ctx):
        return ctx.model

    chain = Stack().use(Lint()).use(shout).use(Audit()).run(terminal)
    assert await chain(kind(team="search", model="fast")) == "FAST FOR SEARCH"
    with pytest.raises(AttributeError):
        kind().made_up = 1


class Twice(Layer):
    def again(self, ctx, outcome):
        return 0 if outcome.attempt == 1 else None


async def twice(ctx, next):
    await next(ctx)
    return await next(ctx)


twice.repeats = True


@pytest.mark.parametrize("repeater", [Twice(), twice])
@pytest.mark.parametrize("lint", [Lint(), Layer()])
async def test_a_repeat_does_not_redo_inner_edits(repeater, lint):
    seen = []

    class Edit(Layer):
        def before(self, ctx):
            if isinstance(ctx, ToolCall):
                ctx.arguments["tags"].append("x")
            else:
                ctx.request = ctx.request.replace(system=ctx.request.get("system") + "!")
                ctx.headers.add("x-tag", "x")

    async def terminal(ctx):
        tool = isinstance(ctx, ToolCall)
        seen.append(ctx.arguments["tags"] if tool else (ctx.request.body, ctx.headers.getall("x-tag")))

    chain = Stack().use(lint).use(repeater).use(Edit()).run(terminal)
    await chain(ModelCall(request=Request(b'{"system": "Hi"}')))
    await chain(ToolCall(arguments={"tags": []}))
    assert seen == [(b'{"system": "Hi!"}', ["x"])] * 2 + [["x"]] * 2


async def second_next(ctx, next):
    await next(ctx)
    return await next(ctx)


async def replaces_ctx(ctx, next):
    return await next(ModelCall())


async def writes_late(ctx, next):
    result = await next(ctx)
    ctx.sink.write("late")
    return result


class Trailer(Layer):
    class Late(Tap):
        def end(self):
            super().end()
            self.inner.write("late")

    def tap(self, ctx, sink):
        return self.Late(sink)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (second_next, "`second_next` called next a second time"),
        (replaces_ctx, "`replaces_ctx` replaced ctx"),
        (writes_late, "`writes_late`.* wrote after the end"),
        (Trailer(), "`Trailer`.* wrote after the end"),
    ],
)
async def test_lint_names_the_layer_wherever_it_stands(layer, message):
    for stack in (Stack().use(Lint()).use(layer), Stack().use(layer).use(Lint())):
        with pytest.raises(LintError, match=message):
            await stack.run(ScriptedModel())(ModelCall(stream=True))


async def test_lint_catches_a_write_after_the_call_has_returned():
    sinks = []

    async def terminal(ctx):
        sinks.append(ctx.sink)

    await Stack().use(Lint()).run(terminal)(ModelCall())
    with pytest.raises(LintError, match="wrote after the end"):
        sinks[0].write("late")


class Retrieve(Layer):
    provides = ("passages",)


class Rerank(Layer):
    requires = ("passages", "team")


async def test_a_wrong_order_fails_before_any_call_naming_both_layers():
    model, store = ScriptedModel(), EmbeddedStore()
    assert await Stack().use(Retrieve()).use(Rerank()).run(model)(ModelCall()) == Answer("ok")
    for layers, message in [
        ((Rerank(), Retrieve()), "`Rerank` requires `passages`, which `Retrieve` provides"),
        ((Rerank(),), "`Rerank` requires `passages`, which no layer"),
        ((Retry(), Budget(store, [])), "`budget` must be outside `retry`"),
        (
            (RateLimit(store, []), Budget(EmbeddedStore(), [])),
            "`rate_limit` and `budget` must share one store",
        ),
    ]:
        stack = Stack()
        for layer in layers:
            stack.use(layer)
        with pytest.raises(StackError, match=message):
            stack.run(model)


def test_a_class_is_not_a_layer():
    with pytest.raises(TypeError, match=r"write Retrieve\(\)"):
        Stack().use(Retrieve)


def test_the_library_loads_no_server():
    code = (
        "import sys, middleware.layers, middleware.testing; print({'gateway', 'aiohttp'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
