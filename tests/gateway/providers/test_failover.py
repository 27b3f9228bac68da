"""Several targets, keys and models behind one name."""

import asyncio
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress

import anthropic
import openai
import pytest

from tests.support import wire
from tests.support.agents import hosting, says, turn
from tests.support.gateway import NO_RETRY, OTHER_KEY, PRICE, served, until
from tests.support.provider import DROP, answer, drop, hang, reply, stream
from tests.support.servers import free_port, on_both_stores, on_redis


async def servers(gateway, count=1, **fields):
    return "".join([(await gateway.call(**fields)).headers["x-gateway-provider"] for _ in range(count)])


FAULTS = {
    "a bare 429": reply(b"", 429),
    "500": reply({}, 500, {"x-should-retry": "false"}),
    "our key refused": reply({}, 401),
    "no credit": reply({}, 402),
    "Gemini's refusal of our key": reply([{"error": {"message": "API key not valid."}}], 400),
    "dropped": drop,
    "dropped after its head": stream(DROP),
    "malformed": stream(b"data: {oops\n\n"),
    "an error in a 200": reply({"error": {"message": "Overloaded", "code": 503}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dialect, streams", [("chat", False), ("responses", True), ("messages", True)])
async def test_a_targets_failure_before_output_goes_to_the_next(
    start, two, provider, spare, fault, dialect, streams
):
    gateway = await start(**two())
    provider.will(FAULTS[fault])
    assert await gateway.sdk_text(dialect, stream=streams) == wire.TEXT
    assert spare.seen[0].body == provider.seen[0].body
    usage = await gateway.settled()
    assert (usage["requests"], usage["usd"] - usage["estimated_usd"]) == (1, pytest.approx(0.00022))
    assert bool(usage["estimated_usd"]) == (fault in ("dropped after its head", "malformed"))
    assert await gateway.metric("gateway_cost_usd_total", provider="p") == usage["estimated_usd"]
    assert await gateway.metric("gateway_cost_usd_total", provider="q") == 0.00022


@pytest.mark.parametrize("dialect", wire.DIALECTS)
async def test_after_output_there_is_no_failover(start, two, provider, spare, dialect):
    gateway = await start(**two())
    provider.otherwise = stream(*wire.events(dialect)[:4], DROP)
    for _ in range(3):
        with pytest.raises((openai.APIError, anthropic.APIError)):
            await gateway.sdk_text(dialect, stream=True)
    assert (len(spare.seen), await servers(gateway), len(provider.seen)) == (0, "q", 3)


async def test_a_clients_mistake_or_hang_up_neither_trips_nor_fails_over(start, two, provider, spare):
    gateway = await start(**two(breaker={"failures": 1}))
    provider.will(
        *(reply({"error": {"message": "No."}}, status) for status in (400, 403, 404, 413, 422)), hang
    )
    assert await gateway.statuses(5) == [400, 403, 404, 413, 422]
    leaving = asyncio.create_task(gateway.call())
    await until(lambda: provider.active)
    leaving.cancel()
    await until(provider.seen[-1].hung_up.is_set)
    assert (await servers(gateway), spare.seen) == ("p", [])


async def test_each_target_has_its_own_deadline(start, two, provider, spare, clock):
    gateway = await start(**two(stack=[*NO_RETRY[:-1], "retry", {"timeout": {"first_event": "10s"}}]))
    provider.will(hang)
    spare.will(answer(after=(go_on := asyncio.Event())))
    asking = asyncio.create_task(servers(gateway))
    await until(lambda: provider.active)
    clock.advance(10)
    await until(lambda: spare.active)
    clock.advance(9)
    go_on.set()
    assert (await asking, await gateway.metric("gateway_upstream_attempts_total", outcome="timeout")) == (
        "q",
        1,
    )


async def test_connecting_has_a_deadline(start, two):
    async with await asyncio.start_server(lambda *streams: silent.append(streams), "127.0.0.1", 0) as server:
        silent, url = [], f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        gateway = await start(base_url=url, stack=[{"timeout": {"connect": "50ms"}}])
        assert "no connection within 0.05 s" in (await gateway.call()).message
        for _, writer in silent:
            writer.close()


async def test_a_circuit_opens_and_closes_again_after_one_probe(start, two, provider, clock):
    gateway = await start(**two())
    provider.will(*[reply({}, 500)] * 4)
    assert (await servers(gateway, 6), len(provider.seen)) == ("qqqqqq", 3)
    assert await gateway.metric("gateway_targets_resting", provider="p") == 1
    clock.advance(5)
    assert (await servers(gateway, 2), len(provider.seen)) == ("qq", 4)
    clock.advance(9)
    assert await servers(gateway) == "q"
    clock.advance(1)
    provider.will(answer(after=(go_on := asyncio.Event())))
    probe = asyncio.create_task(servers(gateway))
    await until(lambda: provider.active)
    assert await servers(gateway, 2) == "qq"
    go_on.set()
    assert (await probe, await servers(gateway, 2), await gateway.metric("gateway_targets_resting")) == (
        "p",
        "pp",
        0,
    )


async def test_a_probe_that_proves_nothing_makes_way_for_another(start, two, provider, clock):
    gateway = await start(**two(breaker={"failures": 1, "cooldown": "1s"}))
    provider.will(reply({}, 500), reply({}, 400))
    await gateway.call()
    clock.advance(1)
    assert await servers(gateway, 2) == "pp"


async def test_a_wait_hint_is_honoured_whatever_an_older_call_proves(start, two, provider, spare, clock):
    gateway = await start(**two())
    provider.will(answer(after=(go_on := asyncio.Event())), reply({}, 429, {"retry-after": "30"}))
    older = asyncio.create_task(servers(gateway))
    await until(lambda: provider.active)
    assert await servers(gateway) == "q"
    go_on.set()
    clock.advance(29)
    assert (await older, await servers(gateway)) == ("p", "q")
    spare.will(reply({}, 429, {"retry-after": "20"}))
    first, second = await gateway.call(), await gateway.call()
    assert [(each.status, each.headers["retry-after"]) for each in (first, second)] == [
        (429, "20"),
        (429, "1"),
    ]
    clock.advance(1)
    assert (len(provider.seen), len(spare.seen), await servers(gateway)) == (2, 3, "p")


async def test_open_circuits_are_still_tried_and_retry_goes_round_again(start, two, provider, spare):
    gateway = await start(**two(breaker={"failures": 1}, stack=[{"retry": {"attempts": 2, "backoff": 0}}]))
    provider.will(reply({}, 500), reply({}, 500))
    spare.will(reply({}, 500))
    assert (await servers(gateway), len(provider.seen), len(spare.seen)) == ("q", 2, 2)


async def test_conversations_are_shared_out_by_weight(start, two):
    gateway = await start(**two("weighted"))
    shares = Counter([await servers(gateway, prompt=f"Question {n}") for n in range(300)])
    assert 200 < shares["p"] < 250


@pytest.mark.slow
@pytest.mark.parametrize("dialect", wire.DIALECTS)
@pytest.mark.parametrize("by", ["x-claude-code-session-id", "prompt_cache_key", "its opening"])
async def test_a_conversation_stays_on_one_target_on_every_replica(start, two, dialect, by):
    def asked(number, step):
        text = f"Task {number if by == 'its opening' else step}"
        marked = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
        more = [{"role": "assistant", "content": "So?"}, {"role": "user", "content": "Go on."}] * step
        history = [{"role": "user", "content": text if step else marked}, *more]
        fields = {"input" if dialect == "responses" else "messages": history}
        named = {by: f"s{number}"}
        return fields | {"its opening": {}, "prompt_cache_key": named}.get(by, {"headers": named})

    seen = set()
    for step in range(3):
        gateway = await start(**two("weighted"))
        seen.add("".join([await servers(gateway, dialect=dialect, **asked(n, step)) for n in range(16)]))
    assert (len(seen), set(*seen)) == (1, {"p", "q"})


async def test_a_target_of_the_clients_dialect_comes_first_and_gets_its_bytes(start, two, provider, spare):
    gateway = await start(**two(p={"dialects": ["messages"]}))
    await gateway.send("/v1/chat/completions", sent := b'{ "model": "m", "messages": [], "made_up": 1.0 }')
    assert (spare.seen[0].body, provider.seen) == (sent, [])
    spare.otherwise = reply({"error": {"message": "Down."}}, 503)
    assert (await servers(gateway), (await gateway.call(n=2)).message) == ("p", "Down.")


async def test_a_fallback_is_priced_as_itself_and_its_reservation_covers_that(start, two, provider, spare):
    gateway = await start(**two("fallback", team={"budget": {"usd": "0.005/day", "enforce": "strict"}}))
    provider.otherwise = reply({}, 503)
    spare.otherwise = answer(after=(go_on := asyncio.Event()))
    asking = [asyncio.create_task(gateway.call(max_tokens=20)) for _ in range(10)]
    await until(lambda: spare.active + sum(each.done() for each in asking) == 10)
    go_on.set()
    served = [each for each in await asyncio.gather(*asking) if each.status == 200]
    assert ([each.headers["x-gateway-fallback"] for each in served], spare.seen[0].json["model"]) == (
        ["other"] * 2,
        "other",
    )
    assert (await gateway.usage())["usd"] == 0.0044


async def test_a_fallback_never_reaches_a_model_that_the_key_may_not_use(start, two, provider, spare):
    gateway = await start(**two("fallback", **hosting(team={"models": ["m"]})))
    provider.otherwise = reply({}, 503)
    assert ((await gateway.call()).status, (await turn(gateway))["status"], spare.seen) == (503, "failed", [])
    assert (await gateway.call(key=OTHER_KEY)).status == 200


async def test_fallbacks_go_in_order_then_theirs_and_a_circle_ends(start, provider):
    chains = {"m": ["b", "wild-c"], "b": ["d", "m"], "wild-*": [], "d": ["b"]}
    models = {
        name: {"targets": [{"provider": "p"}], "fallbacks": each, "price": PRICE}
        for name, each in chains.items()
    }
    provider.otherwise = reply({}, 503)
    assert (await (await start(models=models, stack=NO_RETRY)).call()).status == 503
    assert [each.json["model"] for each in provider.seen] == ["m", "b", "wild-c", "d"]


async def test_a_target_without_a_price_is_not_free_under_a_budget(start, two, provider, spare):
    config = two(team={"budget": {"usd": "1/day"}})
    config["models"]["m"]["targets"][0]["price"] = config["models"]["m"].pop("price")
    gateway = await start(**config)
    provider.otherwise = reply({}, 503)
    assert ((await gateway.call()).status, len(spare.seen), await servers(gateway, key=OTHER_KEY)) == (
        503,
        0,
        "q",
    )


async def test_several_keys_share_the_load_and_stand_in_for_each_other(start, provider):
    async def refuse_one(request, seen):
        refused = seen.headers["authorization"] == "Bearer revoked-key"
        return await (reply({}, 401) if refused else answer())(request, seen)

    provider.otherwise = refuse_one
    gateway = await start(provider={"api_key": ["first-key", "revoked-key", "third-key"]})
    assert [(await gateway.call(prompt=f"{n}")).status for n in range(40)] == [200] * 40
    used = Counter(each.headers["authorization"][7:] for each in provider.seen)
    assert (used["revoked-key"], min(used["first-key"], used["third-key"]) > 10) == (3, True)


@on_both_stores
async def test_provider_side_state_returns_to_the_key_that_holds_it(start, two, provider, spare):
    config = two("weighted", p={"api_key": ["first-key", "second-key"]})
    holders = {}

    async def keeping(request, seen):
        holder = seen.headers.get("authorization")
        if wanted := seen.json.get("previous_response_id") if seen.body else seen.target.rpartition("/")[2]:
            return await reply(wire.whole("responses"), 200 if holders[wanted] == holder else 404)(
                request, seen
            )
        holders[f"resp_n{len(holders)}"] = holder
        return await answer(name=f"n{len(holders) - 1}")(request, seen)

    provider.otherwise = spare.otherwise = keeping
    gateway = await start(**config)
    names = [(await gateway.call("responses", prompt=f"{n}")).json["id"] for n in range(16)]
    config["providers"]["p"]["api_key"].reverse()
    gateway = await start(**config)
    for name in names:
        assert (await gateway.call("responses", previous_response_id=name)).status == 200
        assert (await gateway.send(f"/v1/responses/{name}")).status == 200
        assert (await gateway.call("responses", previous_response_id=name, key=OTHER_KEY)).status == 404
    assert len(set(holders.values())) == 3
    spare.otherwise, before = reply({}, 503), len(provider.seen)
    on_spare = next(name for name in names if holders[name] is None)
    assert ((await gateway.call("responses", previous_response_id=on_spare)).status, len(provider.seen)) == (
        503,
        before,
    )


@on_both_stores
@pytest.mark.parametrize("quota", [{"requests": "3/min"}, {"tokens": "110/min"}])
async def test_traffic_moves_on_before_a_quota_is_passed(start, two, clock, quota):
    gateway = await start(**two(p={"limits": quota}))
    assert await servers(gateway, 5, max_tokens=20) == "pppqq"
    clock.advance(60)
    assert await servers(gateway, max_tokens=20) == "p"
    usage = await gateway.usage(None)
    assert (usage["requests"], usage["output_tokens"], usage["held_tokens"]) == (6, 120, 0)


@on_both_stores
async def test_a_quota_covers_every_name_for_its_model_and_its_refusal_takes_nothing(start, provider):
    quotas = [{"name": "big", "models": ["m"], "requests": "2/min"}, {"concurrency": 1}]
    gateway = await start(provider={"limits": quotas}, team={"limits": {"requests": "3/min"}})
    got = [await gateway.call(model=name) for name in ("m", "alias", "m", "alias", "wild-1")]
    assert [each.status for each in got] == [200, 200, 429, 429, 200]
    assert (got[2].headers["x-gateway-limit"], got[2].headers["retry-after"]) == (
        "provider:p:requests/min:big",
        "30",
    )


@pytest.mark.slow
async def test_a_reservation_on_a_quota_is_nobodys_spend_after_a_crash(write_config, provider):
    path = write_config(provider={"limits": {"tokens": "1M/min"}})
    provider.will(hang)
    async with served("serve", "--config", path) as gateway:
        asking = asyncio.create_task(gateway.call())
        await until(lambda: provider.active)
        await gateway.call()
        await gateway.send(f"{gateway.admin_url}/admin/ledger", key="admin-secret")  # which saves
        asking.cancel()
        gateway.process.kill()
    async with served("serve", "--config", path) as gateway:
        assert (await gateway.usage(None))["requests"] == 2


@pytest.mark.slow
@on_redis
async def test_replicas_share_a_quota(write_config, two, provider, spare):
    path = write_config(**two(p={"limits": {"requests": "20/day"}}))
    async with AsyncExitStack() as running:
        replicas = [await running.enter_async_context(served("serve", "--config", path)) for _ in range(2)]
        got = await asyncio.gather(*(each.call() for each in replicas * 40))
    assert ({each.status for each in got}, len(provider.seen), len(spare.seen)) == ({200}, 20, 60)


@pytest.mark.slow
async def test_under_load_with_one_of_two_targets_killed_no_call_fails_that_had_not_begun(start, two, spare):
    port, pipe = free_port(), asyncio.subprocess.PIPE
    doomed = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tests.support.provider", str(port), stdout=pipe, env={}
    )
    await doomed.stdout.readline()
    gateway = await start(**two("weighted", p={"base_url": f"http://127.0.0.1:{port}/v1"}))
    outcomes = []

    async def caller(number):
        for step in range(20):
            got = await gateway.call(prompt=f"{number} {step}", stream=bool(step % 2))
            outcomes.append(
                (got.status, got.headers.get("x-gateway-provider"), b'"error"' in got.body, got.body)
            )
            if len(outcomes) == 300:
                doomed.kill()

    try:
        await asyncio.gather(*map(caller, range(50)))
    finally:
        with suppress(ProcessLookupError):
            doomed.kill()
        await doomed.communicate()
    tally = Counter(each[:3] for each in outcomes)
    assert tally.keys() - {(200, "p", True)} == {(200, "p", False), (200, "q", False)}
    assert all(b"assistant" in body for _, _, failed, body in outcomes if failed)
    assert await gateway.metric("gateway_upstream_attempts_total", provider="p") > tally[200, "p", False]


async def test_what_one_caller_sends_opens_no_circuit_for_the_others(start, two, provider):
    gateway = await start(**two(breaker={"failures": 1}))
    refused = wire.event({"type": "response.failed", "response": {"error": {"code": "invalid_image_url"}}})
    provider.will(stream(refused), reply({"error": {"message": "Request too large for this model."}}, 429))
    assert (await gateway.call("responses", stream=True)).status == 400
    assert await servers(gateway, 2, headers={"openai-organization": "mine"}) == "qp"
    assert "openai-organization" not in provider.seen[-1].headers


async def test_encrypted_reasoning_returns_to_its_maker_or_is_left_out(start, two, provider, spare):
    gateway = await start(**two())
    provider.will(reply({}, 503))
    spare.will(says("Hm.", thinks=True), answer(), reply({}, 503))
    history = [{"role": "user", "content": "Hi"}]
    history += (await gateway.call("responses", input=history, store=False)).json["output"]
    assert await servers(gateway, dialect="responses", input=history, store=False) == "q"
    moved = await gateway.call("responses", input=history, store=False)
    assert (moved.headers["x-gateway-dropped"], provider.seen[1].json["input"]) == ("reasoning", history[::2])


async def test_json_that_cannot_be_read_for_reasoning_envelopes_is_a_clear_error(start, two):
    gateway = await start(**two(p={"dialects": ["messages"]}))
    got = await gateway.send(
        "/v1/chat/completions", b'{"model": "m", "messages": ["SCALLION_SEALED_REASONING_VERSION_1.", 1e999]}'
    )
    assert (got.status, "too deep or odd" in got.message) == (400, True)
