"""Replicas and workers as real processes, on one Redis."""

import asyncio
import json
import random
import signal
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import cycle

import aiohttp
import psutil
import pytest

from tests.support import wire
from tests.support.gateway import KEY, NO_RETRY, OTHER_KEY, model, served, until
from tests.support.provider import DROP, HANG, answer, drop, hang, reply, stream
from tests.support.servers import on_redis
from tests.support.wire import Counts

pytestmark = on_redis
NEW_CONNECTION = {"connection": "close"}
"""Headers that give each call its own connection, so that any worker may take it."""


@pytest.fixture
async def replicas(write_config):
    async with AsyncExitStack() as running:

        async def start(count=2, **overrides):
            config = write_config(**overrides)
            return [
                await running.enter_async_context(served("serve", "--config", config)) for _ in range(count)
            ]

        yield start


async def burst(gateways, provider, count, counts=wire.USUAL, **fields):
    """All at once, over all the replicas: none ends until every one was admitted or refused."""
    gate, before = asyncio.Event(), len(provider.seen)
    provider.otherwise = answer(counts, after=gate)
    calls = [asyncio.create_task(each.call(**fields)) for each, _ in zip(cycle(gateways), range(count))]
    await until(lambda: sum(call.done() for call in calls) + len(provider.seen) - before == count)
    gate.set()
    return Counter(each.status for each in await asyncio.gather(*calls))


def workers_of(gateway):
    return psutil.Process(gateway.process.pid).children()


async def test_two_replicas_of_two_workers_keep_one_set_of_limits(replicas, provider):
    rules = [
        {"models": ["wild-requests"], "requests": "50/hour"},
        {"models": ["wild-slots"], "concurrency": 5},
        {"models": ["wild-tokens"], "tokens": "1000/hour"},
    ]
    gateways = await replicas(workers=2, org={"limits": rules})
    assert await burst(gateways, provider, 200, model="wild-requests") == {200: 50, 429: 150}
    assert await burst(gateways, provider, 20, Counts(25, 175), model="wild-tokens", max_tokens=175) == {
        200: 5,
        429: 15,
    }

    async def briefly(request, seen):
        await asyncio.sleep(0.005)
        return await answer()(request, seen)

    provider.otherwise, provider.most_active = briefly, 0
    await asyncio.gather(*(each.statuses(30, model="wild-slots") for each in gateways * 10))
    assert provider.most_active == 5


@pytest.mark.parametrize("scope", ["org", "team", "key"])
async def test_a_budget_that_fits_three_calls_admits_three_over_two_replicas(replicas, provider, scope):
    cases = {"wild-small": (100, "estimate"), "wild-large": (50_000, "strict")}
    rules = [
        {"models": [name], "usd": f"{3.5 * cap / 1e5:.4f}/month", "enforce": how}
        for name, (cap, how) in cases.items()
    ]
    gateways = await replicas(**{scope: {"budget": rules}})
    for name, (cap, _) in cases.items():
        assert await burst(gateways, provider, 20, Counts(10, cap), model=name, max_tokens=cap) == {
            200: 3,
            429: 17,
        }
        await gateways[0].usage()
        assert (await gateways[1].call(model=name, max_tokens=cap)).code == "insufficient_quota"
    assert all(
        each["spent"] <= each["amount"] for each in (await gateways[0].send("/v1/usage")).json["limits"]
    )


async def test_a_slot_and_a_stored_response_are_there_for_the_next_call_on_another_replica(
    replicas, provider
):
    stack = [*NO_RETRY[:-1], {"timeout": {"first_event": "500ms"}}]
    one, other = await replicas(stack=stack, key={"limits": {"concurrency": 1}})
    for each, _ in zip(cycle((one, other)), range(100)):
        previous = {"previous_response_id": f"resp_{len(provider.seen)}"} if provider.seen else {}
        assert (await each.call("responses", **previous)).status == 200
    assert (await other.call("responses", key=OTHER_KEY, previous_response_id="resp_1")).status == 404
    for action, fields, status in ((hang, {}, 504), (drop, {}, 502), (None, {"model": "nope"}, 404)):
        provider.will(*[action] * (2 if action is drop else bool(action)))
        assert (await one.call(**fields)).status == status
        provider.script.clear()
        assert await other.statuses(1) == [200]
    provider.will(stream(first := wire.events("chat")[0], HANG))
    await one.leave_after("chat", first)
    await until(provider.seen[-1].hung_up.is_set)
    await one.usage()
    assert await other.statuses(1) == [200]


async def test_the_small_and_the_large_fit_as_they_do_in_one_process(replicas, provider):
    models = {"m": model(price={"input": 5, "output": 25, "cache_read": 0.5}), "alias": model("m")}
    rules = {
        "limits": {"models": ["alias"], "tokens": "1000/hour", "per": "session"},
        "budget": {"usd": "20/month"},
    }
    gateways = one, other = await replicas(models=models, team=rules)
    assert await burst(gateways, provider, 3, model="alias") == {200: 3}
    large = {"model": "alias", "headers": {"x-gateway-session": "large"}}
    assert await burst([one], provider, 1, Counts(2980, 20), prompt="word" * 2000, **large) == {200: 1}
    await one.usage()
    assert 7500 < int((await other.call(max_tokens=78, **large)).headers["retry-after"]) <= 7560
    agent = {"dialect": "messages", "prompt": "word" * 150_000, "max_tokens": 128_000}
    assert await burst(gateways, provider, 10, Counts(10, 500, read=150_000), **agent) == {200: 10}


async def test_after_500_mixed_calls_and_a_killed_worker_no_reservation_remains(replicas, provider):
    rules = {"limits": {"concurrency": 100, "tokens": "10M/min"}, "budget": {"usd": "100/day"}}
    living, doomed = await replicas(workers=2, lease="2s", stack=NO_RETRY, org=rules)
    events, chance = wire.events("chat"), random.Random(0)
    ends = {
        "well": answer(),
        "error": reply({}, 500),
        "broken": stream(*events[:2], DROP),
        "left": stream(events[0], HANG),
    }
    provider.otherwise = lambda request, seen: ends[seen.json["user"]](request, seen)

    async def caller():
        for _ in range(25):
            if (end := chance.choice(list(ends))) == "left":
                await living.leave_after("chat", events[0], user=end)
            else:
                await living.call(user=end, stream=end == "broken" or chance.random() < 0.5)

    async with AsyncExitStack() as streams:
        for _ in range(4):
            asked = wire.request("chat", stream=True, user="left", max_tokens=70)
            await streams.enter_async_context(doomed.open(wire.PATHS["chat"], asked, key=OTHER_KEY))
        assert (await living.usage("b"))["held_tokens"] > 4 * 70
        for worker in workers_of(doomed):
            worker.kill()
        await asyncio.gather(*(caller() for _ in range(20)))

    async def nothing_held():
        return (await living.usage(None))["held_tokens"] == 0

    await until(nothing_held)
    slots, _, budget = sorted((await living.send("/v1/usage")).json["limits"], key=lambda each: each["limit"])
    assert (slots["remaining"], budget["held"]) == (100, 0)
    usage, killed = await living.usage(), await living.usage("b")
    assert usage["requests"] == await living.metric("gateway_requests_total") == 500
    assert usage["output_tokens"] == await living.metric("gateway_tokens_total", kind="output")
    assert usage["usd"] == pytest.approx(await living.metric("gateway_cost_usd_total"))
    assert (killed["requests"], killed["output_tokens"], killed["estimated_usd"]) == (4, 280, killed["usd"])
    assert budget["spent"] == pytest.approx(usage["usd"] + killed["usd"])


async def test_every_scrape_totals_four_workers_and_a_death_takes_nothing_back(replicas):
    (gateway,) = await replicas(1, workers=4, org={"budget": {"tokens": "24k/day"}})
    await asyncio.gather(*(gateway.statuses(20, headers=NEW_CONNECTION, max_tokens=20) for _ in range(20)))
    assert {await gateway.metric("gateway_requests_total") for _ in range(20)} == {400}
    gauges = ("gateway_store_up", "gateway_budget_remaining_ratio", "gateway_workers", "gateway_in_flight")
    assert [await gateway.metric(name) for name in gauges] == [1, 0.5, 4, 0]

    async def replaced():
        assert await gateway.metric("gateway_request_duration_seconds_count") == 400
        return [
            await gateway.metric(name) for name in ("gateway_worker_restarts_total", "gateway_workers")
        ] == [4, 4]

    for worker in workers_of(gateway):
        worker.kill()
    await until(replaced, 30)
    assert await gateway.statuses(10, headers=NEW_CONNECTION, max_tokens=20) == [200] * 10
    assert await gateway.metric("gateway_requests_total") == (await gateway.usage())["requests"] == 410


async def test_workers_drain_on_sigterm_and_write_whole_lines(replicas, provider):
    (gateway,) = await replicas(1, workers=3)
    logged = asyncio.create_task(gateway.process.stdout.read())
    await asyncio.gather(*(gateway.statuses(30, headers=NEW_CONNECTION) for _ in range(30)))
    (first, *others), gate, workers = wire.events("messages"), asyncio.Event(), workers_of(gateway)
    provider.will(stream(first, gate, *others))

    async def draining():
        return (await gateway.send(f"{gateway.admin_url}/readyz")).json == {"status": "draining"}

    assert not await draining()
    async with gateway.open("/v1/messages", wire.request("messages", stream=True)) as response:
        for process in (gateway.process, *workers):  # as systemd does
            process.send_signal(signal.SIGTERM)
        await until(draining)
        gate.set()
        assert await response.read() == b"".join([first, *others])
    assert await gateway.process.wait() == 0
    assert [json.loads(line)["status"] for line in (await logged).splitlines()] == [200] * 901
    (later,) = await replicas(1)
    assert (await later.usage())["output_tokens"] == 901 * 20


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]])
async def test_no_worker_outlives_its_supervisor(replicas, provider, signals):
    (gateway,) = await replicas(1, workers=2, drain="1s" if len(signals) == 1 else "1h")
    provider.will(stream(wire.events("chat")[0], HANG))
    workers = workers_of(gateway)
    async with gateway.open(wire.PATHS["chat"], wire.request("chat", stream=True), key=KEY) as response:
        for number in signals:
            gateway.process.send_signal(number)
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()

    def gone(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    await until(lambda: all(map(gone, workers)))
    (later,) = await replicas(1)
    assert ((usage := await later.usage())["requests"], usage["held_tokens"]) == (1, 0)
