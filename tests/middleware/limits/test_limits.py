"""Rates, concurrency and budgets, at the org, a team and a key."""

import asyncio
import base64
from datetime import UTC, datetime

import pytest

from tests.support import wire
from tests.support.gateway import KEY, OTHER_KEY, model, until
from tests.support.provider import HANG, answer, reply, stream
from tests.support.servers import on_every_store
from tests.support.wire import Counts

pytestmark = on_every_store

SCOPES = {"org": "org", "team": "team:a", "key": "key:a/k"}


def stop_a_second_before(clock, moment):
    clock.advance(moment.timestamp() - clock.wall() // 10**9 - 1)


async def burst(gateway, provider, count, counts=wire.USUAL, **fields):
    """All at once: none ends until every one was either admitted or refused."""
    gate, before = asyncio.Event(), len(provider.seen)
    provider.otherwise = answer(counts, after=gate)
    calls = [asyncio.create_task(gateway.call(**fields)) for _ in range(count)]
    await until(lambda: sum(call.done() for call in calls) + len(provider.seen) - before == count)
    gate.set()
    return await asyncio.gather(*calls)


@pytest.mark.parametrize("scope", SCOPES)
async def test_requests_are_limited_and_refill(start, clock, scope):
    gateway = await start(**{scope: {"limits": {"requests": "3/min"}}})
    assert await gateway.statuses(3) == [200] * 3
    refused = await gateway.call()
    assert (refused.status, refused.code) == (429, "rate_limit_exceeded")
    assert refused.headers["x-gateway-limit"] == f"{SCOPES[scope]}:requests/min"
    assert (refused.headers["retry-after"], refused.headers["retry-after-ms"]) == ("20", "20000")
    assert (await gateway.call(key=OTHER_KEY)).status == (429 if scope == "org" else 200)
    clock.advance(19.999)
    assert await gateway.statuses(1) == [429]
    clock.advance(0.001)
    assert await gateway.statuses(2) == [200, 429]


async def test_a_burst_gets_no_more_tokens_than_the_limit(start, provider):
    gateway = await start(team={"limits": {"tokens": "1,000/min"}})
    got = await burst(gateway, provider, 20, Counts(20, 180), max_tokens=180)
    assert sorted(each.status for each in got) == [200] * 4 + [429] * 16  # each reserves 180 + 21


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(("cap", "rule"), [(100, {}), (50_000, {"enforce": "strict"})])
async def test_a_budget_that_fits_three_calls_admits_three(start, provider, scope, cap, rule):
    budget = 3.5 * cap * 10 / 1e6
    gateway = await start(**{scope: {"budget": {"usd": f"{budget:.4f}/month", **rule}}})
    got = await burst(gateway, provider, 20, Counts(10, cap), max_tokens=cap)
    refused = [each for each in got if each.status != 200]
    assert len(provider.seen) == 3
    assert {(each.code, each.headers["retry-after"]) for each in refused} == {("rate_limit_exceeded", "1")}

    spent = await gateway.call(max_tokens=cap)
    assert (spent.status, spent.code, spent.headers["x-should-retry"]) == (429, "insufficient_quota", "false")
    assert spent.headers["x-gateway-limit"] == f"{SCOPES[scope]}:usd/month"
    assert "retry-after" not in spent.headers
    assert (await gateway.usage())["usd"] <= budget


async def test_a_spent_budget_says_what_remains_and_when_it_resets(start):
    gateway = await start(team={"budget": {"usd": "$0.0004/month"}})
    await gateway.call(max_tokens=20)
    message = (await gateway.call(max_tokens=20)).message
    assert "$0.00018 remaining of $0.0004" in message
    assert "2030-02-01T00:00:00Z" in message


@pytest.mark.parametrize(("period", "end"), [("day", (1, 16)), ("week", (1, 21)), ("month", (2, 1))])
async def test_budgets_follow_the_calendar(start, clock, period, end):
    gateway = await start(team={"budget": {"tokens": f"50/{period}"}})
    assert await gateway.statuses(2, max_tokens=20) == [200, 429]
    stop_a_second_before(clock, datetime(2030, *end, tzinfo=UTC))
    assert await gateway.statuses(1, max_tokens=20) == [429]
    clock.advance(1)
    assert await gateway.statuses(2, max_tokens=20) == [200, 429]


async def test_a_call_settles_into_the_period_that_admitted_it(start, provider, clock):
    stop_a_second_before(clock, datetime(2030, 2, 1, tzinfo=UTC))
    gateway, gate = await start(team={"budget": {"tokens": "50/month"}}), asyncio.Event()
    provider.will(answer(after=gate))
    late = asyncio.create_task(gateway.call(max_tokens=20))
    await until(lambda: provider.seen)
    clock.advance(2)
    gate.set()
    assert (await late).status == 200
    assert (await gateway.usage())["requests"] == 0
    assert await gateway.statuses(2, max_tokens=20) == [200, 429]


async def test_a_refused_call_takes_nothing_from_any_level(start):
    gateway = await start(
        org={"limits": {"requests": "3/hour"}},
        team={"limits": {"tokens": "1000/hour"}},
        key={"budget": {"tokens": "50/day"}},
    )
    assert await gateway.statuses(10, max_tokens=20) == [200] + [429] * 9
    remaining = {
        each["limit"]: each["remaining"] for each in (await gateway.send("/v1/usage")).json["limits"]
    }
    assert remaining == {"org:requests/hour": 2, "team:a:tokens/hour": 970, "key:a/k:tokens/day": 20}


async def test_of_several_limits_the_one_that_lasts_longest_is_named(start):
    rules = [{"requests": "1/s"}, {"requests": "1/hour", "name": "slow"}, {"requests": "1/min"}]
    gateway = await start(team={"limits": rules})
    await gateway.call()
    assert (await gateway.call()).headers["x-gateway-limit"] == "team:a:requests/hour:slow"


@pytest.mark.slow
async def test_concurrency_is_capped_and_free_as_soon_as_a_reply_ends(start, provider):
    gateway = await start(key={"limits": {"concurrency": 5}})
    got = await burst(gateway, provider, 30)
    assert provider.most_active == 5
    assert {each.headers.get("x-gateway-limit") for each in got} == {None, "key:a/k:concurrency"}

    gateway = await start(key={"limits": {"concurrency": 1}})
    for dialect in wire.DIALECTS:
        # The SDKs stop reading at the last event, which here comes long before the end of the body.
        provider.will(stream(*wire.events(dialect), HANG))
        for _ in range(3):
            assert await gateway.sdk_text(dialect, stream=True) == wire.TEXT


@pytest.mark.parametrize(
    ("unit", "used"), [("tokens", 530), ("input_tokens", 510), ("output_tokens", 20), ("total_tokens", 2530)]
)
async def test_each_unit_counts_its_own_tokens(start, provider, unit, used):
    gateway = await start(team={"limits": {unit: "10k/min"}, "budget": {unit: "10k/day"}})
    provider.will(answer(Counts(10, 20, read=2000, written=500)))
    await gateway.call()
    assert [each["remaining"] for each in (await gateway.send("/v1/usage")).json["limits"]] == [
        10_000 - used
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "rule", "output_held"),
    [
        ({"max_tokens": 100}, {}, 100),
        ({"max_completion_tokens": 100, "n": 3}, {}, 300),
        ({"max_tokens": 128_000}, {}, 4096),
        ({}, {}, 4096),
        ({}, {"tokens": "5000/day"}, 500),
        ({"max_tokens": 2000}, {"tokens": "5000/day"}, 2000),
        ({"max_tokens": 128_000, "n": 2}, {"enforce": "strict"}, 256_000),
        ({}, {"enforce": "strict"}, 32_000),
        ({"model": "small"}, {"enforce": "strict"}, 700),
    ],
)
async def test_what_a_call_reserves(start, provider, fields, rule, output_held):
    models = {"m": model(), "small": model(max_output_tokens=700)}
    gateway, gate = await start(models=models, team={"budget": {"tokens": "1M/day", **rule}}), asyncio.Event()
    provider.will(answer(after=gate))
    call = asyncio.create_task(gateway.call(**fields))
    await until(lambda: provider.seen)
    assert (await gateway.usage())["held_tokens"] == -(-len(provider.seen[0].body) // 4) + output_held
    assert provider.seen[0].json == wire.request("chat", **fields)
    gate.set()
    await call
    assert (await gateway.usage())["held_tokens"] == 0


async def test_strict_reserves_input_at_its_dearest_rate(start, provider):
    gateway = await start(team={"budget": {"usd": "1/day", "enforce": "strict"}})
    provider.will(stream(HANG))
    call = asyncio.create_task(gateway.call(prompt="word" * 1000, max_tokens=10))
    await until(lambda: provider.seen)
    tokens = -(-len(provider.seen[0].body) // 4)
    assert (await gateway.usage())["held_usd"] == (tokens * 4 + 10 * 10) / 1e6
    call.cancel()


async def test_a_reservation_is_corrected_when_usage_first_arrives(start, provider):
    gateway = await start(team={"limits": {"tokens": "200k/min"}, "budget": {"usd": "20/day"}})
    first = wire.events("messages", Counts(50, 20, read=150_000))[0]
    provider.will(stream(first, HANG))
    asked = wire.request("messages", "word" * 150_000, stream=True, max_tokens=1000)
    async with gateway.open(wire.PATHS["messages"], asked) as response:
        await response.content.readexactly(len(first))
        usage = await gateway.usage()
        assert (usage["held_tokens"], usage["held_usd"]) == (1050, (50 * 2 + 150_000 * 0.2 + 1000 * 10) / 1e6)
        assert (await gateway.send(wire.PATHS["messages"], asked)).status == 200


async def test_tiny_prompts_without_a_cap_fit_a_small_limit(start, provider):
    gateway = await start(key={"limits": {"tokens": "1000/min"}})
    assert [each.status for each in await burst(gateway, provider, 3)] == [200] * 3


async def test_a_prompt_larger_than_the_limit_runs_once_and_leaves_debt(start, provider, clock):
    gateway = await start(key={"limits": {"tokens": "1000/min"}})
    provider.will(answer(Counts(2980, 20)))
    assert (await gateway.call(prompt="word" * 2000)).status == 200
    refused = await gateway.call(max_tokens=79)  # reserves 100
    assert (refused.status, refused.headers["retry-after"]) == (429, "126")
    clock.advance(126)
    assert (await gateway.call(max_tokens=79)).status == 200


async def test_ten_coding_agents_fit_in_twenty_dollars(start, provider):
    models = {"m": model(price={"input": 5, "output": 25, "cache_read": 0.5, "cache_write": 6.25})}
    gateway = await start(models=models, team={"budget": {"usd": "20/month"}})
    fields = {"dialect": "messages", "prompt": "word" * 150_000, "max_tokens": 128_000}
    got = await burst(gateway, provider, 10, Counts(10, 500, read=150_000), **fields)
    assert [each.status for each in got] == [200] * 10


BLOB = base64.b64encode(bytes(range(256)) * 4096).decode()
DATA_URL = f"data:image/png;base64,{BLOB}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BLOB}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "fields", "tokens"),
    [
        ("chat", {"prompt": [{"type": "image_url", "image_url": {"url": DATA_URL}}]}, 1600),
        ("chat", {"prompt": [{"type": "file", "file": {"file_data": DATA_URL}}] * 2}, 3200),
        (
            "chat",
            {"prompt": [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]},
            1600,
        ),
        ("messages", {"prompt": [{"type": "text", "text": "\ud83d"}, IMAGE]}, 1600),
        ("messages", {"prompt": [{"type": "tool_result", "content": [IMAGE]}]}, 1600),
        ("messages", {"prompt": [{"signature": BLOB}, {"type": "redacted_thinking", "data": BLOB}]}, 0),
        (
            "messages",
            {"prompt": [{"type": "document", "source": {"type": "text", "data": BLOB}}]},
            len(BLOB) // 4,
        ),
        ("messages", {"prompt": BLOB}, len(BLOB) // 4),
        (
            "responses",
            {"prompt": [{"role": "user", "content": [{"image_url": DATA_URL, "file_id": None}]}]},
            1600,
        ),
        ("responses", {"prompt": [{"type": "reasoning", "encrypted_content": BLOB}]}, 0),
    ],
    ids=range(10),
)
async def test_after_a_hang_up_media_is_charged_as_media(gateway, provider, dialect, fields, tokens):
    provider.will(stream(HANG))
    call = asyncio.create_task(gateway.call(dialect, **fields))
    await until(lambda: provider.seen)
    call.cancel()
    assert tokens < (await gateway.settled())["input_tokens"] < tokens + 60


async def test_a_rule_with_models_binds_only_those(start):
    gateway = await start(team={"limits": {"name": "big", "models": ["wild-*"], "requests": "2/min"}})
    assert [(await gateway.call(model=name)).status for name in ("wild-1", "m", "wild-2", "m")] == [200] * 4
    assert (await gateway.call(model="wild-3")).headers["x-gateway-limit"] == "team:a:requests/min:big"


@pytest.mark.parametrize("header", ["x-gateway-session", "x-claude-code-session-id", "session-id"])
@pytest.mark.parametrize("rule", [{"limits": {"requests": "1/hour"}}, {"budget": {"tokens": "50/day"}}])
async def test_each_session_has_its_own_copy(start, header, rule):
    gateway = await start(org={kind: amounts | {"per": "session"} for kind, amounts in rule.items()})
    for key in (KEY, OTHER_KEY):
        for headers in ({header: "one"}, {header: "two"}, {header: "long" * 100}, {}):
            assert await gateway.statuses(2, key=key, headers=headers, max_tokens=20) == [200, 429]


async def test_a_shadow_rule_counts_and_refuses_nothing(start, clock):
    rules = {"limits": {"requests": "2/min", "shadow": True}, "budget": {"tokens": "0/day", "shadow": True}}
    gateway = await start(team=rules)
    assert await gateway.statuses(5) == [200] * 5
    clock.advance(30)
    assert "x-ratelimit-limit-requests" not in (await gateway.call()).headers
    assert await gateway.metric("gateway_shadow_refusals_total", limit="team:a:requests/min") == 3
    assert await gateway.metric("gateway_shadow_refusals_total", limit="team:a:tokens/day") == 6
    assert await gateway.metric("gateway_refusals_total") == 0


async def test_headers_show_the_tightest_limit_in_the_callers_dialect(start, provider):
    gateway = await start(
        org={"limits": {"requests": "100/min", "tokens": "300/hour"}},
        key={"limits": {"requests": "10/min", "tokens": "1M/min"}},
    )
    provider.will(reply(wire.whole("chat"), headers={"X-RateLimit-Limit-Requests": "5000"}))
    headers = (await gateway.call()).headers
    assert [pair for pair in headers.items() if "ratelimit" in pair[0].lower()] == [
        ("x-ratelimit-limit-requests", "10"),
        ("x-ratelimit-remaining-requests", "9"),
        ("x-ratelimit-reset-requests", "6s"),
        ("x-ratelimit-limit-tokens", "300"),
        ("x-ratelimit-remaining-tokens", "270"),
        ("x-ratelimit-reset-tokens", "6m0s"),
    ]
    headers = (await gateway.call("messages", stream=True)).headers
    assert headers["anthropic-ratelimit-requests-remaining"] == "8"
    assert headers["anthropic-ratelimit-requests-reset"] == "2030-01-15T12:00:12Z"


async def test_an_unpriced_model_is_refused_under_a_dollar_budget_only(start, provider):
    gateway = await start(models={"local-*": model(price=None)}, team={"budget": {"usd": "5/day"}})
    refused = await gateway.call(model="local-1")
    assert (refused.status, refused.code, provider.seen) == (403, "model_not_priced", [])
    assert (await gateway.call(model="local-1", key=OTHER_KEY)).status == 200
