"""The cost of ten layers: compiled flat, and as function middleware that is nested in advance."""

from functools import partial

import pytest

from middleware import Layer, ModelCall, Stack

LAYERS = 10
MAX_RATIO = 0.6


class Hooks(Layer):
    def before(self, ctx):
        pass

    def after(self, ctx, result):
        return result


async def terminal(ctx):
    return "result"


def compiled_hooks():
    stack = Stack()
    for _ in range(LAYERS):
        stack.use(Hooks())
    return stack.run(terminal)


def prebound(middleware):
    """Nests the function in itself once for each layer, with each `next` bound ahead of any call."""

    def bind(next):
        return lambda ctx: middleware(ctx, next)

    chain = terminal
    for _ in range(LAYERS):
        chain = bind(chain)
    return chain


def function_with_hooks(before, after):
    async def middleware(ctx, next):
        before(ctx)
        return after(ctx, await next(ctx))

    return middleware


async def empty_function(ctx, next):
    return await next(ctx)


FORMS = {
    "compiled hooks": compiled_hooks,
    "functions with the same hooks": partial(prebound, function_with_hooks(Hooks().before, Hooks().after)),
    "functions that do nothing": partial(prebound, empty_function),
}


def run(chain, ctx):
    """Runs the chain without an event loop, whose cost would hide the chain's."""
    try:
        chain(ctx).send(None)
    except StopIteration as end:
        return end.value


@pytest.fixture(scope="module")
def fastest():
    """The forms run one after another, so only their best rounds are comparable on a busy machine."""
    return {}


@pytest.mark.parametrize("form", FORMS)
def test_ten_layers(benchmark, fastest, form):
    build = FORMS[form]
    result = benchmark.pedantic(run, (build(), ModelCall()), iterations=100, rounds=10_000)
    assert result == "result"
    fastest[form] = benchmark.stats["min"]


def test_compiled_hooks_cost_less_than_prebound_functions(fastest, capsys):
    compiled = fastest["compiled hooks"]
    ratios = {form: compiled / fastest[form] for form in FORMS if form != "compiled hooks"}
    with capsys.disabled():
        for form, ratio in ratios.items():
            print(f"\nTen compiled hook layers cost {ratio:.2f}x ten prebound {form}.", end="")
    assert ratios["functions with the same hooks"] <= MAX_RATIO
