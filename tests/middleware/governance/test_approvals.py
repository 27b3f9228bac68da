"""Approvals and the audit log, on every store: asking, deciding, editing, expiry, bounds and races."""

import asyncio
import hashlib
import json
from contextlib import AsyncExitStack, closing

import pytest
from redis import Redis

from middleware.store import oversight
from middleware.store.redis.address import parse_redis_url
from tests.support.agents import SIGNATURE, calls, heard, hosting, resume, says, session, turn
from tests.support.gateway import ADMIN_KEY, KEY, OTHER_KEY, SCALLION, model, served, until
from tests.support.oversight import BY_WORD, SECRET, admin, audited, decide, guarded, pending
from tests.support.provider import Provider, reply
from tests.support.servers import on_both_stores, on_every_store, on_redis

pytestmark = pytest.mark.usefixtures("agent_setup")

GATED = [
    {"tool": "add", "arguments": {"a": {"gt": 100}}, "effect": "deny"},
    {"tool": "add", "effect": "require_approval"},
]
KEYS = {
    "listen": "127.0.0.1:0",
    "key": ADMIN_KEY,
    "keys": {
        "on-call": {"role": "approver", "sha256": hashlib.sha256(b"approves").hexdigest()},
        "eyes": {"role": "viewer", "secret": "views"},
    },
}


def gated(**overrides):
    return hosting({"add": {}, "repeat": {}}) | {"policy": GATED, "admin": KEYS} | overrides


async def paused(gateway, provider, *more, name="s"):
    provider.will(calls(("add", {"a": 2, "b": 3}), *more))
    result = await turn(gateway, session=name)
    assert (result["status"], result["stop_reason"]) == ("paused", "approval")
    return result["pending"][0]["id"]


def results(provider):
    return heard(provider.seen[-1]).last_results


@on_every_store
async def test_an_approved_call_runs_once_after_a_restart_and_its_siblings_do_not_run_again(
    start, provider, log
):
    config = hosting({"add": {}, "odd": {}}, team={"limits": {"concurrency": 1}}) | {
        "policy": GATED,
        "admin": KEYS,
    }
    gateway = await start(**config)
    name = await paused(gateway, provider, ("odd", {"how": "word"}))
    listed = {
        "id": name,
        "team": "a",
        "session": "s",
        "tool": "add",
        "arguments": {"a": 2, "b": 3},
        "expires": "2030-01-16T12:00:00Z",
    }
    assert [{field: each[field] for field in listed} for each in await pending(gateway)] == [listed]
    assert (await session(gateway, "s"))["pending"] == [
        {"id": name, "kind": "approval", "tool": "add", "arguments": {"a": 2, "b": 3}}
    ]
    assert (
        (await gateway.usage())["held_tokens"],
        await gateway.metric("gateway_approvals_pending", team="a"),
    ) == (0, 1)
    assert ((await resume(gateway, "s"))["status"], log) == ("paused", ["word"])

    gateway = await start(**config)
    assert (await decide(gateway, name, key="approves", reason="Fine")).json["status"] == "approved"
    assert (await pending(gateway), await gateway.metric("gateway_approvals_pending")) == ([], 0)
    for _ in range(2):
        result = await resume(gateway, "s")
        assert (result["status"], result["usage"]["requests"]) == ("completed", 2)
        assert (await decide(gateway, name)).status == 409
    assert (log, results(provider), len(provider.seen)) == (["word", ("add", 2, 3)], ["5", "word"], 2)
    assert await paused(gateway, provider) != name
    assert (await audited(gateway, "action", "by", "approval"))[:3] == [
        ("approval.requested", None, name),
        ("approval.approved", "on-call", name),
        ("approval.used", None, name),
    ]


@on_both_stores
async def test_an_approver_edits_the_arguments_and_the_rules_bind_those(start, provider, log):
    gateway = await start(**gated())
    first, second = await paused(gateway, provider), await paused(gateway, provider, name="t")
    assert "don't fit the schema" in (await decide(gateway, first, arguments={"a": "two"})).message
    await decide(gateway, first, arguments={"a": 4})
    await resume(gateway, "s")
    assert results(provider) == ['5\n[An approver changed the arguments to {"a":4}]']
    await decide(gateway, second, arguments={"a": 400})
    await resume(gateway, "t")
    assert ("`policy[0]` denies" in results(provider)[0], log) == (True, [("add", 4, 1)])
    assert (await admin(gateway, f"approvals/{first}")).json["decision"] == {
        "by": "admin.key",
        "reason": "",
        "edited": True,
    }


async def test_what_runs_is_what_the_approver_saw(start, provider, log):
    gateway = await start(**gated(tool_stack=["tests.support.checks:stamped"]))
    await decide(gateway, await paused(gateway, provider))
    await resume(gateway, "s")
    assert log == ["stamp", "stamp", ("add", 2, 1)]


@on_both_stores
async def test_a_denial_is_told_to_the_model_and_outlasts_its_rule(start, provider, log):
    gateway = await start(**gated())
    await decide(gateway, name := await paused(gateway, provider), "deny", reason="Not today")
    assert (await decide(gateway, name)).status == 409
    assert (await resume(await start(**gated(policy=[])), "s"))["status"] == "completed"
    assert (results(provider), log) == (
        [f"Error: Not run: this call was denied by an approver ({name}): Not today."],
        [],
    )


async def test_policy_is_checked_again_on_a_resume(start, provider, log):
    gateway = await start(**gated())
    await decide(gateway, await paused(gateway, provider))
    await resume(await start(**gated(policy=[{"effect": "deny"}])), "s")
    assert ("denies this call" in results(provider)[0], log) == (True, [])


@on_both_stores
@pytest.mark.parametrize("approved", [False, True])
async def test_an_approval_expires_to_a_denial(start, provider, log, clock, approved):
    gateway = await start(**gated(approvals={"expires": "10m"}))
    name = await paused(gateway, provider)
    clock.advance(599)
    assert len(await pending(gateway)) == 1
    if approved:
        await decide(gateway, name)
    clock.advance(600 if approved else 1)
    assert (await pending(gateway), await gateway.metric("gateway_approvals_pending")) == ([], 0)
    assert ((await decide(gateway, name)).status, (await resume(gateway, "s"))["status"]) == (
        409,
        "completed",
    )
    assert ("expired" in results(provider)[0], log, (await audited(gateway))[-1]) == (
        True,
        [],
        "approval.expired",
    )
    clock.advance(31 * 86_400)
    await gateway.metric("gateway_approvals_pending")
    assert (await admin(gateway, f"approvals/{name}")).status == 404


async def test_each_call_has_its_own_approval(start, provider, log):
    gateway = await start(**gated())
    await paused(gateway, provider, ("add", {"a": 2, "b": 3}))
    first, second = [each["id"] for each in (await session(gateway, "s"))["pending"]]
    await decide(gateway, second)
    assert ([each["id"] for each in (await resume(gateway, "s"))["pending"]], len(log)) == ([first], 1)
    await decide(gateway, first, "deny")
    assert ((await resume(gateway, "s"))["status"], results(provider)[1], len(log)) == ("completed", "5", 1)


async def test_only_an_approver_decides(start, provider, log):
    gateway = await start(**gated())
    name = await paused(gateway, provider)
    assert [(await decide(gateway, name, key=key)).status for key in (KEY, "views", None)] == [401, 403, 401]
    assert (await gateway.send(f"/admin/approvals/{name}", {"decision": "approve"})).status == 404
    assert (
        "an approver decides"
        in (await gateway.send("/v1/sessions/s/resume", {"answers": {name: "approve"}})).message
    )
    assert ((await resume(gateway, "s", answers="approve"))["status"], log) == ("paused", [])
    for path, key, status in [
        ("approvals", "views", 200),
        ("audit", "views", 200),
        ("ledger", "approves", 403),
        ("audit", KEY, 401),
    ]:
        assert (await admin(gateway, path, key=key)).status == status


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"decision": "yes"},
        {"decision": "deny", "arguments": {}},
        {"decision": "approve", "arguments": [1]},
        {"decision": "approve", "args": {}},
        b"{",
    ],
)
async def test_a_bad_decision_decides_nothing(start, provider, body):
    gateway = await start(**gated())
    assert (await admin(gateway, f"approvals/{await paused(gateway, provider)}", body)).status == 400
    assert (len(await pending(gateway)), (await decide(gateway, "apr_x")).status) == (1, 404)


@on_both_stores
@pytest.mark.parametrize("how", ["writes again", "deletes", "cancels"])
async def test_an_approval_goes_with_its_turn(start, provider, log, how):
    gateway = await start(**gated())
    name = await paused(gateway, provider)
    if how == "cancels":
        assert (await gateway.send("/v1/sessions/s/cancel", {})).json["status"] == "cancelled"
    elif how == "deletes":
        await gateway.send("/v1/sessions/s", method="DELETE")
    else:
        await turn(gateway, session="s")
    assert (await pending(gateway), (await decide(gateway, name)).status, log) == ([], 404, [])
    assert await audited(gateway) == ["approval.requested", "approval.withdrawn"]


async def test_a_resume_can_wait_for_the_decision(start, provider, log):
    gateway = await start(**gated())
    name = await paused(gateway, provider)
    waiting = asyncio.create_task(resume(gateway, "s", wait="60s"))
    assert ((await resume(gateway, "s"))["status"], waiting.done()) == ("paused", False)
    await decide(gateway, name)
    assert ((await waiting)["status"], len(log)) == ("completed", 1)


@pytest.mark.slow
@pytest.mark.parametrize("decision", ["approve", "edit", "deny"])
@pytest.mark.parametrize("point", ["input", "output", "tool_call", "tool_result"])
@pytest.mark.parametrize("dialect", ["messages", "responses"])
async def test_a_guardrail_holds_a_turn_at_each_point(start, provider, point, decision, dialect):
    config = hosting({"repeat": {}}, dialect=dialect) | guarded(
        "patterns", patterns="risky", at=point, action="require_approval", after=["cache"]
    )
    gateway = await start(**config)
    text = {"tool_call": {"text": "risky", "times": 1}, "tool_result": {"text": "kyris", "times": 2}}.get(
        point
    )
    provider.will(
        *([calls(("repeat", text))] if text else [says("A risky answer.", thinks=True)] * (point == "output"))
    )
    result = await turn(gateway, "risky" if point == "input" else "Hi", session="s", stream=True)
    (asked,), before = await pending(gateway), len(provider.seen)
    assert (result["status"], result["pending"][0]["id"], asked["point"]) == ("paused", asked["id"], point)
    assert ("risky" in json.dumps(asked["arguments"]), before) == (True, int(point != "input"))
    assert ("risky" in json.dumps([result, await session(gateway, "s")])) == (point in ("input", "tool_call"))

    gateway = await start(**config)
    edit = (
        {"arguments": {"text": "safe", "times": 1} if point == "tool_call" else {"text": "safe"}}
        if decision == "edit"
        else {}
    )
    assert (
        await decide(gateway, asked["id"], "deny" if decision == "deny" else "approve", **edit)
    ).status == 200
    result = await resume(gateway, "s", stream=True)
    assert result["status"] == ("blocked" if decision == "deny" and not text else "completed")
    assert len(provider.seen) == before + (point != "output" and result["status"] == "completed")
    assert (await resume(gateway, "s"))["status"] == result["status"]
    if point == "output" and decision != "deny":
        said = "".join(each["text"] for each in result["events"] if each["type"] == "text")
        assert said == result["output"] == ("safe" if edit else "A risky answer.")

    assert (await turn(gateway, "And then?", session="s"))["status"] == "completed"
    known = heard(provider.seen[-1])
    told = " ".join([*(said for _, said in known.items), *known.results.values()])
    assert ("risky" in told, "safe" in told) == (decision == "approve", decision == "edit")
    assert (SIGNATURE in known.signatures) == (point == "output" and decision != "deny")


async def test_a_call_is_approved_once_though_two_points_and_a_rule_cover_it(start, provider):
    config = hosting({"odd": {}}) | guarded(BY_WORD) | {"policy": [{"effect": "require_approval"}]}
    gateway = await start(**config)
    provider.will(calls(("odd", {"how": "word", "also": "risky"})))
    await turn(gateway, session="s")
    (asked,) = await pending(gateway)
    assert ("`policy[0]`" in asked["reason"], "It is risky" in asked["reason"]) == (True, True)
    await decide(gateway, asked["id"])
    assert ((await resume(gateway, "s"))["status"], results(provider)) == ("completed", ["word"])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
async def test_a_call_that_was_held_in_its_reply_waits_and_its_sibling_does_not(
    start, provider, log, dialect, streams
):
    gateway = await start(
        **hosting({"odd": {}}, dialect=dialect), **guarded("tests.support.checks:only_in_a_reply")
    )
    provider.will(calls(("odd", {"how": "word", "also": "risky"}), ("odd", {"how": "word"})))
    (asked,) = (await turn(gateway, session="s", stream=streams))["pending"]
    assert (asked["arguments"]["also"], log) == ("risky", ["word"])
    await decide(gateway, asked["id"])
    assert ((await resume(gateway, "s"))["status"], len(log)) == ("completed", 2)


async def test_what_was_approved_does_not_block_its_sessions_compaction(start, provider):
    models = {"m": model(context_window=1_000)}
    held = guarded("patterns", patterns="risky", action="require_approval")
    gateway = await start(**hosting(), **held, models=models)
    provider.otherwise = says(
        lambda asked: "Of risky things." if "Summarise" in asked.instructions else "Done."
    )
    await decide(gateway, (await turn(gateway, "risky " * 300, session="s"))["pending"][0]["id"])
    await resume(gateway, "s")
    assert [(await turn(gateway, "more " * 300, session="s"))["status"] for _ in range(3)] == [
        "completed"
    ] * 3
    assert heard(provider.seen[-1]).items[0][1].endswith("Of risky things.")


async def test_an_approved_call_counts_once_against_a_limit(start, provider, log):
    gateway = await start(**hosting({"add": {}}, team={"limits": {"tool_calls": "1/min"}}), policy=GATED)
    await decide(gateway, await paused(gateway, provider))
    await resume(gateway, "s")
    assert results(provider) == ["5"]


async def test_a_result_too_large_to_hold_says_that_the_tool_ran(start, provider):
    held = guarded("patterns", patterns="risky", at="tool_result", action="require_approval")
    gateway = await start(**hosting({"repeat": {}}), **held)
    provider.will(calls(("repeat", {"text": "risky" + " " * 995, "times": 1_100})))
    await turn(gateway)
    assert results(provider)[0].startswith("Error: The tool ran. This needs approval, and is too large")
    assert await audited(gateway) == ["approval.refused"]


@pytest.mark.parametrize("point", ["output", "tool_result"])
async def test_an_approvers_text_is_checked_again(start, provider, point):
    redacting = [{"guardrail": {"check": "secrets", "action": "redact"}}]
    gateway = await start(**hosting({"repeat": {}}), **guarded(BY_WORD, at=point, after=redacting))
    provider.will(says("risky") if point == "output" else calls(("repeat", {"text": "risky", "times": 1})))
    await decide(gateway, (await turn(gateway, session="s"))["pending"][0]["id"], arguments={"text": SECRET})
    await resume(gateway, "s")
    assert "[REDACTED]" in [each["content"] for each in (await session(gateway, "s"))["transcript"]]


async def test_a_webhook_announces_it_and_is_tried_again(start, provider):
    async with Provider().running() as hook:
        hook.will(reply({}, 503), reply({}))
        gateway = await start(**gated(approvals={"webhook": {"url": hook.url, "headers": {"x-token": "t"}}}))
        name = await paused(gateway, provider)
        await resume(gateway, "s")
        await until(lambda: len(hook.seen) == 2)
        listed = await pending(gateway)
        await start.stop()
    assert [each.json for each in hook.seen] == [{"event": "approval.requested", **listed[0]}] * 2
    assert (hook.seen[1].headers["idempotency-key"], hook.seen[1].headers["x-token"]) == (name, "t")


@on_both_stores
async def test_a_teams_pending_approvals_have_a_bound_in_bytes_that_a_decision_frees(start, monkeypatch):
    monkeypatch.setattr(oversight, "MAX_PENDING_BYTES", 250)
    store = (await start()).app.services.stores.oversight

    async def swap(name, team="a", old="", is_pending=True):
        record = oversight.ApprovalRecord(name, "1", team, is_pending, 2 * 10**12, b"x" * 100)
        return await store.swap_approval(old, record, [])

    assert [await swap("first"), await swap("second"), await swap("other", team="b")] == [True] * 3
    with pytest.raises(oversight.TooManyPending):
        await swap("third")
    assert [await swap("first", old="1", is_pending=False), await swap("third")] == [True] * 2


@on_both_stores
async def test_one_teams_blocked_calls_push_no_other_teams_out_of_the_log(start, monkeypatch):
    monkeypatch.setattr(oversight, "MAX_ENTRIES", 6)
    monkeypatch.setattr("middleware.store.sqlite.oversight._TRIM_EVERY", 1)
    gateway = await start(**guarded())

    async def block(key, times):
        replies = [await gateway.call(prompt=SECRET, key=key) for _ in range(times)]
        return [reply.headers["x-gateway-request-id"] for reply in replies]

    async def kept():
        return [each["request_id"] for each in (await admin(gateway, "audit")).json["entries"]][::-1]

    quiet = await block(OTHER_KEY, 2)
    noisy = await block(KEY, 10)
    assert await kept() == quiet + noisy[-4:]
    later = await block(OTHER_KEY, 5)
    assert await kept() == noisy[-3:] + later[-3:]


@on_redis
async def test_what_the_first_release_logged_gives_way_as_one_teams(start, store_url, monkeypatch):
    monkeypatch.setattr(oversight, "MAX_ENTRIES", 6)
    gateway = await start(**guarded())
    prefix = f"{{{parse_redis_url(store_url).prefix}:oversight}}:"
    with closing(Redis.from_url(store_url.partition("?")[0])) as redis:
        for number in range(6):
            entry = {"format": 1, "id": f"old{number}", "time": "2030-01-15T12:00:00Z", "team": "b"}
            line = json.dumps({**entry, "action": "guardrail.blocked"})
            redis.zadd(f"{prefix}audit:blocks", {line: redis.incr(f"{prefix}audit_number")})
    for _ in range(10):
        await gateway.call(prompt=SECRET)
    entries = (await admin(gateway, "audit")).json["entries"]
    assert [each["team"] for each in entries] == list("aaabbb")
    assert entries[-1]["id"] == "old3"


@on_both_stores
async def test_approvals_and_the_log_have_bounds_and_pages(start, provider, monkeypatch, clock):
    monkeypatch.setattr(oversight, "MAX_PENDING", 3)
    monkeypatch.setattr(oversight, "MAX_ENTRIES", 4)
    monkeypatch.setattr("middleware.store.sqlite.oversight._TRIM_EVERY", 1)
    gateway = await start(**gated(), **guarded())
    names = [(await paused(gateway, provider, name=f"s{n}"), clock.advance(1))[0] for n in range(3)]
    provider.will(calls(("add", {"a": 1})), calls(("add", {"a": 1, "b": 10**6})))
    await turn(gateway)
    assert "already has" in results(provider)[0]
    page = (await admin(gateway, "approvals?limit=2")).json
    rest = (await admin(gateway, f"approvals?limit=2&after={page['next']}")).json
    assert ([each["id"] for each in page["approvals"] + rest["approvals"]], rest["next"]) == (names, None)

    await decide(gateway, names[0])
    ids = [(await gateway.call(prompt=SECRET)).headers["x-gateway-request-id"] for _ in range(6)]
    page = (await admin(gateway, "audit?action=guardrail.blocked&team=a&limit=3")).json
    rest = (await admin(gateway, f"audit?action=guardrail.blocked&after={page['next']}")).json
    assert ([each["request_id"] for each in page["entries"] + rest["entries"]], rest["next"]) == (
        ids[:1:-1],
        None,
    )
    assert "approval.approved" in await audited(gateway)
    assert (await admin(gateway, "audit?team=b")).json["entries"] == []
    assert [
        (await admin(gateway, query)).status
        for query in ("audit?action=x", "audit?after=x", "approvals?limit=0")
    ] == [400] * 3


@pytest.mark.slow
async def test_while_the_store_is_down_nothing_passes_and_no_entry_is_lost(start, provider, log, redis):
    gateway = await start(**gated(store=redis.url, on_store_failure="allow"), **guarded())
    name = await paused(gateway, provider)
    redis.freeze()
    assert (await gateway.call(prompt=SECRET)).code == "guardrail_blocked"
    assert (await decide(gateway, name)).code == "store_unavailable"
    redis.thaw()

    async def is_logged():
        return (await audited(gateway)).count("guardrail.blocked") == 1

    await until(is_logged)
    assert ((await resume(gateway, "s"))["status"], log) == ("paused", [])


@pytest.mark.slow
@on_redis
async def test_approvers_and_resumes_that_race_on_two_replicas_run_a_call_once(write_config, provider):
    async with Provider().running() as tool, AsyncExitStack() as running:
        tool.otherwise = reply(b"charged")
        config = hosting({"charge": {"python": None, "http": tool.url}}) | {
            "policy": [{"effect": "require_approval"}]
        }
        replicas = [
            await running.enter_async_context(served("serve", "--config", write_config(**config)))
            for _ in range(2)
        ]
        for number in range(8):
            provider.will(calls(("charge", {"n": 0})))
            name = (await turn(replicas[number % 2], session=(id := f"s{number}")))["pending"][0]["id"]
            resumes = [
                each.send(f"/v1/sessions/{id}/resume", {"wait": 20 * (n % 2)})
                for n in range(4)
                for each in replicas
            ]
            decisions = [decide(each, name, arguments={"n": n}) for n, each in enumerate(replicas * 4, 1)]
            answers = await asyncio.gather(*resumes, *decisions)
            assert sorted(each.status for each in answers[8:]) == [200, *[409] * 7]
            assert [each.json["status"] for each in answers[2:4] + answers[6:8]] == ["completed"] * 4
            (won,) = [each.json["arguments"] for each in answers[8:] if each.status == 200]
            assert ([each.json for each in tool.seen[number:]], len(provider.seen)) == ([won], 2 * number + 2)
        assert (await audited(replicas[0])).count("approval.used") == 8


@pytest.mark.slow
async def test_the_commands_list_decide_and_show_the_log(start, provider, log):
    gateway = await start(**gated(policy=[{"effect": "require_approval"}]))
    name = await paused(gateway, provider, ("repeat", {"text": "\x1b[2J\u202e", "times": 1}))

    async def scallion(*arguments):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            SCALLION,
            *arguments,
            "--url",
            gateway.admin_url,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
            env={"SCALLION_ADMIN_KEY": "approves"},
        )
        return (await process.communicate())[0].decode(), process.returncode

    listed, code = await scallion("approvals")
    assert (code, name in listed, r"\u001b[2J\u202e" in listed) == (0, True, True)
    assert (await scallion("approvals", "approve", name, "--arguments", '{"a": 7}'))[1] == 0
    assert await scallion("approvals", "deny", name) == (
        f"scallion: {gateway.admin_url} answered: This approval was already approved.\n",
        1,
    )
    assert "approval.approved by=on-call team=a" in (await scallion("audit", "--limit", "1"))[0]
    await resume(gateway, "s")
    assert log == [("add", 7, 1)]
