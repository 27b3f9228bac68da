"""Ten layers that each do nothing before and after the call, in each form."""

import pytest

from middleware import Layer, ModelCall, Stack

LAYERS = 10
MOST_RATIO = 0.6


class Hooks(Layer):
    def before(self, ctx):
        pass

    def after(self, ctx, result):
        return result


async def onion(ctx, next):
    return await next(ctx)


async def terminal(ctx):
    return "result"


def compiled():
    stack = Stack()
    for _ in range(LAYERS):
        stack.use(Hooks())
    return stack.run(terminal)


def prebound():
    def bind(layer, next):
        return lambda ctx: layer(ctx, next)

    chain = terminal
    for _ in range(LAYERS):
        chain = bind(onion, chain)
    return chain


def run(chain, ctx):
    """Without an event loop, whose cost would hide the chain's."""
    try:
        chain(ctx).send(None)
    except StopIteration as end:
        return end.value


@pytest.fixture(scope="module")
def medians():
    return {}


@pytest.mark.parametrize("form", [compiled, prebound])
def test_ten_layers(benchmark, medians, form):
    assert (
        benchmark.pedantic(run, (form(), ModelCall()), iterations=1000, rounds=500, warmup_rounds=50)
        == "result"
    )
    medians[form] = benchmark.stats["median"]


def test_hooks_cost_less_than_prebound_onions(medians, capsys):
    ratio = medians[compiled] / medians[prebound]
    with capsys.disabled():
        print(f"\nTen compiled hook layers cost {ratio:.2f}x ten prebound onion layers.")
    assert ratio <= MOST_RATIO
