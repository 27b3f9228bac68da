"""Providers that fail and clients that leave: what is said, what is charged, and what stays reserved."""

import asyncio
import json
import random
import socket

import anthropic
import openai
import pytest

from tests.support import wire
from tests.support.gateway import NO_RETRY, PROVIDER_KEY, raw_head, read_response, until
from tests.support.provider import DROP, HANG, answer, drop, hang, reply, stream
from tests.support.wire import DIALECTS, PATHS

ONE_AT_A_TIME = {"limits": {"concurrency": 1, "tokens": "1B/min"}, "budget": {"usd": "100/day"}}
ERROR_EVENTS = {
    "chat": [wire.event({"error": {"message": "Overloaded", "type": "server_error"}}, named=False)],
    "messages": [
        wire.event({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
    ],
    "responses": [
        wire.event({"type": "error", "code": "server_error", "message": "Overloaded"}),
        wire.event(
            {"type": "response.failed", "response": {"error": {"code": "busy", "message": "Overloaded"}}}
        ),
    ],
}
EACH_ERROR_EVENT = [(dialect, event) for dialect, events in ERROR_EVENTS.items() for event in events]


def sdk(dialect):
    return anthropic if dialect == "messages" else openai


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "fault",
    [[DROP], [], [b'data: {"cut": \n\n', HANG], [b'data: {"half', DROP]],
    ids=["drop", "end", "junk", "half"],
)
@pytest.mark.parametrize("events_before", [0, 2])
async def test_a_broken_stream_raises_in_the_sdk(start, provider, dialect, fault, events_before):
    gateway, before = await start(stack=NO_RETRY), wire.events(dialect)[:events_before]
    provider.otherwise = stream(*before, *fault)
    with pytest.raises(sdk(dialect).APIError, match="The provider `p`"):
        await gateway.sdk_text(dialect, stream=True)

    got = await gateway.call(dialect, stream=True)
    if before:
        last = got.body.removeprefix(b"".join(before))
        assert (got.status, last.count(b"data: ")) == (200, 1)
        assert json.loads(last.partition(b"data: ")[2])["error"]["code"] == "upstream_error"
        assert await gateway.metric("gateway_requests_total", status="200", outcome="upstream_error") == 2
    else:
        assert (got.status, got.code) == (502, "upstream_error")
    assert (await gateway.usage())["input_tokens"] > 0


@pytest.mark.parametrize(("dialect", "error"), EACH_ERROR_EVENT, ids=range(4))
async def test_a_providers_error_in_mid_stream_is_passed_on_and_raises(gateway, provider, dialect, error):
    before = wire.events(dialect)[:2]
    provider.otherwise = stream(*before, error)
    with pytest.raises(sdk(dialect).APIError, match="Overloaded"):
        await gateway.sdk_text(dialect, stream=True)
    added = (await gateway.call(dialect, stream=True)).body.removeprefix(b"".join([*before, error]))
    assert added.startswith(b"event: response.failed\n") if dialect == "responses" else not added
    assert len(provider.seen) == 2


@pytest.mark.parametrize(("dialect", "error"), EACH_ERROR_EVENT, ids=range(4))
async def test_a_200_that_opens_with_an_error_is_an_error(gateway, provider, dialect, error):
    provider.will(*[stream(b": wait\n\n", error)] * 4)
    got = await gateway.call(dialect, stream=True)
    assert (got.status, got.message) == (529 if dialect == "messages" else 502, "Overloaded")
    assert (await gateway.usage())["usd"] == 0
    assert await gateway.sdk_text(dialect, stream=True) == wire.TEXT


async def test_a_chat_stream_may_end_without_done(gateway, provider):
    provider.will(stream(*wire.events("chat")[:-1]))
    assert await gateway.sdk_text("chat", stream=True) == wire.TEXT
    assert (await gateway.usage())["estimated_usd"] == 0


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_web_page_is_an_error_that_is_free_and_final(gateway, provider, tmp_path, start, streamed):
    provider.will(reply(b"<html>", headers={"content-type": "text/html"}))
    got = await gateway.call(stream=streamed)
    assert (got.status, got.code, got.headers["x-should-retry"]) == (502, "upstream_error", "false")
    assert (await gateway.usage())["usd"] == 0
    await start.stop()
    assert json.loads((tmp_path / "access.log").read_text())["cause"] == got.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "action"),
    [
        *((dialect, reply({"error": {"message": "boom"}})) for dialect in DIALECTS),
        ("chat", stream(b"data: [DONE]\n\n")),
        (
            "chat",
            stream(wire.events("chat")[0], b'event: error\ndata: {"message": "boom"}\n\ndata: [DONE]\n\n'),
        ),
    ],
)
async def test_no_failure_looks_like_an_empty_stream(gateway, provider, dialect, action):
    provider.otherwise = action
    with pytest.raises(sdk(dialect).APIError, match=r"boom|without a reply"):
        await gateway.sdk_text(dialect, stream=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"stack": NO_RETRY}, {}])
async def test_a_providers_429_passes_with_its_hint(start, provider, options):
    gateway, body = await start(team=ONE_AT_A_TIME, **options), b'{"error": {"message": "Slow down"}}'
    provider.will(reply(body, 429, {"Retry-After": "7", "x-ratelimit-remaining-tokens": "0"}))
    got = await gateway.call()
    assert (got.status, got.body, got.headers["retry-after"]) == (429, body, "7")
    assert (got.headers["x-ratelimit-remaining-tokens"], got.headers.get("x-gateway-limit")) == ("0", None)
    assert (len(provider.seen), (await gateway.usage())["input_tokens"]) == (1, 0)


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (401, {"error": {"message": "Incorrect key provi***cret"}}, {}),
        (403, {"error": {"type": "permission_error", "message": "API key provi***cret may not"}}, {}),
        (307, {}, {"location": "http://127.0.0.1:9/provi***cret"}),
    ],
)
async def test_a_refused_credential_or_a_redirect_is_not_the_callers(
    gateway, provider, status, body, headers
):
    provider.will(reply(body, status, headers))
    got = await gateway.call()
    assert (got.status, got.code, len(provider.seen)) == (502, "upstream_error", 1)
    assert f"HTTP {status}" in got.message
    assert "provi***cret" not in f"{got.body}{got.headers}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "message", "outcome"),
    [
        *((status, "No.", "server_error") for status in (302, 401, 402, 408)),
        (400, "Your credit balance is too low", "server_error"),
        (429, "You exceeded your current quota", "rate_limited"),
        *((status, "No.", "rejected") for status in (400, 403, 404)),
    ],
)
async def test_only_the_requests_own_fault_is_hidden_from_alerts(start, provider, status, message, outcome):
    gateway = await start(stack=NO_RETRY)
    provider.will(reply({"error": {"message": message}}, status))
    await gateway.call()
    assert await gateway.metric("gateway_upstream_attempts_total", outcome=outcome) == 1


async def test_an_error_that_quotes_our_key_is_scrubbed(gateway, provider):
    error = {"error": {"type": "permission_error", "message": f"Flagged, from {PROVIDER_KEY}"}}
    provider.will(
        reply(error, 403, {"x-echo": PROVIDER_KEY}), stream(wire.events("chat")[0], wire.event(error, False))
    )
    for got, status in ((await gateway.call(), 403), (await gateway.call(stream=True), 200)):
        assert (got.status, b"Flagged, from [redacted]" in got.body) == (status, True)
        assert "x-echo" not in got.headers


async def test_an_unreachable_provider_costs_nothing(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gateway = await start(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        got = await gateway.call()
    assert (got.status, got.message) == (502, "The provider `p` can't be reached: connection refused.")
    assert await gateway.metric("gateway_upstream_attempts_total", outcome="unreachable") == 3
    assert (await gateway.usage())["usd"] == 0


async def test_retries_obey_the_hint_and_are_one_call(start, provider, clock):
    gateway = await start(key={"limits": {"requests": "1/day"}})
    provider.will(drop, reply(status=503, headers={"retry-after-ms": "2000"}))
    assert (await gateway.call()).status == 200
    assert (clock.slept[0] <= 0.25, 2 <= clock.slept[1] <= 2.5) == (True, True)
    assert len({seen.body for seen in provider.seen}) == 1
    usage = await gateway.usage()
    assert (len(provider.seen), usage["requests"], usage["usd"]) == (3, 1, 0.00022)


@pytest.mark.parametrize(
    "action",
    [
        reply(status=400),
        reply(status=500, headers={"x-should-retry": "false"}),
        reply({"error": {"code": "insufficient_quota"}}, 429),
        reply({"error": {"code": "project_spend_limit_exceeded"}}, 429),
        reply(status=503, headers={"retry-after": "Wed, 21 Oct 2099 07:28:00 GMT"}),
        stream(wire.events("chat")[0], DROP),
    ],
)
async def test_what_is_not_retried(gateway, provider, action):
    provider.will(action)
    await gateway.call(stream=True)
    assert len(provider.seen) == 1


async def test_every_attempt_that_was_begun_is_charged(gateway, provider):
    provider.will(stream(DROP))
    await gateway.call("messages", stream=True)
    usage, prompt = await gateway.usage(), -(-len(provider.seen[0].body) // 4)
    assert (usage["input_tokens"], usage["estimated_usd"]) == (prompt + 10, prompt * 2 / 1e6)


@pytest.mark.parametrize(
    ("action", "streamed"),
    [(hang, False), (stream(HANG), True), (stream(wire.events("chat")[0], HANG), True)],
)
async def test_a_hang_up_closes_the_providers_socket_and_reserves_nothing(start, provider, action, streamed):
    gateway = await start(team=ONE_AT_A_TIME)
    provider.will(action)
    call = asyncio.create_task(gateway.call(stream=streamed))
    await until(lambda: provider.seen)
    assert (await gateway.call()).status == 429
    call.cancel()
    await until(provider.seen[0].hung_up.is_set)
    assert (await gateway.usage())["estimated_usd"] > 0
    assert (await gateway.call()).status == 200
    assert len(provider.seen) == 2
    assert await gateway.metric("gateway_requests_total", outcome="cancelled") == 1


async def test_a_silent_provider_times_out(start, provider, clock):
    gateway = await start(team=ONE_AT_A_TIME, stack=NO_RETRY)
    provider.will(stream(b": a comment is no event\n\n", HANG))
    call = asyncio.create_task(gateway.call(stream=True))
    await until(lambda: provider.seen)
    clock.advance(600)
    assert ((await call).status, (await call).code) == (504, "upstream_error")
    await until(provider.seen[0].hung_up.is_set)
    assert await gateway.metric("gateway_upstream_attempts_total", outcome="timeout") == 1
    assert (await gateway.call()).status == 200


async def test_a_stream_may_last_but_not_fall_silent(start, provider, clock):
    gateway, go_on, events = await start(team=ONE_AT_A_TIME), asyncio.Event(), wire.events("chat")
    provider.will(stream(events[0], go_on, events[1], HANG))
    async with gateway.open(PATHS["chat"], wire.request("chat", stream=True)) as response:
        clock.advance(299)
        go_on.set()
        await response.content.readexactly(len(events[0] + events[1]))
        clock.advance(299)
        assert (await gateway.call()).status == 429
        clock.advance(1)
        assert b"silent for 300 s" in await response.read()
    assert (await gateway.call()).status == 200


async def test_a_reader_that_stalls_pauses_the_provider_and_is_cut_off(start, provider, clock):
    gateway, sent = await start(team=ONE_AT_A_TIME, stack=[*NO_RETRY[:-1], {"timeout": {"idle": "1s"}}]), []

    async def flood(request, seen):
        response = await stream()(request, seen)
        for _ in range(2000):
            sent.append(await response.write(wire.events("chat", words=["x" * 100_000])[1]))
        return response

    provider.will(flood)
    body = json.dumps(wire.request("chat", stream=True)).encode()
    async with gateway.socket(raw_head(PATHS["chat"], len(body)) + body) as (reader, _):
        assert (await read_response(reader)).status == 200
        progress = 0
        while progress < len(sent):
            progress = len(sent)
            await asyncio.sleep(0.2)
        assert progress < 500
        clock.advance(30)
        assert (await gateway.call()).status == 429
        clock.advance(60)
        await until(provider.seen[0].hung_up.is_set)
    assert await gateway.metric("gateway_requests_total", outcome="cancelled") == 1
    assert (await gateway.call()).status == 200


@pytest.mark.slow
async def test_a_slow_reader_gets_everything(gateway, provider):
    events = wire.events("messages", words=["x" * 50_000] * 400)
    provider.will(stream(*events))
    async with gateway.open(PATHS["messages"], wire.request("messages", stream=True)) as response:
        await asyncio.sleep(0.3)  # long enough for every buffer on the way to fill
        assert await response.read() == b"".join(events)


async def test_a_502_or_an_unknown_model_reserves_nothing(start, provider):
    gateway = await start(team=ONE_AT_A_TIME, stack=NO_RETRY)
    provider.will(reply(status=502))
    statuses = [(await gateway.call(model=name)).status for name in ("m", "m", "unknown", "m")]
    assert statuses == [502, 200, 404, 200]


@pytest.mark.slow
async def test_after_500_mixed_calls_nothing_is_held_and_the_books_agree(start, provider):
    limits = {"limits": {"concurrency": 40, "tokens": "1B/min"}, "budget": {"usd": "1000/day"}}
    gateway, chance, room = await start(team=limits), random.Random(7), asyncio.Semaphore(20)

    async def by_prompt(request, seen):
        events = wire.events(seen.dialect)
        actions = {
            b"fail": reply(status=500),
            b"break": stream(*events[:3], DROP),
            b"leave": stream(*events[:3], HANG),
        }
        return await next((each for word, each in actions.items() if word in seen.body), answer())(
            request, seen
        )

    async def one(dialect, fate, streamed):
        async with room:
            if fate == "leave":
                await gateway.leave_after(dialect, b"".join(wire.events(dialect)[:3]), prompt=fate)
            else:
                await gateway.call(dialect, prompt=fate, stream=streamed)

    provider.otherwise = by_prompt
    fates = ("ok", "ok", "fail", "break", "leave")
    await asyncio.gather(
        *(one(chance.choice(DIALECTS), chance.choice(fates), chance.random() < 0.7) for _ in range(500))
    )
    usage = await gateway.settled(500)
    assert (usage["requests"], usage["held_tokens"], usage["held_usd"]) == (500, 0, 0)
    assert await gateway.metric("gateway_requests_total") == 500
    assert await gateway.metric("gateway_in_flight") == 0
    assert await gateway.metric("gateway_cost_usd_total") == usage["usd"]
    for kind in ("input", "output"):
        assert await gateway.metric("gateway_tokens_total", kind=kind) == usage[f"{kind}_tokens"]
    limits = {each["kind"]: each for each in (await gateway.send("/v1/usage")).json["limits"]}
    assert (limits["concurrency"]["remaining"], limits["budget"]["spent"]) == (40, usage["usd"])
