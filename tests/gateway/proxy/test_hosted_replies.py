"""How a model's reply ends a hosted turn: only one that is whole ends it as `completed`."""

import json

import pytest

from tests.support import wire
from tests.support.agents import hosting, resume, session, turn
from tests.support.dialect_fixtures import FIXTURES, for_each_sample, samples_of
from tests.support.gateway import NO_RETRY
from tests.support.provider import reply, stream

pytestmark = pytest.mark.usefixtures("agent_setup")

NORMAL_ENDS = (b'"finish_reason":"stop"', b'"end_turn"', b"response.completed")
CUT_OFF = {"chat": b'"length"', "responses": b'"incomplete"', "messages": b'"max_tokens"'}


def sending(sample):
    return stream(*sample.events) if sample.streamed else reply(json.loads(sample.body))


def chat_error(streamed):
    samples = samples_of("chat", "error", FIXTURES["chat"]["endings"]["failed"]["error"])
    return next(sample for sample in samples if sample.streamed == streamed)


@pytest.mark.slow
@for_each_sample(lambda fixtures: fixtures["endings"]["failed"])
async def test_a_reply_that_failed_fails_the_turn_and_is_not_kept(start, provider, sample):
    gateway = await start(stack=NO_RETRY, **hosting(dialect=sample.dialect))
    provider.will(sending(sample))
    result = await turn(gateway, stream=sample.streamed, session="s")
    assert (result["status"], result["error"]["code"]) == ("failed", "upstream_error")
    assert [entry["role"] for entry in (await session(gateway, "s"))["transcript"]] == ["user"]
    assert (await resume(gateway, "s"))["output"] == "Done."

    provider.otherwise = sending(sample)
    for client in wire.DIALECTS:
        got = await gateway.call(client, model="agent/helper", stream=sample.streamed)
        assert b"upstream_error" in got.body
        assert not any(end in got.body for end in NORMAL_ENDS)


@pytest.mark.slow
@for_each_sample(lambda fixtures: fixtures["endings"]["max_tokens"])
async def test_a_reply_that_was_cut_off_stops_the_turn(start, provider, sample):
    gateway = await start(**hosting(dialect=sample.dialect))
    provider.otherwise = sending(sample)
    result = await turn(gateway, stream=sample.streamed)
    assert (result["status"], result["stop_reason"], result["output"]) == ("stopped", "max_tokens", "Hello")
    for client, mark in CUT_OFF.items():
        assert mark in (await gateway.call(client, model="agent/helper", stream=sample.streamed)).body


@pytest.mark.slow
@for_each_sample(lambda fixtures: fixtures["endings"]["refusal"])
async def test_a_refusal_stops_the_turn(start, provider, sample):
    gateway = await start(**hosting(dialect=sample.dialect))
    provider.will(sending(sample))
    result = await turn(gateway, stream=sample.streamed)
    assert (result["status"], result["stop_reason"], result["output"]) == ("stopped", "refusal", "Hello")


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_that_failed_is_charged_as_its_provider_counted_it(start, provider, streamed):
    gateway = await start(stack=NO_RETRY, **hosting(dialect="chat"))
    provider.will(sending(chat_error(streamed)))
    result = await turn(gateway, stream=streamed)
    assert (result["status"], result["usage"]["output_tokens"]) == ("failed", 20)
    assert (await gateway.usage())["usd"] == result["usage"]["usd"] == 0.00022


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_that_failed_is_not_given_again_by_the_cache(start, provider, streamed):
    gateway = await start(**hosting(dialect="chat", team={"stack": ["cache"]}))
    provider.will(sending(chat_error(streamed)))
    results = [await turn(gateway, stream=streamed) for _ in range(2)]
    assert [result["status"] for result in results] == ["failed", "completed"]


async def test_the_calls_of_a_reply_that_failed_are_not_run(start, provider, log):
    gateway = await start(stack=NO_RETRY, **hosting({"add": {}}, dialect="chat"))
    whole = wire.whole("chat", tool=("add", {"a": 1}))
    whole["choices"][0]["finish_reason"] = "error"
    provider.will(reply(whole))
    assert ((await turn(gateway))["status"], log) == ("failed", [])


@for_each_sample(
    lambda fixtures: {name: case for name, case in fixtures["replies"].items() if "text" in name}
)
async def test_a_reply_that_is_whole_completes_the_turn(start, provider, sample):
    gateway = await start(stack=NO_RETRY, **hosting(dialect=sample.dialect))
    provider.will(sending(sample))
    result = await turn(gateway, stream=sample.streamed)
    assert (result["status"], result["output"]) == ("completed", "Hello there")
