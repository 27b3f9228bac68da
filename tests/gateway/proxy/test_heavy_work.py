"""While one team's heavy work can't move at all, another team is served. Then that work ends as it should."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from middleware.offload import LARGE
from tests.support import wire
from tests.support.agents import says
from tests.support.children import next_child_frozen
from tests.support.gateway import NO_RETRY, OTHER_KEY, PRICE
from tests.support.oversight import guarded
from tests.support.provider import answer

pytestmark = pytest.mark.slow

CHAT = wire.PATHS["chat"]
ONLY_MESSAGES = {"dialects": ["messages"]}


def tool_result(size):
    rows = [{"email": f"user{n}@example.com", "note": "fine " * 200} for n in range(size // 1_000)]
    return {"model": "m", "messages": [{"role": "tool", "tool_call_id": "c", "content": json.dumps(rows)}]}


@asynccontextmanager
async def stuck(gateway, provider, *bodies, path=CHAT):
    """Sends team A's bodies, and keeps its work frozen. Yields a list that has their replies afterwards."""
    replies = []
    async with next_child_frozen() as taken:
        calls = [asyncio.create_task(gateway.send(path, body)) for body in bodies]
        await taken()
        yield replies
        assert not any(call.done() for call in calls)
        provider.seen.clear()
    replies += await asyncio.gather(*calls)


async def test_a_call_is_redacted_beside_sixteen_large_tool_results(start, provider):
    gateway = await start(**guarded("pii", action="redact"))
    async with stuck(gateway, provider, *[tool_result(300_000)] * 16) as replies:
        for size in (12_000, 300_000):  # the second needs a child of its own
            assert (await gateway.send(CHAT, tool_result(size), key=OTHER_KEY)).status == 200
        assert [seen.body.count(b"[REDACTED]") for seen in provider.seen] == [12, 300]
    assert [reply.status for reply in replies] == [200] * 16
    assert {(seen.body.count(b"[REDACTED]"), b"@" in seen.body) for seen in provider.seen} == {(300, False)}


async def test_a_large_body_needs_a_child_only_if_it_may_hold_a_secret(start, provider):
    gateway = await start(**guarded("secrets", action="redact"))
    with_a_secret = wire.request("chat", "fine " * 60_000 + "ghp_" + "aB3dE6gH9" * 4)
    async with stuck(gateway, provider, with_a_secret):  # this takes the team's one child
        assert (await gateway.send(CHAT, tool_result(300_000))).status == 200
    assert [seen.body.count(b"[REDACTED]") for seen in provider.seen] == [1]


async def test_waiting_for_a_turn_is_no_way_past_a_guardrail_that_fails_open(start, provider, clock):
    gateway = await start(**guarded("pii", on_failure="allow", timeout="5s"))
    async with stuck(gateway, provider, *[tool_result(300_000)] * 2) as replies:
        clock.advance(6)
    assert [reply.code for reply in replies] == ["guardrail_blocked"] * 2


async def test_a_call_passes_beside_four_large_prompts_that_quote_json(gateway, provider):
    body = json.dumps(wire.request("chat", '{"a":[1,2],"b":"c"},' * 100_000)).encode()
    async with stuck(gateway, provider, body, body, body, body[:-1]) as replies:
        assert (await gateway.call(key=OTHER_KEY)).status == 200
    assert [reply.status for reply in replies] == [200, 200, 200, 400]
    assert "not valid JSON" in replies[3].message
    assert [seen.body == body for seen in provider.seen] == [True] * 3


async def test_a_call_is_translated_beside_sixty_thousand_messages(start, provider):
    gateway = await start(provider=ONLY_MESSAGES)
    messages = [{"role": ("assistant", "user")[n % 2], "content": str(n)} for n in range(1, 60_000)]
    async with stuck(gateway, provider, {"model": "m", "messages": messages}) as replies:
        assert (await gateway.call(key=OTHER_KEY)).status == 200
    assert replies[0].json["choices"][0]["message"]["content"] == "".join(wire.WORDS)
    assert len(provider.seen[0].json["messages"]) == len(messages)


@pytest.mark.parametrize("client", ["chat", "responses"])
async def test_a_large_request_is_translated_elsewhere_and_its_stream_here(start, provider, client):
    gateway = await start(provider=ONLY_MESSAGES)
    body = wire.request(client, "word " * 60_000, stream=True)
    provider.otherwise = says("Hello there.")
    async with stuck(gateway, provider, body, path=wire.PATHS[client]) as replies:
        pass
    assert replies[0].status == 200 and b"there." in replies[0].body
    assert (await gateway.settled())["output_tokens"] == wire.USUAL.output


async def test_a_large_whole_reply_is_translated_off_the_loop(start, provider):
    gateway = await start(provider=ONLY_MESSAGES)
    text = "word " * 60_000
    provider.will(answer(words=[text]))
    async with stuck(gateway, provider, wire.request("chat")) as replies:
        assert (await gateway.call(key=OTHER_KEY)).status == 200
    assert replies[0].json["choices"][0]["message"]["content"] == text


async def test_a_caller_that_leaves_takes_its_work_along(start, provider):
    gateway = await start(**guarded("pii", action="redact"))
    async with next_child_frozen() as taken:
        call = asyncio.create_task(gateway.send(CHAT, tool_result(300_000)))
        await taken()
        call.cancel()
        assert (await gateway.send(CHAT, tool_result(301_000))).status == 200
    assert [seen.body.count(b"[REDACTED]") for seen in provider.seen] == [301]


async def test_a_conversation_keeps_its_target_as_it_grows_large(start, provider):
    accounts = {
        name: {"base_url": provider.url, "dialects": ["chat"], "api_key": name} for name in "pqrstuvw"
    }
    targets = [{"provider": name} for name in accounts]
    gateway = await start(providers=accounts, models={"m": {"targets": targets, "price": PRICE}})
    for opening in ("One", "Two", "Three"):
        served_by = set()
        for size in (1, LARGE // 2, LARGE):
            messages = [{"role": "user", "content": text} for text in (opening, "x" * size)]
            served_by.add((await gateway.call(messages=messages)).headers["x-gateway-provider"])
        assert len(served_by) == 1


async def test_a_large_request_is_cached_and_held_to_its_keys_models(start, provider):
    gateway = await start(stack=["cache", *NO_RETRY], key={"models": ["m"]})
    for prompt in ("x" * LARGE, "x" * LARGE, "x" * LARGE + "y"):
        assert (await gateway.call("messages", prompt=prompt)).status == 200
    assert len(provider.seen) == 2
    assert (await gateway.call("messages", prompt="x" * LARGE, models=["alias"])).status == 403


async def test_a_large_stream_is_asked_for_its_usage_and_keeps_its_other_bytes(gateway, provider):
    body = json.dumps(wire.request("chat", " ".join(map(str, range(LARGE))), stream=True)).encode()
    assert (await gateway.send(CHAT, body)).status == 200
    is_as_sent = provider.seen[0].body == body[:-1] + b',"stream_options":{"include_usage":true}}'
    assert is_as_sent  # pytest would take minutes to show a difference


async def test_an_object_of_options_has_a_bound(gateway):
    refused = await gateway.call(stream=True, stream_options={"padding": "x" * 70_000})
    assert (refused.status, refused.message) == (
        400,
        "The field `stream_options` is larger than 65,536 bytes.",
    )
