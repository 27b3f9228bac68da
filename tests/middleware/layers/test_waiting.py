"""Calls that queue for a limit: in fair order, within a bound, and taking nothing if they leave."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from middleware import Rule, Usage
from middleware.layers import Budget, RateLimit
from middleware.layers.waiting.lines import Lines
from middleware.store import EmbeddedStore, RedisStore
from tests.support.calls import Open
from tests.support.gateway import KEY, OTHER_KEY, until
from tests.support.servers import on_both_stores, on_every_store, on_redis


@pytest.fixture
async def stores(store_url, clock):
    async with AsyncExitStack() as opened:

        async def another():
            store = (
                RedisStore(store_url, lease="300d", clock=clock) if store_url else EmbeddedStore(clock=clock)
            )
            return await opened.enter_async_context(store)

        yield another
        for task in asyncio.all_tasks():
            if task.get_coro().__name__ == "chain":
                task.cancel()


@pytest.fixture
async def store(stores):
    return await stores()


async def quiet(*stores):
    """Until all who can be admitted are."""
    for _ in range(8):
        await asyncio.sleep(0)
        for store in stores:
            await store.read_counters([])


def admitted(calls):
    return [call for call in calls if call.admitted.done() and call.admitted.result() is True]


async def drained(limit, size=10):
    """Takes all that the bucket has."""
    call = Open(limit, size=size, team="other")
    assert await call.admitted is True
    return call


@on_every_store
@pytest.mark.parametrize("rule", [{"requests": "1/s"}, {"concurrency": 1}])
async def test_teams_are_served_by_share_and_an_idle_share_is_used(store, clock, rule):
    limit = RateLimit(store, [Rule(**rule)], wait="1h", shares={"a": 3, "idle": 50})
    running = Open(limit, team="other")
    await running.admitted
    waiting, order = [Open(limit, team=team) for team in "b" * 200 + "a" * 30], []
    await quiet(store)
    assert limit.waiting() == {"a": 30, "b": 200}
    for _ in range(50):
        await running.end()
        clock.advance(1)
        await quiet(store)
        (running,) = admitted(waiting)
        waiting.remove(running)
        order.append(running.ctx.team)
    assert all(order[at : at + 4].count("a") == 3 for at in range(0, 40, 4))
    assert order[40:] == ["b"] * 10


@pytest.mark.slow
@on_both_stores
async def test_a_thousand_agents_do_not_starve_one(store, clock):
    limit = RateLimit(store, [Rule(requests="1/s")], wait="1h")
    crowd = [Open(limit) for _ in range(1000)]
    for _ in range(5):
        await quiet(store)
        lone = Open(limit, team="b")
        for _ in range(2):
            await quiet(store)
            clock.advance(1)
        await quiet(store)
        assert admitted([lone])
    assert admitted(crowd) == crowd[:6]


@on_both_stores
async def test_shares_of_a_token_limit_are_in_tokens(store, clock):
    limit = RateLimit(store, [Rule(tokens="1000/s")], wait="1h", shares={"a": 3})
    await (await drained(limit, 1000)).end()
    calls = [Open(limit, team="a", size=50) for _ in range(900)] + [
        Open(limit, team="b", size=400) for _ in range(99)
    ]
    for _ in range(80):
        await quiet(store)
        clock.advance(0.5)
    tokens = Counter()
    for call in admitted(calls):
        tokens[call.ctx.team] += call.ctx.input_tokens
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.1)
    assert tokens.total() > 38_000


@on_both_stores
@pytest.mark.parametrize("small_team", ["a", "b"])
@pytest.mark.parametrize("size", [900, 5000])
async def test_a_large_call_is_not_starved_by_small_ones(store, clock, small_team, size):
    limit = RateLimit(store, [Rule(tokens="1000/s")], wait="1h")
    await (await drained(limit, 1000)).end()
    large = Open(limit, size=size)
    for _ in range(12):
        await quiet(store)
        [Open(limit, team=small_team, key="small", size=20) for _ in range(10)]
        clock.advance(0.1)
    await quiet(store)
    assert admitted([large])


@on_redis
@pytest.mark.parametrize("rule", [{"tokens": "1000/s"}, {"concurrency": 1}])
async def test_a_waiter_is_not_starved_by_another_replicas(stores, clock, rule):
    here, there = await stores(), await stores()
    ours, theirs = (RateLimit(store, [Rule(**rule)], wait="1h") for store in (here, there))
    small = [Open(theirs, size=50) for _ in range(200)]
    await quiet(there)
    large = Open(ours, size=900)
    for _ in range(12):
        await quiet(here, there)
        for call in admitted(small):
            small.remove(call)
            await call.end()
        clock.advance(0.1)
    assert admitted([large])


@on_redis
@pytest.mark.parametrize("teams", [("a", "b"), ("ab", "a")])
@pytest.mark.parametrize("rule", [{"requests": "4/s"}, {"concurrency": 2}, {"tokens": "200/s"}])
async def test_shares_hold_whichever_replica_a_teams_calls_reach(stores, clock, rule, teams):
    replicas = [await stores(), await stores()]
    limits = [RateLimit(store, [Rule(**rule)], wait="1h", shares={"a": 3}) for store in replicas]
    sizes = {"a": 20, "b": 60} if "tokens" in rule else {"a": 1, "b": 1}
    calls = [
        Open(limit, team=team, size=sizes[team])
        for limit, its_teams in zip(limits, teams, strict=True)
        for team in its_teams * 120
    ]
    served = Counter()
    for step in range(45):
        await quiet(*replicas)
        for call in admitted(calls):
            calls.remove(call)
            await call.end()
            if step >= 5:  # once the queues have formed
                served[call.ctx.team] += call.ctx.input_tokens
        clock.advance(0.25)
    assert served["a"] / served["b"] == pytest.approx(3, rel=0.2)
    assert served.total() >= (1800 if "tokens" in rule else 36)


@on_both_stores
async def test_a_team_at_its_own_limit_holds_up_nobody_else(store, clock):
    rules = [
        Rule(requests="1/s"),
        Rule(team="a", requests="1/hour"),
        Rule(team="b", per="session", concurrency=1),
    ]
    limit = RateLimit(store, rules, wait="2h")
    stuck = [Open(limit) for _ in range(5)] + [Open(limit, team="b", session="busy") for _ in range(5)]
    others = [Open(limit, team="b", session=str(number)) for number in range(5)]
    for _ in range(6):
        await quiet(store)
        clock.advance(1)
    await quiet(store)
    assert (admitted(stuck), admitted(others)) == ([stuck[0], stuck[5]], others)


@on_both_stores
async def test_a_waiter_who_leaves_takes_nothing_at_whatever_moment(store, clock):
    limit = RateLimit(store, [Rule(concurrency=1, requests="100/day", tokens="1000/day")], wait="1h")
    ran, withdrawn, withdraw = 0, [], store.ledger.withdraw
    store.ledger.withdraw = lambda reservation: withdrawn.append(withdraw(reservation))
    for steps in range(25):
        first = Open(limit)
        await first.admitted
        leaver = Open(limit)
        await quiet(store)
        ending = asyncio.create_task(first.end())
        for _ in range(steps):
            await asyncio.sleep(0)
        leaver.task.cancel()
        await ending
        ran += await leaver.admitted is True
        await quiet(store)
        left = [each.remaining(clock.now()) for each in await store.read_counters(limit.limits.all)]
        assert left == [100 - (steps + 1) - ran, 1, 1000 - 10 * (steps + 1)]
    assert withdrawn  # some left between their admission and their waking
    assert not any(limit.waiting().values())


@on_both_stores
async def test_a_full_queue_turns_away_the_team_that_has_most_of_it(store):
    limit = RateLimit(store, [Rule(concurrency=1)], wait="1h", queue=10)
    running = await drained(limit)
    crowd = [Open(limit) for _ in range(12)]
    await quiet(store)
    late = [Open(limit, team="b") for _ in range(3)]
    await quiet(store)
    assert limit.waiting() == {"a": 7, "b": 3}
    assert [call.admitted.done() for call in crowd + late] == [False] * 7 + [True] * 5 + [False] * 3
    await running.end()
    refusal = await crowd[-1].admitted
    assert (refusal.status, refusal.limit, "queue of 10 full" in refusal.message) == (
        429,
        "org:concurrency",
        True,
    )


@on_both_stores
async def test_a_call_waits_for_a_budgets_reservations_but_not_for_a_spent_budget(store):
    layers = RateLimit(store, [], wait="1h"), Budget(store, [Rule(tokens="100/day")])
    first = Open(*layers, size=10, cap=80)
    await first.admitted
    second, third = Open(*layers, size=60), Open(*layers, size=60)
    await quiet(store)
    assert not second.admitted.done()
    await first.end(Usage(10, 5))
    assert await second.admitted is True
    await second.end()
    assert (await third.admitted).code == "insufficient_quota"


@on_every_store
async def test_through_the_gateway_a_call_waits_its_turn_or_until_its_wait_is_up(start, provider, clock):
    stack = ["metrics", {"rate_limit": {"wait": "30s"}}, "budget"]
    gateway = await start(stack=stack, org={"limits": {"requests": "3/min"}}, team={"share": 2})
    await gateway.statuses(3)
    calls = []

    async def all_wait():
        return await gateway.metric("gateway_waiting") == len([call for call in calls if not call.done()])

    for key in (KEY, KEY, OTHER_KEY):
        calls.append(asyncio.create_task(gateway.call(key=key)))
        await until(all_wait)
    calls[0].cancel()
    await asyncio.wait(calls[:1])
    await until(all_wait)
    clock.advance(20)
    assert (await calls[1]).status == 200
    clock.advance(10)
    refused = await calls[2]
    assert (refused.code, refused.headers["x-gateway-limit"]) == ("rate_limit_exceeded", "org:requests/min")
    assert ("waited 30 s" in refused.message, len(provider.seen)) == (True, 4)
    assert await gateway.metric("gateway_overhead_seconds_sum") == 0


@on_both_stores
async def test_a_spent_budget_is_refused_at_once_even_behind_waiting_calls(store):
    layers = (
        RateLimit(store, [Rule(concurrency=1)], wait="1h"),
        Budget(store, [Rule(team="b", tokens="5/day")]),
    )
    calls = [Open(*layers), Open(*layers)]
    await quiet(store)
    assert (await Open(*layers, team="b").admitted).code == "insufficient_quota"
    assert admitted(calls) == calls[:1]


@pytest.mark.slow
@pytest.mark.parametrize("rule", [{"per": "session"}, {"team": "a"}, {}])
async def test_the_work_of_serving_grows_with_the_lines_and_not_with_their_square(store, rule, monkeypatch):
    looks, look = [], Lines.blocked_by_another
    monkeypatch.setattr(Lines, "blocked_by_another", lambda *given: looks.append(1) or look(*given))
    limit = RateLimit(store, [Rule(concurrency=1, **rule), Rule(per="session", requests="9/s")], wait="1h")
    calls = [Open(limit, session=str(number // 2)) for number in range(600)]
    for _ in calls:
        call = (await asyncio.wait([each.admitted for each in calls], return_when="FIRST_COMPLETED"))[0].pop()
        await (first := next(each for each in calls if each.admitted is call)).end()
        calls = [each for each in calls if each is not first]
    assert not calls
    assert len(looks) < 10 * 600


@pytest.mark.slow
@on_both_stores
@pytest.mark.parametrize("seed", range(5))
async def test_whoever_stays_is_served_and_the_queue_ends_empty(store, clock, seed):
    chance = random.Random(seed)
    rules = [
        Rule(concurrency=6, tokens="900/s"),
        Rule(models=["big"], concurrency=2),
        Rule(team="a", tokens="500/s"),
    ]
    rules += [Rule(team="b", key="k", concurrency=1), Rule(per="session", concurrency=2, requests="4/s")]
    limit, calls = RateLimit(store, rules, wait="300d"), []
    for step in range(3000):
        if step < 250:
            names = {
                "team": "abc",
                "key": "kj",
                "model": ("m", "big"),
                "session": "stu",
                "size": (10, 200, 700),
            }
            calls.append(Open(limit, **{name: chance.choice(among) for name, among in names.items()}))
        if step < 250 and chance.random() < 0.15:
            calls.pop(chance.randrange(len(calls))).task.cancel()
        for call in admitted(calls):
            if chance.random() < 0.5:
                calls.remove(call)
                await call.end()
        clock.advance(chance.choice((0, 0.01, 0.3)))
        await (quiet(store) if step > 250 else asyncio.sleep(0))
        if step > 250 and not calls:
            break
    await quiet(store)
    lines = limit.fair_queue._lines
    assert (calls, lines.places_taken) == ([], 0)
    assert (lines.contended, lines.ready_teams, lines.unblocked) == ({}, {}, set())
