"""A refusal that is certain comes before the body is read or scanned, and no other does."""

import asyncio
import gzip

import pytest

from tests.support import agents, wire
from tests.support.gateway import OTHER_KEY, raw_head, read_response, served, until
from tests.support.provider import answer
from tests.support.servers import on_both_stores, on_redis

CHAT = wire.PATHS["chat"]
LARGE = "word " * 60_000
ONE_A_DAY = {"limits": {"requests": "1/day"}}
BLOCKS = {"guardrail": {"check": "pii", "action": "block", "at": ["input"]}}
REDACTS = {"guardrail": {"check": "pii", "action": "redact", "at": ["input"]}}
PRIVATE = "write to ada@example.com"
"""A guardrail that scanned it would block the call."""


async def unsent(gateway, length=10**6, *lines):
    """The answer to a call whose body never comes."""
    async with gateway.socket(raw_head(CHAT, length, *lines)) as (reader, _):
        return await read_response(reader)


def about_limits(got):
    """Of headers that count time, only the name: Redis's clock is real."""
    headers = {name.lower(): value for name, value in got.headers.items()}
    said = {name: "reset" in name or "after" in name or value for name, value in headers.items()}
    return got.status, got.code, {name: said[name] for name in said if "limit" in name or "retry" in name}


@on_both_stores
@pytest.mark.parametrize(
    "team",
    [ONE_A_DAY, {"limits": {"concurrency": 1}}, {"budget": {"usd": "0.0001/day"}}],
    ids=["requests", "concurrency", "budget"],
)
async def test_a_team_that_is_out_is_refused_unread_and_unscanned(start, provider, team):
    gateway = await start(team=team | {"stack": [BLOCKS]})
    provider.will(answer(after=(go_on := asyncio.Event())))
    first = asyncio.create_task(gateway.call(max_tokens=1))
    await until(lambda: provider.active)
    if "budget" in team:
        go_on.set()
        await first
    small, unread = await gateway.call(prompt=PRIVATE), await unsent(gateway)
    assert (small.status, about_limits(unread)) == (429, about_limits(small))
    assert await gateway.metric("gateway_refusals_total", team="a", reason=small.code) == 2
    assert await gateway.metric("gateway_requests_total", team="a", model="m", status="429") == 1
    go_on.set()
    assert ((await first).status, await gateway.statuses(1, key=OTHER_KEY)) == (200, [200])


async def test_no_body_is_invited_awaited_or_inflated(start):
    gateway = await start(team=ONE_A_DAY)
    await gateway.call()
    corrupt = await gateway.send(CHAT, gzip.compress(b"{}")[:-9], headers={"content-encoding": "gzip"})
    answers = [corrupt, await unsent(gateway, 10**6, "expect: 100-continue"), await unsent(gateway, 100)]
    assert [got.status for got in answers] == [429] * 3


async def test_the_refusal_reaches_an_sdk_that_is_still_uploading(start):
    import openai

    gateway = await start(team=ONE_A_DAY)
    await gateway.call()
    async with gateway.openai() as sdk:
        for prompt in ("x" * 20_000_000, "small"):
            with pytest.raises(openai.RateLimitError, match="requests/day"):
                await sdk.chat.completions.create(**wire.request("chat", prompt))
    assert await gateway.metric("gateway_requests_total", model="m", status="429") == 1


async def test_a_cache_still_answers_and_its_misses_are_not_scanned(start):
    gateway = await start(team=ONE_A_DAY | {"stack": ["cache", BLOCKS]})
    assert await gateway.statuses(2, prompt=LARGE) == [200, 200]
    assert await gateway.statuses(1, prompt=PRIVATE) == [429]


async def test_a_rule_for_some_models_refuses_only_those(start):
    gateway = await start(team={"limits": [{"requests": "1/day", "models": ["m"]}], "stack": [BLOCKS]})
    assert await gateway.statuses(1) + await gateway.statuses(1, prompt=PRIVATE) == [200, 429]
    assert await gateway.statuses(1, prompt=LARGE, model="alias") == [200]


async def test_a_shadow_rule_refuses_nothing(start):
    gateway = await start(team={"limits": {"requests": "1/day", "shadow": True}, "stack": [BLOCKS]})
    assert await gateway.statuses(2, prompt=LARGE) == [200, 200]


async def test_a_call_that_may_wait_still_does(start, provider):
    gateway = await start(stack=[BLOCKS, {"rate_limit": {"wait": "1m"}}], team={"limits": {"concurrency": 1}})
    provider.will(answer(after=(go_on := asyncio.Event())))
    calls = [asyncio.create_task(gateway.call(prompt=LARGE))]
    await until(lambda: provider.active)
    calls.append(asyncio.create_task(gateway.call(prompt=LARGE)))
    await until(lambda: gateway.metric("gateway_waiting"))
    go_on.set()
    assert [got.status for got in await asyncio.gather(*calls)] == [200, 200]


async def test_a_prompt_that_fits_its_budget_once_redacted_is_served(start):
    gateway = await start(team={"budget": {"tokens": "1000/day"}, "stack": [REDACTS]})
    addresses = f"{'a' * 50}@example.com " * 100
    assert await gateway.statuses(1, prompt=addresses, max_tokens=1) == [200]


async def test_an_agent_with_a_cache_of_its_own_still_answers(start, agent_setup):
    gateway = await start(**agents.hosting(team=ONE_A_DAY, stack={"model": ["cache"]}))
    assert await gateway.statuses(2, model="agent/helper", prompt=LARGE) == [200, 200]


@on_redis
@pytest.mark.slow
async def test_a_slot_that_another_replica_has_freed_is_not_refused(start, write_config, provider):
    team = {"limits": {"concurrency": 1}, "stack": [BLOCKS]}
    here = await start(team=team)
    async with served("serve", "--config", write_config(team=team)) as there:
        provider.will(answer(after=(go_on := asyncio.Event())))
        held = asyncio.create_task(there.call())
        await until(lambda: provider.active)
        assert (await unsent(here, 2 * 10**6)).status == 429
        go_on.set()
        await held
        assert await here.statuses(1, prompt=LARGE) + await here.statuses(1) == [200, 200]
