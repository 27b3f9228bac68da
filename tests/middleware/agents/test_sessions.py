"""Sessions and memories on every store: durable, private, locked, cancelled, paused and expired."""

import asyncio
import json
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest

from gateway.host import Host
from middleware import Refusal
from tests.support import toys
from tests.support.agents import calls, heard, hosting, resume, says, session, turn
from tests.support.gateway import OTHER_KEY, served, until
from tests.support.ledger import rows
from tests.support.provider import Provider, reply
from tests.support.servers import on_both_stores, on_every_store, on_redis

pytestmark = pytest.mark.usefixtures("agent_setup")

TURNS = "/v1/agents/helper/turns"
HERE = {"PYTHONPATH": str(Path(__file__).parents[3])}


async def status_is(gateway, name, status):
    async def reached():
        return (await session(gateway, name)).get("status") == status

    await until(reached)


@on_every_store
async def test_a_session_outlives_the_process_and_is_its_teams_alone(start, provider):
    config = hosting({"add": {}})
    provider.will(says("Adding.", ("add", {"a": 1}), thinks=True))
    name = (await turn(await start(**config), "One", user="ada"))["session"]
    gateway = await start(**config)
    for method, path, body in [
        ("GET", f"/v1/sessions/{name}", None),
        ("DELETE", f"/v1/sessions/{name}", None),
        ("POST", f"/v1/sessions/{name}/resume", {}),
        ("POST", f"/v1/sessions/{name}/cancel", {}),
        ("POST", TURNS, {"input": "Hi", "session": name}),
    ]:
        assert (await gateway.send(path, body, method=method, key=OTHER_KEY)).status == 404
    assert (await gateway.send("/v1/sessions", key=OTHER_KEY)).json["sessions"] == []

    await turn(gateway, "Two", session=name)
    stored = await session(gateway, name)
    assert (stored["status"], stored["agent"], stored["user"]) == ("completed", "helper", "ada")
    assert [each["content"] for each in stored["transcript"]] == [
        "One",
        "Adding.",
        "2",
        "Done.",
        "Two",
        "Done.",
    ]
    assert stored["transcript"][1]["tool_calls"] == [{"id": "call_1_0", "tool": "add", "arguments": {"a": 1}}]
    assert (await resume(gateway, name))["output"] == "Done."
    assert (await gateway.send(f"/v1/sessions/{name}", method="DELETE")).status == 200
    assert (await gateway.send(f"/v1/sessions/{name}")).status == 404
    assert len(provider.seen) == 3


@on_every_store
async def test_sessions_are_listed_in_pages_and_expire(start, provider, clock):
    gateway = await start(session_retention="7d", **hosting())
    for name in "abcde":
        await turn(gateway, name, session=name)
        clock.advance(86_400 * (name in "ab"))
    await turn(gateway, "theirs", session="a", key=OTHER_KEY)
    assert heard(provider.seen[-1]).items == [("user", "theirs")]

    async def listed():
        names, query = [], ""
        while query is not None:
            page = (await gateway.send(f"/v1/sessions?limit=2{query}")).json
            names += [each["session"] for each in page["sessions"]]
            query = page["next"] and f"&after={page['next']}"
        return "".join(names)

    assert await listed() == "edcba"
    await turn(gateway, session="a")
    clock.advance(6 * 86_400)
    assert (await listed(), (await gateway.send("/v1/sessions/b")).status) == ("edca", 404)
    await turn(gateway, "afresh", session="b")
    assert heard(provider.seen[-1]).items == [("user", "afresh")]


async def test_what_has_expired_is_removed(start, redis, tmp_path, clock, provider):
    for store in ("sqlite:///scallion.db", redis.url):
        provider.will(calls(("remember", {"fact": "private words"})))
        await turn(await start(store=store, **hosting(memory=True)), "private words", user="ada")
        clock.advance(366 * 86_400)
        await start(store=store, **hosting())
        await until(lambda: redis.client.keys("*sessions*") in ([], [b"{scallion:sessions}:format"]))
    await start.stop()
    assert [rows(tmp_path, f"SELECT * FROM {table}") for table in ("sessions", "session_log", "facts")] == [
        []
    ] * 3


@on_both_stores
@pytest.mark.parametrize("how", ["route", "hang-up", "delete"])
async def test_a_turn_that_is_cancelled_with_calls_open_leaves_a_valid_session(start, provider, log, how):
    gateway = await start(
        **hosting({"add": {}, "charge": {}, "wait": {"idempotent": True}}, max_parallel_tools=2)
    )
    provider.will(
        calls(("add", {"a": 1}), ("charge", {"gate": "x"}), ("wait", {"gate": "x"}), ("add", {"a": 2}))
    )
    running = asyncio.create_task(turn(gateway, session="s", stream=True))
    await until(lambda: len(log) == 3)
    busy = await gateway.send(TURNS, {"input": "Hi", "session": "s"})
    assert (busy.status, busy.code, (await session(gateway, "s"))["status"]) == (
        409,
        "session_busy",
        "running",
    )
    if how == "hang-up":
        running.cancel()
        await status_is(gateway, "s", "cancelled")
    else:
        got = await (
            gateway.send("/v1/sessions/s/cancel", b"")
            if how == "route"
            else gateway.send("/v1/sessions/s", method="DELETE")
        )
        result = await running
        assert (got.status, result["status"]) == (200, "cancelled")
        assert Counter(each["type"] for each in result["events"])["tool_result"] == 4
    assert (await turn(gateway, "Again.", session="s"))["status"] == "completed"
    after = heard(provider.seen[-1])
    if how != "delete":
        done, unknown, *unrun = after.results.values()
        assert (done, "outcome is unknown" in unknown, ["no result" in each for each in unrun]) == (
            "2",
            True,
            [True] * 2,
        )
    assert (after.items[-1], len(after.items), len(log)) == (
        ("user", "Again."),
        1 if how == "delete" else 10,
        3,
    )


@pytest.mark.slow
@on_both_stores
async def test_a_turn_that_outlasts_the_drain_gets_its_result_and_can_be_resumed(write_config, provider):
    config = write_config(drain="100ms", **hosting({"charge": {}}))
    provider.will(calls(("charge", {"gate": "never"})))
    async with served("serve", "-c", config, env=HERE) as gateway:
        running = asyncio.create_task(turn(gateway, session="s"))

        async def has_called():
            return len((await session(gateway, "s")).get("transcript", ())) == 2

        await until(has_called)
        gateway.process.terminate()
        assert ((await running)["status"], await gateway.process.wait()) == ("failed", 0)
    async with served("serve", "-c", config, env=HERE) as gateway:
        assert (await resume(gateway, "s"))["status"] == "completed"
        assert "outcome is unknown" in heard(provider.seen[-1]).last_results[0]


@on_every_store
async def test_a_question_pauses_as_stored_data_and_its_answer_goes_on(start, provider, log):
    config = hosting({"add": {}}, questions=True)
    provider.will(
        calls(("ask_user", {"question": "Which?"}), ("add", {"a": 1}), ("ask_user", {"question": "When?"}))
    )
    paused = await turn(await start(**config), stream=True)
    which, when = paused["pending"]
    assert (paused["status"], which["kind"], which["arguments"]) == (
        "paused",
        "question",
        {"question": "Which?"},
    )
    gateway, name = await start(**config), paused["session"]
    assert (
        (await session(gateway, name))["pending"]
        == (await resume(gateway, name))["pending"]
        == paused["pending"]
    )
    for answers in ("Red.", {"made-up": "Red."}):
        assert (await gateway.send(f"/v1/sessions/{name}/resume", {"answers": answers})).status == 400
    for _ in range(2):
        assert (await resume(gateway, name, answers={when["id"]: "Now."}))["pending"] == [which]
    for _ in range(2):
        assert (await resume(gateway, name, answers="Red."))["status"] == "completed"
    assert (heard(provider.seen[1]).last_results, len(provider.seen), len(log)) == (
        ["Red.", "2", "Now."],
        2,
        1,
    )

    provider.will(calls(("ask_user", {"question": "Sure?"})))
    assert [(await turn(gateway, session=name))["status"] for _ in range(2)] == ["paused", "completed"]


async def test_an_answer_can_be_given_again_if_its_resume_failed(start, provider):
    gateway = await start(**hosting(questions=True, before_step="tests.support.toys:fail_once"))
    provider.will(calls(("ask_user", {"question": "Which?"})))
    answers = {(await turn(gateway, session="s"))["pending"][0]["id"]: "Red."}
    toys.gates["fail"].set()
    assert [(await resume(gateway, "s", answers=answers))["status"] for _ in range(2)] == [
        "failed",
        "completed",
    ]
    assert heard(provider.seen[-1]).last_results == ["Red."]


@pytest.mark.slow
@on_both_stores
async def test_large_inputs_at_once_are_all_stored(start):
    gateway = await start(**hosting())
    results = await asyncio.gather(*(turn(gateway, "x" * 3 * 2**20) for _ in range(6)))
    assert {
        len((await session(gateway, each["session"]))["transcript"][0]["content"]) for each in results
    } == {3 * 2**20}


@on_every_store
async def test_a_memory_is_of_one_user_of_one_team_and_can_be_deleted(start, provider):
    config = hosting(memory=True)
    provider.will(
        calls(*(("remember", {"fact": fact}) for fact in ("Likes tea.", 'Says "hi".', "Likes tea.", "")))
    )
    await turn(await start(**config), user="ada é")
    gateway, memories = await start(**config), "/v1/memories?user=ada%20%C3%A9"

    async def knows(**fields):
        await turn(gateway, **fields)
        return "Likes tea." in heard(provider.seen[-1]).items[0][1]

    assert [await knows(user="ada é"), await knows(user="ada"), await knows(user="ada é", key=OTHER_KEY)] == [
        True,
        False,
        False,
    ]
    assert (await knows(), heard(provider.seen[-1]).tools) == (False, {})
    listed = {each["text"]: each["id"] for each in (await gateway.send(memories)).json["memories"]}
    assert listed.keys() == {"Likes tea.", 'Says "hi".'}
    one = memories.replace("?", f"/{listed['Likes tea.']}?")
    assert [
        (await gateway.send(one, method="DELETE", **key)).status for key in ({"key": OTHER_KEY}, {}, {})
    ] == [404, 200, 404]
    assert not await knows(user="ada é")
    provider.will(calls(*(("remember", {"fact": str(number)}) for number in range(200))))
    await turn(gateway, user="ada é")
    assert sum("200 facts already" in result for result in heard(provider.seen[-1]).last_results) == 1
    assert (await gateway.send(memories, method="DELETE")).json == {"deleted": 200}


@pytest.mark.slow
@on_redis
async def test_any_replica_takes_the_next_turn_or_cancels_the_running_one(write_config, provider):
    config = write_config(lease="500ms", **hosting({"wait": {}}))
    async with (
        served("serve", "-c", config, env=HERE) as one,
        served("serve", "-c", config, env=HERE) as other,
    ):
        for number, gateway in enumerate([one, other] * 10):
            await turn(gateway, str(number), session="s")
            assert len(heard(provider.seen[-1]).items) == 2 * number + 1
        raced = await asyncio.gather(
            *(each.send(TURNS, {"input": "Hi", "session": "raced"}) for each in [one, other] * 10)
        )
        assert (
            len((await session(one, "raced"))["transcript"])
            == 2 * Counter(each.status for each in raced)[200]
            > 0
        )

        provider.will(calls(("wait", {"gate": "never"})))
        running = asyncio.create_task(turn(one, session="s"))
        await status_is(other, "s", "running")
        for _ in range(12):  # leases run on Redis's clock
            await asyncio.sleep(0.1)
            assert (await other.send(TURNS, {"input": "Hi", "session": "s"})).status == 409
        assert (
            (await other.send("/v1/sessions/s/cancel", b"")).json["status"]
            == (await running)["status"]
            == "cancelled"
        )


@pytest.mark.slow
@on_redis
async def test_a_replica_that_lost_its_lease_cannot_write(write_config, provider, log):
    config, gate = hosting({"add": {}}), asyncio.Event()

    async def late(request, seen):
        await gate.wait()
        return await calls(("add", {"a": 1}))(request, seen)

    provider.will(late)
    async with served("serve", "-c", write_config(lease="300ms", **config), env=HERE) as stalled:
        running = asyncio.create_task(stalled.send(TURNS, {"input": "Pay.", "session": "s"}))
        await until(lambda: provider.seen)
        await stalled.usage()
        stalled.process.send_signal(signal.SIGSTOP)
        async with Host(write_config(**config)) as host:
            await until(lambda: _taken_up(host))
        stalled.process.send_signal(signal.SIGCONT)
        gate.set()
        assert (await running).status == 409
        assert [each["content"] for each in (await session(stalled, "s"))["transcript"]] == ["Pay.", "Done."]
        assert await stalled.metric("gateway_tool_calls_total", outcome="ok") == 0


async def _taken_up(host):
    with suppress(Refusal):
        return await host.resume("s", team="a")
    return None


@pytest.mark.slow
async def test_while_sessions_cannot_be_stored_no_turn_is_acknowledged_and_no_result_is_lost(
    start, redis, provider, log
):
    gateway = await start(store={"sessions": redis.url}, **hosting({"charge": {}}))
    provider.will(calls(("charge", {"gate": "x"})))
    running = asyncio.create_task(gateway.send(TURNS, {"input": "Pay.", "session": "s"}))
    await until(lambda: log)
    redis.freeze()
    toys.gates["x"].set()
    assert [(await running).code, (await gateway.send(TURNS, {"input": "Hi"})).code] == [
        "store_unavailable"
    ] * 2
    redis.thaw()
    await status_is(gateway, "s", "failed")
    assert (await resume(gateway, "s"))["status"] == "completed"
    assert (heard(provider.seen[-1]).last_results, len(log)) == (["x opened"], 1)


@pytest.mark.slow
@on_both_stores
@pytest.mark.parametrize("moment", ["before", "after"])
async def test_killed_at_every_stored_step_a_turn_resumes_and_repeats_nothing_it_must_not(
    write_config, provider, moment
):
    """A layer's module makes the gateway kill itself at the write that the input names."""

    async def model(request, seen):
        steps = [calls(("pay", {"n": 1}), ("look", {"n": 2})), calls(("pay", {"n": 3})), says("Done.")]
        return await steps[{0: 0, 2: 1, 3: 2}[len(heard(seen).results)]](request, seen)

    provider.otherwise = model
    async with Provider().running() as shop:
        shop.otherwise, http = reply(b"ok"), {"python": None, "http": shop.url}
        tools = {"pay": http, "look": http | {"idempotent": True}}
        stack = {"turn": [f"tests.support.killer:{moment}"]}
        config = write_config(lease="200ms", **hosting(tools, max_parallel_tools=1, stack=stack))
        previous, finished = None, False
        for write in range(1, 20):
            async with served("serve", "-c", config, env=HERE) as gateway:
                if previous is not None:
                    await _check_resumed(
                        gateway, provider, shop, previous, stored=moment == "after" or previous > 1
                    )
                provider.seen.clear()
                shop.seen.clear()
                previous = write
                with suppress(aiohttp.ClientError):
                    finished = (await turn(gateway, str(write), session=str(write)))["status"] == "completed"
                    break
    assert (finished, write) == (True, 8)


async def _check_resumed(gateway, provider, shop, write, stored):
    if not stored:
        assert (await gateway.send(f"/v1/sessions/{write}")).status == 404
        return
    before = (await session(gateway, write))["transcript"]
    replies, asked_before = sum(each["role"] == "assistant" for each in before), len(provider.seen)
    assert (await resume(gateway, write, wait="10s"))["output"] == "Done."
    assert len(provider.seen) - asked_before == 3 - replies
    transcript = (await session(gateway, write))["transcript"]
    assert transcript[: len(before)] == before
    ran = Counter(json.loads(seen.body)["n"] for seen in shop.seen)
    first, looked, second = (each["content"] for each in transcript if each["role"] == "tool")
    for number, result in ((1, first), (3, second)):
        assert ran[number] == 1 if result == "ok" else ran[number] <= 1 and "outcome is unknown" in result
    assert (looked, len({seen.headers["idempotency-key"] for seen in shop.seen if b"2" in seen.body})) == (
        "ok",
        1,
    )
    assert ran[2] == 1 or sum(each["role"] == "tool" for each in before) < 2
