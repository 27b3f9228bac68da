"""The built-in layers without a server, under Lint."""

import asyncio
import random
from functools import partial

import pytest
from prometheus_client import CollectorRegistry

from middleware import Answer, ModelCall, Price, Refusal, Rule, Sink, Stack, ToolCall, UpstreamError, Usage
from middleware.layers import Budget, Cache, Metrics, RateLimit, Retry, Timeout
from middleware.limits import counter_set, counters
from middleware.store import EmbeddedStore
from middleware.testing import Lint, ScriptedModel

DOWN = UpstreamError("down")


def chain_of(terminal, *layers):
    stack = Stack().use(Lint())
    for layer in layers:
        stack.use(layer)
    return stack.run(terminal)


async def hang(ctx):
    await asyncio.Event().wait()


async def test_the_whole_default_stack_runs_alone(clock):
    store, registry = EmbeddedStore(clock=clock), CollectorRegistry()
    chain = chain_of(
        ScriptedModel(DOWN, "all is well"),
        Metrics(registry, clock=clock),
        RateLimit(store, [Rule(requests="2/hour")]),
        Budget(store, [Rule(team="a", usd="0.03/day")]),
        Retry(clock=clock),
        Timeout(clock=clock),
    )

    def call(team):
        return ModelCall(
            team=team, model="m", stream=True, price=Price(input=1000, output=1000), output_cap=20
        )

    assert await chain(call("a")) == Answer("all is well")
    with pytest.raises(Refusal, match="team:a:usd/day"):
        await chain(call("a"))
    await chain(call("b"))
    with pytest.raises(Refusal, match="org:requests/hour"):
        await chain(call("b"))
    assert (
        registry.get_sample_value("gateway_cost_usd_total", {"team": "a", "model": "m", "provider": ""})
        == 0.03
    )


@pytest.mark.parametrize(
    ("layer", "rule", "cause"),
    [
        (RateLimit, {"usd": "1/day"}, "belong in a budget"),
        (Budget, {"requests": "1/day"}, "belong in a rate limit"),
        (Budget, {"tokens": "1/min"}, "per day, week or month"),
        (RateLimit, {}, "limits nothing"),
        (RateLimit, {"key": "k", "concurrency": 1}, "needs its team"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(layer, rule, cause):
    with pytest.raises(ValueError, match=cause):
        layer(EmbeddedStore(), [Rule(**rule)])


@pytest.mark.parametrize("seed", range(20))
async def test_a_bucket_stands_as_if_each_call_had_taken_what_it_used(clock, seed):
    """The model: a bucket of 1,000 that refills at 1,000 a second, replayed from the start."""
    chance, takes, running, now = random.Random(seed), [], [], 0

    def debt():
        level, last = 0, 0
        for at, amount in takes:
            level, last = max(level - (at - last), 0) + amount, at
        return max(level - (now - last), 0)

    async def terminal(ctx):
        running.append((finish := asyncio.Future(), asyncio.current_task(), take := [now, ctx.input_tokens]))
        takes.append(take)
        ctx.charge(Usage(await finish))

    chain = chain_of(terminal, RateLimit(EmbeddedStore(clock=clock), [Rule(tokens="1000/s")]))
    for _ in range(300):
        action = chance.random()
        if action < 0.3:
            milliseconds = chance.choice((1, 30, 200, 900))
            now += milliseconds
            clock.advance(milliseconds / 1000)
        elif action < 0.6 and running:
            finish, task, take = running.pop(chance.randrange(len(running)))
            used = chance.choice((0, take[1] // 2, take[1] + 50))
            finish.set_result(used)
            await task
            takes += [[now, used - take[1]]] if used > take[1] else []
            take[1] = min(used, take[1])
        else:
            size = chance.choice((10, 200, 600, 1500))
            fits = debt() == 0 or debt() + size <= 1000
            task = asyncio.create_task(chain(ModelCall(input_tokens=size, output_cap=0)))
            await asyncio.sleep(0)
            assert fits == (not task.done())
            assert fits or task.exception().code == "rate_limit_exceeded"
    for _, task, _ in running:
        task.cancel()


async def test_a_busy_bucket_stays_bounded_and_exact(clock, monkeypatch):
    monkeypatch.setattr(counters.TokenBucket, "_MAX_DEBTS", 8)
    limit = RateLimit(store := EmbeddedStore(clock=clock), [Rule(tokens="3000/day")])
    chain = chain_of(ScriptedModel(), limit)
    for _ in range(100):
        await chain(ModelCall(input_tokens=10, output_cap=20))
    with pytest.raises(Refusal):
        await chain(ModelCall(input_tokens=1, output_cap=0))
    assert len(store.ledger.counters(limit.limits.all)[0].debts) <= 8


async def test_beyond_the_cap_the_session_seen_longest_ago_is_forgotten(clock, monkeypatch):
    monkeypatch.setattr(counter_set, "MAX_SESSIONS", 2)
    chain = chain_of(
        ScriptedModel(), RateLimit(EmbeddedStore(clock=clock), [Rule(requests="1/day", per="session")])
    )
    results = await asyncio.gather(
        *(chain(ModelCall(session=name)) for name in "abacab"), return_exceptions=True
    )
    assert [isinstance(each, Refusal) for each in results] == [False, False, True, False, True, False]


async def test_one_teams_sessions_do_not_push_out_anothers(clock, monkeypatch):
    monkeypatch.setattr(counter_set, "MAX_SESSIONS", 2)
    limit = RateLimit(EmbeddedStore(clock=clock), [Rule(requests="1/day", per="session")])
    chain = chain_of(ScriptedModel(), limit)
    await chain(ModelCall(team="quiet", session="s"))
    for number in range(5):
        await chain(ModelCall(team="heavy", session=str(number)))
    with pytest.raises(Refusal):
        await chain(ModelCall(team="quiet", session="s"))


async def test_retry_backs_off_with_jitter_and_gives_up(clock):
    model = ScriptedModel(DOWN)
    with pytest.raises(UpstreamError, match="down"):
        await chain_of(model, Retry(attempts=9, backoff="1s", max_wait="20s", clock=clock))(ModelCall())
    assert model.calls == 9
    assert all(0 <= slept <= min(2**number, 20) for number, slept in enumerate(clock.slept))
    assert len(set(clock.slept)) == 8
    assert max(clock.slept) > 1


async def test_retries_in_an_outage_are_a_fraction_of_the_calls(clock):
    model = ScriptedModel(DOWN)
    chain = chain_of(model, Retry(backoff=0, budget=0.25, clock=clock))
    await asyncio.gather(*(chain(ModelCall()) for _ in range(1000)), return_exceptions=True)
    assert model.calls == 1000 + 250 + 10


@pytest.mark.parametrize(("idempotent", "calls"), [(False, 1), (True, 3)])
async def test_a_tool_is_retried_only_if_it_is_idempotent(clock, idempotent, calls):
    tool = ScriptedModel(DOWN)
    with pytest.raises(UpstreamError):
        await chain_of(tool, Retry(clock=clock))(ToolCall(idempotent=idempotent))
    assert tool.calls == calls


@pytest.mark.parametrize("also_cancelled", [False, True])
async def test_a_timeout_is_an_error_and_never_swallows_a_cancellation(clock, also_cancelled):
    task = asyncio.create_task(chain_of(hang, Timeout(first_event="2s", clock=clock))(ModelCall()))
    await asyncio.sleep(0)
    clock.advance(2)
    if also_cancelled:
        task.cancel()
    with pytest.raises(asyncio.CancelledError if also_cancelled else UpstreamError):
        await task
    assert task.cancelling() == also_cancelled


async def test_a_context_that_is_used_again_is_admitted_and_counted_afresh(clock):
    store, registry = EmbeddedStore(clock=clock), CollectorRegistry()
    limit = RateLimit(store, [Rule(concurrency=1, requests="2/min")])
    chain, ctx = chain_of(ScriptedModel(), Metrics(registry), limit, limit), ModelCall(model="m")
    results = [(await asyncio.gather(chain(ctx), return_exceptions=True))[0] for _ in range(5)]
    assert [getattr(each, "limit", None) for each in results] == [None] * 2 + ["org:requests/min"] * 3
    clock.advance(60)
    await chain(ctx)
    labels = {"team": "", "model": "m", "provider": "", "kind": "output"}
    assert registry.get_sample_value("gateway_tokens_total", labels) == ctx.usage.output_tokens == 60


async def test_only_a_cacheable_tool_is_cached_and_each_caller_gets_its_own_result():
    runs = []

    async def tool(ctx):
        runs.append(ctx.arguments)
        await asyncio.sleep(0)
        return {"rows": [1]} if "a" in ctx.arguments else ("a tuple would come back as a list",)

    chain = chain_of(tool, Cache())

    def call(cacheable=True, **arguments):
        return chain(ToolCall(tool="t", cacheable=cacheable, arguments=arguments))

    for result in await asyncio.gather(call(a=1, b=2), call(b=2, a=1)):
        assert result["rows"].pop() == 1
    assert (await call(a=1, b=2), len(runs)) == ({"rows": [1]}, 1)
    for repeated in (partial(call, False, a=1, b=2), call, partial(call, a=object())):
        assert await repeated() == await repeated()
    assert len(runs) == 7


async def test_a_cached_stream_keeps_the_contract_and_a_timeout_outside_the_cache_cuts_it_off(clock):
    model = ScriptedModel("all is well")
    chain, contexts = chain_of(model, Cache()), [ModelCall(stream=True) for _ in range(3)]
    assert [*await asyncio.gather(*map(chain, contexts[:2])), await chain(contexts[2])] == [
        Answer("all is well")
    ] * 3
    assert ([ctx.cache for ctx in contexts], model.calls) == (["miss", "coalesced", "hit"], 1)
    assert all(ctx.sink.started for ctx in contexts)

    chain = chain_of(lambda ctx: asyncio.Future(), Timeout(first_event=10, clock=clock), Cache())
    calls = []
    for _ in range(2):
        calls.append(asyncio.create_task(chain(ModelCall())))
        await asyncio.sleep(0)
        clock.advance(6)
    with pytest.raises(UpstreamError, match="No reply came"):
        await calls[0]
    assert not calls[1].done()
    calls[1].cancel()


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_result_that_is_not_reusable_reaches_only_its_own_caller(streamed):
    class Kept(Sink):
        def write(self, event):
            self.events = [*getattr(self, "events", ()), event]

    async def private(ctx):
        await asyncio.sleep(0)
        ctx.reusable = False
        return await ScriptedModel(ctx.team)(ctx)

    chain = chain_of(private, Cache(shared=True))
    for _ in range(2):
        contexts = [ModelCall(team=team, stream=streamed, sink=Kept()) for team in "abcd"]
        assert await asyncio.gather(*map(chain, contexts)) == [Answer(team) for team in "abcd"]
        assert not streamed or [ctx.sink.events for ctx in contexts] == [[team] for team in "abcd"]
