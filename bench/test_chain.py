"""Ten layers, compiled flat and prebound as onions."""

from functools import partial

import pytest

from middleware import Layer, ModelCall, Stack

LAYERS = 10
MOST_RATIO = 0.6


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


def prebound(onion):
    def bind(next):
        return lambda ctx: onion(ctx, next)

    chain = terminal
    for _ in range(LAYERS):
        chain = bind(chain)
    return chain


def same_hooks_in_an_onion(before, after):
    async def onion(ctx, next):
        before(ctx)
        return after(ctx, await next(ctx))

    return onion


async def empty_onion(ctx, next):
    return await next(ctx)


FORMS = {
    "compiled hooks": compiled_hooks,
    "onions with the same hooks": partial(prebound, same_hooks_in_an_onion(Hooks().before, Hooks().after)),
    "onions that do nothing": partial(prebound, empty_onion),
}


def run(chain, ctx):
    """Without an event loop, whose cost would hide the chain's."""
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
    assert benchmark.pedantic(run, (FORMS[form](), ModelCall()), iterations=100, rounds=10_000) == "result"
    fastest[form] = benchmark.stats["min"]


def test_compiled_hooks_cost_less_than_prebound_onions(fastest, capsys):
    ratios = {form: fastest["compiled hooks"] / fastest[form] for form in list(FORMS)[1:]}
    with capsys.disabled():
        for form, ratio in ratios.items():
            print(f"\nTen compiled hook layers cost {ratio:.2f}x ten prebound {form}.", end="")
    assert ratios["onions with the same hooks"] <= MOST_RATIO
