"""The cache layer, in memory and in Redis."""

import asyncio
import json
import os

import pytest

from tests.support import wire
from tests.support.gateway import KEY, OTHER_KEY, model, served, until
from tests.support.provider import DROP, HANG, answer, hang, reply, stream
from tests.support.servers import Server, on_both_stores, on_every_store, on_redis


def stack(**options):
    return ["metrics", {"cache": options}, "team", "rate_limit", "budget", "timeout"]


@pytest.fixture
async def gateway(start):
    return await start(stack=stack())


async def results(gateway, count=2, dialect="chat", **fields):
    return [(await gateway.call(dialect, **fields)).headers.get("x-gateway-cache") for _ in range(count)]


async def in_flight(gateway, count):
    async def there():
        return await gateway.metric("gateway_in_flight") == count

    await until(there)
    await gateway.usage()  # a round trip, in which those who looked in Redis hear back


@on_every_store
@pytest.mark.parametrize("dialect", [*wire.DIALECTS, "embeddings"])
async def test_a_hit_is_the_same_reply_and_costs_nothing(start, provider, dialect):
    gateway = await start(team={"stack": [{"cache": {"ttl": "5m"}}], "limits": {"requests": "2/day"}})
    forms = (
        [{}] if dialect == "embeddings" else [{}, {"stream": True, "stream_options": {"include_usage": True}}]
    )
    for fields in forms:
        miss, hit = [await gateway.call(dialect, **fields) for _ in range(2)]
        assert (miss.headers["x-gateway-cache"], hit.headers["x-gateway-cache"]) == ("miss", "hit")
        assert (hit.status, hit.body, hit.headers["content-type"]) == (
            200,
            miss.body,
            miss.headers["content-type"],
        )
        assert b"usage" in hit.body
        assert hit.headers["x-gateway-request-id"] != miss.headers["x-gateway-request-id"]
        assert any("ratelimit" in name for name in hit.headers)
    usage = await gateway.usage()
    assert len(provider.seen) == usage["requests"] == len(forms)
    assert await gateway.metric("gateway_cache_saved_usd_total", team="a") == usage["usd"]
    assert await gateway.metric("gateway_cost_usd_total") == usage["usd"]
    assert (
        await gateway.metric("gateway_cache_saved_tokens_total")
        == usage["input_tokens"] + usage["output_tokens"]
    )
    assert await gateway.metric("gateway_cache_requests_total", team="a", result="hit") == len(forms)
    assert await results(gateway, key=OTHER_KEY) == [None, None]


@pytest.mark.parametrize("dialect", wire.DIALECTS)
async def test_the_sdks_hit_and_read_a_replayed_stream(gateway, provider, dialect):
    assert [await gateway.sdk_text(dialect, stream=True) for _ in range(2)] == [wire.TEXT] * 2
    assert len(provider.seen) == 1


@on_both_stores
@pytest.mark.parametrize(("shared", "for_b"), [(False, "miss"), (True, "hit")])
async def test_a_cache_is_private_to_a_team_unless_shared(start, shared, for_b):
    gateway = await start(stack=stack(shared=shared))
    assert await results(gateway) == ["miss", "hit"]
    assert await results(gateway, key=OTHER_KEY) == [for_b, "hit"]


@pytest.mark.parametrize(
    ("targets", "fields", "for_b"),
    [(1, {}, "miss"), (1, {"store": False}, "hit"), (2, {"store": False}, "miss")],
)
async def test_a_response_whose_ids_have_an_owner_is_not_shared(start, targets, fields, for_b):
    models = {"m": model() | {"targets": [{"provider": "p", "model": f"m{n}"} for n in range(targets)]}}
    gateway = await start(stack=stack(shared=True), models=models)
    answers = [await gateway.call("responses", key=key, **fields) for key in (KEY, KEY, OTHER_KEY)]
    assert [got.headers["x-gateway-cache"] for got in answers] == ["miss", "hit", for_b]
    assert (await gateway.call("responses", key=OTHER_KEY, input=answers[-1].json["output"])).status == 200


async def test_whatever_could_change_the_answer_misses_and_nothing_else(start):
    gateway = await start(stack=stack(ignore_headers=["X-Ticket-*"]))
    asked = wire.request("responses", temperature=1, user="u")

    async def result(body=asked, path="/v1/responses", **headers):
        return (await gateway.send(path, body, headers=headers)).headers["x-gateway-cache"]

    assert await result() == "miss"
    changes = [{"temperature": 0}, {"user": "v"}, {"model": "alias"}, {"input": "hi"}, {"made_up": None}]
    changes += [
        {"stream": True},
        {"stream": False},
        {"metadata": {"a": 1, "b": 2}},
        {"metadata": {"b": 2, "a": 1}},
    ]
    for change in changes:
        assert await result(asked | change) == "miss", change
    for name in ("anthropic-beta", "anthropic-version", "openai-beta", "openai-project", "x-made-up"):
        assert [await result(**{name: value}) for value in "121"] == ["miss", "miss", "hit"]
    assert [await result(path=f"/v1/responses{rest}") for rest in ("?beta=true", "/compact")] == ["miss"] * 2

    assert await result(json.dumps(dict(reversed(asked.items())), indent=2).encode()) == "hit"
    for name in ("User-Agent", "x-stainless-retry-count", "traceparent", "x-gateway-session", "x-ticket-id"):
        assert await result(**{name: "1"}) == "hit"


async def test_what_coding_agents_say_of_their_turns_leaves_calls_equal(gateway, provider):
    claude_code = ("parent-agent-id", "agent-id", "agent-type", "request-class", "prompt-id", "compaction")
    codex = ("turn-metadata", "turn-state", "window-id", "parent-thread-id", "installation-id")
    names = [*(f"x-claude-code-{name}" for name in claude_code), *(f"x-codex-{name}" for name in codex)]
    provider.will(reply(wire.whole("responses", wire.USUAL), headers={"x-codex-turn-state": "first"}))
    for value, expected in [("1", "miss"), ("2", "hit")]:
        headers = dict.fromkeys([*names, "originator", "x-openai-subagent"], value)
        got = await gateway.call("responses", headers=headers, client_metadata={"turn_id": value})
        assert got.headers["x-gateway-cache"] == expected
    assert "x-codex-turn-state" not in got.headers
    for name in ("x-codex-beta-features", "x-openai-internal-codex-responses-lite"):
        assert await results(gateway, dialect="responses", headers={name: "1"}) == ["miss", "hit"]


@on_redis
async def test_an_alias_that_is_pointed_elsewhere_misses(start):
    for target, expected in (("one", "miss"), ("one", "hit"), ("two", "miss")):
        assert await results(await start(stack=stack(), models={"m": model(target)}), 1) == [expected]


@on_both_stores
async def test_cache_control_and_the_ttl_are_honoured(gateway, clock):
    async def served_by(control=""):
        got = await gateway.call(headers={"Cache-Control": control} if control else {})
        return int(got.json["id"].removeprefix("chatcmpl-"))

    assert [await served_by("no-store"), await served_by(), await served_by()] == [1, 2, 2]
    assert [await served_by("private, No-Store"), await served_by()] == [3, 2]
    assert [await served_by("no-cache"), await served_by()] == [4, 4]
    clock.advance(299)
    assert [await served_by("max-age=300"), await served_by("max-age=60")] == [4, 5]
    clock.advance(300)
    assert await served_by() == 6


async def test_only_the_listed_models_and_no_stateful_call_is_cached(start):
    gateway = await start(stack=stack(models=["wild-*"]))
    assert await results(gateway) == [None, None]
    assert await results(gateway, model="wild-1") == ["miss", "hit"]
    assert (
        await results(gateway, dialect="messages", model="wild-1", thread={"type": "create"}) == ["miss"] * 2
    )


EVENTS = wire.events("chat", with_usage=False)
ERROR = {"error": {"message": "no"}}


@on_both_stores
@pytest.mark.parametrize(
    ("failure", "streamed"),
    [
        (reply(ERROR, 500), False),
        (reply(ERROR, 429), False),
        (reply(ERROR), False),
        (stream(*EVENTS[:3], DROP), True),
        (stream(*EVENTS[:3]), True),
        (stream(*EVENTS[:-1], wire.event(ERROR, named=False)), True),
    ],
    ids=range(6),
)
async def test_what_did_not_end_well_is_not_kept(gateway, provider, failure, streamed):
    provider.will(failure)
    assert await results(gateway, 3, stream=streamed) == ["miss", "miss", "hit"]


async def test_a_lone_caller_who_leaves_closes_the_providers_socket_and_nothing_is_kept(gateway, provider):
    provider.will(stream(*EVENTS[:2], HANG))
    await gateway.leave_after("chat", b"".join(EVENTS[:2]))
    await until(provider.seen[0].hung_up.is_set)
    assert (await gateway.settled())["estimated_usd"] > 0
    assert await results(gateway, stream=True) == ["miss", "hit"]


@on_both_stores
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("first_leaves", [False, True])
async def test_equal_calls_in_flight_become_one(gateway, provider, streamed, first_leaves):
    gate, events = asyncio.Event(), wire.events("messages")
    provider.will(stream(*events[:3], gate, *events[3:]) if streamed else answer(after=gate))
    first = asyncio.create_task(gateway.call("messages", stream=streamed))
    await until(lambda: provider.seen)
    others = [asyncio.create_task(gateway.call("messages", stream=streamed)) for _ in range(10)]
    await in_flight(gateway, 11)
    others.pop().cancel()
    await in_flight(gateway, 10)
    if first_leaves:
        first.cancel()
        await gateway.usage()
    gate.set()
    whole = b"".join(events) if streamed else json.dumps(wire.whole("messages")).encode()
    assert {(got.body, got.headers["x-gateway-cache"]) for got in await asyncio.gather(*others)} == {
        (whole, "coalesced")
    }
    assert first_leaves or (await first).body == whole
    usage = await gateway.settled()
    assert (len(provider.seen), usage["usd"], usage["estimated_usd"]) == (1, 0.00022, 0)
    assert await gateway.metric("gateway_cost_usd_total") == 0.00022
    assert await gateway.metric("gateway_cache_saved_tokens_total") == 9 * 30
    assert await results(gateway, 1, "messages", stream=streamed) == ["hit"]


async def test_when_all_have_left_the_call_is_cut_off(gateway, provider):
    provider.will(hang)
    calls = []
    for count in (1, 2, 3):
        calls.append(asyncio.create_task(gateway.call()))
        await in_flight(gateway, count)
    for call in calls:
        assert not provider.seen[0].hung_up.is_set()
        call.cancel()
        await gateway.usage()
    await until(provider.seen[0].hung_up.is_set)
    await in_flight(gateway, 0)


async def test_a_providers_failure_reaches_all_who_joined(gateway, provider):
    provider.will(stream(*EVENTS[:2], gate := asyncio.Event(), DROP))
    calls = [asyncio.create_task(gateway.sdk_text("chat", stream=True)) for _ in range(3)]
    await in_flight(gateway, 3)
    gate.set()
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert ([type(error).__name__ for error in errors], len(provider.seen)) == (["APIError"] * 3, 1)


async def test_one_keys_refusal_is_not_anothers(start, provider, clock):
    layers = ["metrics", {"cache": {"shared": True}}, {"rate_limit": {"wait": "1s"}}]
    gateway = await start(stack=layers, team={"limits": {"requests": "1/day"}})
    await gateway.call(prompt="spends the limit")
    calls = []
    for count, key in enumerate((KEY, OTHER_KEY), start=1):
        calls.append(asyncio.create_task(gateway.call(key=key)))
        await in_flight(gateway, count)
    clock.advance(1)
    assert [(await call).status for call in calls] == [429, 200]


async def test_time_behind_a_first_caller_counts_towards_the_wait(start, clock):
    gateway = await start(
        stack=["metrics", "cache", {"rate_limit": {"wait": "1s"}}], team={"limits": {"requests": "1/day"}}
    )
    await gateway.call(prompt="spends the limit")
    calls = asyncio.gather(*(gateway.call() for _ in range(5)))
    await in_flight(gateway, 5)
    clock.advance(1)
    await until(lambda: clock.advance(0) or calls.done())
    assert [got.status for got in await calls] == [429] * 5


@pytest.mark.slow
async def test_a_stream_too_long_to_keep_still_reaches_everyone_whole(start, provider):
    gateway, gate = await start(stack=stack(max_entry="100kB")), asyncio.Event()
    events = wire.events("messages", words=["x" * 50_000] * 400)
    provider.will(stream(events[0], gate, *events[1:]))
    asked = wire.request("messages", stream=True)
    async with gateway.open("/v1/messages", asked) as deaf:
        others = [asyncio.create_task(gateway.send("/v1/messages", asked)) for _ in range(2)]
        await in_flight(gateway, 3)
        gate.set()
        assert not (await asyncio.wait(others, timeout=0.3))[
            0
        ]  # held up, since nothing buffers without bound
        deaf.close()
    assert {(await other).body for other in others} == {b"".join(events)}
    assert await results(gateway, 1, "messages", stream=True) == ["miss"]


@on_every_store
async def test_the_cache_is_bounded_by_bytes(start, provider):
    gateway = await start(stack=stack(), cache_size="100kB")
    provider.otherwise = answer(words=["x" * 30_000])
    for number in range(5):
        await gateway.call(prompt=str(number))
    assert [await results(gateway, 1, prompt=prompt) for prompt in "2341"] == [["hit"]] * 3 + [["miss"]]
    provider.otherwise = answer(words=["x" * 110_000])
    assert await results(gateway, prompt="huge") + await results(gateway, 1, prompt="4") == [
        "miss",
        "miss",
        "hit",
    ]


async def test_cache_growth_never_evicts_the_ledger(start, provider, tmp_path):
    with Server(tmp_path, "maxmemory 8mb", "maxmemory-policy allkeys-random") as redis:
        gateway = await start(store=redis.url, stack=stack())
        provider.otherwise = answer(words=[os.urandom(100_000).hex()])
        for number in range(80):
            await gateway.call(prompt=str(number))
        assert (redis.client.info()["evicted_keys"], (await gateway.usage())["requests"]) == (0, 80)
        assert 5 < len(redis.client.keys("*:" + "?" * 64)) < 30
        await start.stop()


async def test_the_cache_can_have_a_redis_of_its_own_and_only_misses_without_it(start, redis):
    gateway = await start(store={"cache": redis.url}, stack=stack())
    assert await results(gateway) == ["miss", "hit"]
    (key,) = redis.client.keys("*:" + "?" * 64)
    redis.client.set(key, b"\x81\xa6format\x02")
    assert await results(gateway) == ["miss", "hit"]
    redis.freeze()
    assert await results(gateway) == ["miss", "miss"]


@pytest.mark.slow
@on_redis
async def test_replicas_share_it_and_teams_do_not(write_config, provider):
    config = write_config(stack=stack(), workers=2)
    async with served("serve", "--config", config) as one, served("serve", "--config", config) as other:
        for number in range(10):
            fields = {"prompt": str(number), "stream": number % 2 == 0}
            got = [
                await results(each, 1, key=key, **fields) for key in (KEY, OTHER_KEY) for each in (one, other)
            ]
            assert got == [["miss"], ["hit"]] * 2
        assert len(provider.seen) == 20
