"""A stream that fails before it has content can still fail over, and an error about the account does."""

import asyncio

import pytest

from gateway.proxy import opening
from tests.support import wire
from tests.support.agents import hosting, turn
from tests.support.gateway import NO_RETRY, PRICE
from tests.support.provider import DROP, HANG, Provider, reply, stream

OPENING = {
    "chat": wire.events("chat")[:1],
    "messages": wire.events("messages")[:2],
    "responses": wire.events("responses")[:3],
}
OVERLOADED = {
    "chat": wire.event({"error": {"message": "Busy", "code": 503}}, named=False),
    "messages": wire.event({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}),
    "responses": wire.event(
        {
            "type": "response.failed",
            "response": {"error": {"code": "server_is_overloaded", "message": "Busy"}},
        }
    ),
}
PING = wire.event({"type": "ping"})
ONE_REPLY_USD = 0.00022


@pytest.fixture
async def with_standby(start, provider):
    """Starts a gateway whose model is on `provider` in one dialect, with a healthy standby in the same."""
    async with Provider().running() as spare:

        async def started(dialect, **config):
            providers = {
                "p": {"base_url": provider.url, "dialects": [dialect]},
                "q": {"base_url": spare.url, "dialects": [dialect]},
            }
            targets = [{"provider": "p"}, {"provider": "q", "weight": 0}]
            models = {"m": {"targets": targets, "price": PRICE}}
            return await start(**{"stack": NO_RETRY} | config | {"providers": providers, "models": models})

        yield started


def streaming(gateway, dialect):
    return gateway.open(wire.PATHS[dialect], wire.request(dialect, stream=True))


@pytest.mark.slow
@pytest.mark.parametrize("spoken", wire.DIALECTS)
async def test_a_failure_after_opening_events_fails_over_and_is_free(with_standby, provider, spoken):
    gateway = await with_standby(spoken, breaker={"failures": 9})
    provider.otherwise = stream(*OPENING[spoken], b": wait\n\n", OVERLOADED[spoken])
    for client in wire.DIALECTS:
        assert await gateway.sdk_text(client, stream=True) == wire.TEXT
    assert len(provider.seen) == 3
    assert (await gateway.settled(3))["usd"] == pytest.approx(3 * ONE_REPLY_USD)


@pytest.mark.parametrize("dialect", wire.DIALECTS)
async def test_a_lone_targets_failure_before_content_is_free(gateway, provider, dialect):
    provider.will(stream(*OPENING[dialect], OVERLOADED[dialect]))
    assert b"Busy" in (await gateway.call(dialect, stream=True)).body
    assert (await gateway.settled())["usd"] == 0


@pytest.mark.parametrize("dialect", wire.DIALECTS)
async def test_held_events_arrive_unchanged_and_a_break_among_them_fails_over(
    with_standby, provider, dialect
):
    gateway = await with_standby(dialect)
    events = wire.events(dialect, with_usage=False)
    events.insert(1, b": wait\n\n")
    provider.will(stream(*events), stream(*OPENING[dialect], DROP))
    assert (await gateway.call(dialect, stream=True)).body == b"".join(events)
    assert (await gateway.call(dialect, stream=True)).headers["x-gateway-provider"] == "q"


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("client", ["chat", "messages"])
async def test_a_finish_reason_of_failure_fails_over(with_standby, provider, client, streams):
    gateway = await with_standby("chat")
    failed = {"choices": [{"delta": {}, "message": {"content": ""}, "finish_reason": "network_error"}]}
    events = [*OPENING["chat"], wire.event(failed, named=False), b"data: [DONE]\n\n"]
    provider.will(stream(*events) if streams else reply(failed))
    assert (await gateway.call(client, stream=streams)).headers["x-gateway-provider"] == "q"


@pytest.mark.usefixtures("agent_setup")
async def test_a_hosted_turn_fails_over_too(with_standby, provider):
    gateway = await with_standby("responses", **hosting(dialect="responses"))
    provider.will(stream(*OPENING["responses"], OVERLOADED["responses"]))
    assert (await turn(gateway, stream=True))["output"] == wire.TEXT


@pytest.mark.parametrize("bound", ["time", "ping", "size"])
async def test_the_wait_is_bounded(with_standby, provider, monkeypatch, bound):
    monkeypatch.setattr(opening, "HOLD_SECONDS", 0.01 if bound == "time" else 60)
    monkeypatch.setattr(opening, "HOLD_PINGS_SECONDS", 0)
    padded = wire.event({"type": "content_block_stop", "index": 0, "padding": "x" * 2**20})
    gateway = await with_standby("messages")
    provider.will(
        stream(*OPENING["messages"], {"time": b": wait\n\n", "ping": PING, "size": padded}[bound], HANG)
    )
    async with asyncio.timeout(5), streaming(gateway, "messages") as response:
        assert await response.content.readline() == b"event: message_start\n"


async def test_a_lone_target_is_not_held(gateway, provider, monkeypatch):
    monkeypatch.setattr(opening, "HOLD_SECONDS", 60)
    provider.will(stream(*OPENING["responses"], HANG))
    async with asyncio.timeout(5), streaming(gateway, "responses") as response:
        assert await response.content.readline() == b"event: response.created\n"


async def test_held_events_meet_the_deadline_for_the_first(with_standby, provider, clock):
    gateway = await with_standby("chat", stack=[*NO_RETRY[:-1], {"timeout": {"first_event": "1s"}}])
    first, *others = wire.events("chat")
    go_on = asyncio.Event()
    provider.will(stream(first, go_on, *others))
    call = asyncio.create_task(gateway.call(stream=True))
    await asyncio.sleep(0.2)  # Nothing shows from outside that the event has been read.
    clock.advance(3)
    go_on.set()
    assert (await call).headers["x-gateway-provider"] == "p"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"message": "You have reached your specified API usage limits. You will regain access soon."}),
        (400, {"message": "You have reached your specified workspace API usage limits."}),
        (400, {"message": "No.", "code": "Arrearage"}),
        (412, {"message": "Account acme is suspended, possibly due to reaching the spending limit."}),
        (429, {"message": "No.", "code": "insufficient_quota"}),
        (403, {"message": "Your account is not active, please check your billing details."}),
        (200, {"message": "No.", "type": "billing_error"}),
    ],
)
async def test_an_error_about_the_account_fails_over_and_alerts(with_standby, provider, status, error):
    gateway = await with_standby("messages")
    provider.otherwise = reply({"type": "error", "error": error}, status)
    for client in ("messages", "responses"):
        assert (await gateway.call(client)).headers["x-gateway-provider"] == "q"
    assert await gateway.metric("gateway_upstream_attempts_total", outcome="server_error") == 2


async def test_a_caller_cannot_make_an_error_seem_to_be_about_the_account(with_standby, provider):
    gateway = await with_standby("chat")
    echo = {"message": "Bad value: Your credit balance", "input": {"message": "Your credit balance"}}
    provider.will(reply({"error": echo}, 400))
    assert (await gateway.call()).status == 400


@pytest.mark.usefixtures("agent_setup")
@pytest.mark.parametrize("dialect", wire.DIALECTS)
async def test_a_hosted_turn_retries_a_lone_target_that_fails_before_content(start, provider, dialect):
    stack = [*NO_RETRY[:-1], {"retry": {"backoff": 0}}, NO_RETRY[-1]]
    gateway = await start(stack=stack, **hosting(dialect=dialect))
    provider.will(stream(*OPENING[dialect], OVERLOADED[dialect]))
    assert (await turn(gateway, stream=True))["output"] == "Done."


def item(step, **fields):
    return {"type": f"response.output_item.{step}", "output_index": 0, "item": fields}


SEALED = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAA"}
BLANK = {"type": "message", "content": [{"type": "output_text", "text": "", "annotations": []}]}
SIGNATURE = {
    "type": "content_block_delta",
    "index": 0,
    "delta": {"type": "signature_delta", "signature": "s"},
}
BROKE_OFF = {"status": "incomplete", "incomplete_details": {"reason": "server_error"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoken", "events", "then_overloaded"),
    [
        ("responses", [{"type": "keepalive"}, {"type": "codex.rate_limits", "used": 1}], True),
        ("responses", [item("added", **SEALED), item("done", **SEALED), item("done", **BLANK)], True),
        ("responses", [{"type": "response.cancelled", "response": {"status": "cancelled"}}], False),
        ("responses", [{"type": "response.incomplete", "response": BROKE_OFF}], False),
        ("messages", [SIGNATURE], True),
        ("chat", [{"choices": [{"delta": {}, "error": {"message": "Busy"}}]}], False),
    ],
)
async def test_no_event_without_content_commits_a_stream(
    with_standby, provider, spoken, events, then_overloaded
):
    gateway = await with_standby(spoken, breaker={"failures": 9})
    sent = [wire.event(each, named=spoken != "chat") for each in events]
    provider.otherwise = stream(OPENING[spoken][0], *sent, OVERLOADED[spoken] * then_overloaded)
    for client in wire.DIALECTS:
        assert (await gateway.call(client, stream=True)).headers["x-gateway-provider"] == "q"


async def test_a_call_with_no_arguments_yet_is_content(with_standby, provider, monkeypatch):
    monkeypatch.setattr(opening, "HOLD_SECONDS", 60)
    gateway = await with_standby("chat")
    delta = {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": {"name": "f"}}]}
    provider.will(stream(wire.event({"choices": [{"delta": delta}]}, named=False), HANG))
    async with asyncio.timeout(5), streaming(gateway, "chat") as response:
        assert b"tool_calls" in await response.content.readline()
