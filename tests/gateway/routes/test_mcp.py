"""`/mcp`, with the official client and real MCP servers."""

import asyncio
import json
from contextlib import AsyncExitStack

import mcp
import pytest
from aiohttp import web

from tests.support.agents import hosting
from tests.support.gateway import OTHER_KEY, served, until
from tests.support.mcp_client import SHOP, called, connected, offering, text_of
from tests.support.oversight import BY_WORD, SECRET, audited, decide, guarded, pending
from tests.support.provider import Provider, reply
from tests.support.servers import free_port, on_both_stores, on_redis

pytestmark = [pytest.mark.usefixtures("agent_setup"), pytest.mark.slow]

in_both_generations = pytest.mark.parametrize("mode", ["auto", "legacy"])
ASKS = {"policy": [{"tool": "add", "effect": "require_approval"}], "approvals": {"wait": 0}}


def approval_in(result):
    name = result.meta["scallion/error"]["approval"]
    assert (result.is_error, name in text_of(result)) == (True, True)
    return name


async def test_a_team_gets_its_tools_from_every_source_in_both_generations(start, provider, tmp_path):
    async with Provider().running() as endpoint:
        endpoint.otherwise = reply(b"shipped")
        tools = {
            "shop": SHOP,
            "lookup": {"python": None, "http": endpoint.url, "idempotent": True},
            "add": {},
            "odd": {},
        }
        gateway = await start(
            **hosting(tools, team={"tools": ["shop__c*", "shop__fail", "lookup", "add", "helper"]})
        )
        for mode, version in (("auto", "2026-07-28"), ("legacy", "2025-11-25")):
            async with connected(gateway, mode) as client:
                listed = {each.name: each for each in (await client.list_tools()).tools}
                assert (client.protocol_version, list(listed)) == (
                    version,
                    ["add", "helper", "lookup", "shop__card", "shop__fail"],
                )
                card = listed["shop__card"]
                assert (card.title, card.annotations.read_only_hint, card.meta) == (
                    "A card",
                    True,
                    {"made/up": 1},
                )
                assert (card.output_schema, listed["lookup"].annotations.idempotent_hint) == (
                    card.input_schema,
                    True,
                )
                drawn = await client.call_tool("shop__card", {"text": "Hi"})
                assert ([each.type for each in drawn.content], drawn.structured_content) == (
                    ["text", "image"],
                    {"text": "Hi"},
                )
                for name, arguments, expected in [
                    ("add", {"a": 2}, "3"),
                    ("add", {"a": "two"}, "Error: Not run: the arguments don't fit"),
                    ("lookup", None, "shipped"),
                    ("helper", {"task": "Go."}, "Done."),
                    ("shop__fail", {}, "Error: It broke."),
                ]:
                    assert text_of(await client.call_tool(name, arguments)).startswith(expected)
                with pytest.raises(mcp.MCPError, match="no tool `odd`"):
                    await client.call_tool("odd", {"how": "word"})
    async with connected(gateway, key=OTHER_KEY) as client:
        assert (await client.list_tools()).tools == []
    counts = [
        await gateway.metric("gateway_tool_calls_total", team="a", tool=tool, outcome=outcome)
        for tool, outcome in [("add", "ok"), ("other", "invalid")]
    ]
    assert (counts, len({each.headers["idempotency-key"] for each in endpoint.seen})) == ([2, 2], 2)
    await start.stop()
    lines = map(json.loads, (tmp_path / "access.log").read_text().splitlines())
    assert ("POST /mcp", "a", "add", "ok") in [
        (each["route"], each["team"], each.get("tool"), each.get("tool_outcome")) for each in lines
    ]


async def test_a_bad_request_gets_a_clear_error(start, log):
    gateway = await start(**offering({"add": {}}), max_body="10KB")
    usual = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "add", "arguments": {"a": 1}, "_meta": meta},
    }
    modern = usual | {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call"}
    assert [(await gateway.send("/mcp", call, key=key, headers=usual)).status for key in (None, "wrong")] == [
        401,
        401,
    ]
    assert [(await gateway.send("/mcp", method=method)).status for method in ("GET", "DELETE")] == [405, 405]
    assert (await gateway.send("/mcp", b" " * 10_001, headers=usual)).status == 413
    for body, headers, code in [
        (b"{", usual, -32700),
        (call, modern, -32020),
        (call, modern | {"mcp-name": "other"}, -32020),
    ]:
        got = await gateway.send("/mcp", body, headers=headers)
        assert (got.status, got.code, log) == (400, code, [])
    assert "a team in the config has `tools`" in (await (await start()).send("/mcp", call)).message


async def test_policy_guardrails_and_limits_apply(start, log):
    config = offering({"shop": SHOP, "add": {}}, {"limits": {"tool_calls": "3/min"}})
    layers = [
        {"guardrail": {"check": "patterns", "patterns": "rm -rf"}},
        {"guardrail": {"check": "secrets", "at": "tool_result", "action": "redact"}},
    ]
    gateway = await start(
        **config, tool_stack=layers, policy=[{"team": "a", "tool": "add", "effect": "deny"}]
    )
    async with connected(gateway) as client:
        drawn = await client.call_tool("shop__card", {"text": f"Use {SECRET}"})
        assert (text_of(drawn), drawn.structured_content, drawn.content[1].data[:4]) == (
            "Use [REDACTED]",
            {"text": "Use [REDACTED]"},
            "AKIA",
        )
        refused = [
            await client.call_tool(*each)
            for each in [
                ("shop__echo", {"text": "rm -rf /"}),
                ("add", {"a": 1}),
                ("shop__echo", {"text": "Hi"}),
            ]
        ]
    assert [(each.is_error, each.meta["scallion/error"]["code"]) for each in refused] == [
        (True, code) for code in ("guardrail_blocked", "not_allowed", "rate_limit_exceeded")
    ]
    assert (await audited(gateway), log) == (
        ["guardrail.rewritten", "guardrail.blocked", "policy.denied"],
        [],
    )


@on_both_stores
@in_both_generations
async def test_once_approved_the_same_call_runs_once(start, log, clock, mode):
    config = offering({"add": {"cacheable": True}})
    config["teams"]["a"]["keys"]["other"] = {"secret": "another-key"}
    gateway = await start(**config, **ASKS, tool_stack=["cache"])
    async with connected(gateway, mode) as client:
        name = approval_in(await client.call_tool("add", {"a": 1, "b": 2}))
        assert approval_in(await client.call_tool("add", {"b": 2, "a": 1})) == name
        await decide(gateway, name)
        others = [
            await client.call_tool("add", {"a": 1, "b": 3}),
            await called(gateway, "add", {"a": 1, "b": 2}, "another-key"),
        ]
        assert (name in map(approval_in, others), log) == (False, [])
        assert text_of(await client.call_tool("add", {"a": 1, "b": 2})) == "3"

        again = approval_in(await client.call_tool("add", {"a": 1, "b": 2}))
        assert (again != name, (await decide(gateway, name)).status) == (True, 409)
        await decide(gateway, again, "deny", reason="Enough")
        assert text_of(await client.call_tool("add", {"a": 1, "b": 2})).endswith(
            f"denied by an approver ({again}): Enough."
        )
        clock.advance(86_400)
        assert "expired" in text_of(await client.call_tool("add", {"a": 1, "b": 3}))
    assert log == [("add", 1, 2)]


async def test_asking_again_is_the_same_call_whatever_layers_and_limits_make_of_it(start, log):
    config = offering({"add": {}}, {"limits": {"tool_calls": "1/min"}})
    gateway = await start(**config, **ASKS, tool_stack=["tests.support.checks:stamped"])
    name = approval_in(await called(gateway, "add", same := {"a": 7, "b": 7}))
    assert approval_in(await called(gateway, "add", {"a": 7, "b": 7.0})) == name
    await decide(gateway, name)
    assert text_of(await called(gateway, "add", same)) == "8"
    assert (await called(gateway, "add", same)).meta["scallion/error"]["code"] == "rate_limit_exceeded"


async def test_an_edited_result_that_breaks_its_schema_is_an_error_result(start):
    gateway = await start(
        **offering({"shop": SHOP}), **guarded(BY_WORD, at="tool_result"), approvals={"wait": 0}
    )
    name = approval_in(await called(gateway, "shop__card", {"text": "risky"}))
    await decide(gateway, name, arguments={"text": "Safe."})
    assert text_of(await called(gateway, "shop__card", {"text": "risky"})).endswith("fit its schema: Safe.")


async def test_a_call_waits_a_bounded_time_for_its_approval(start, log, clock):
    gateway = await start(**offering({"add": {}}), policy=ASKS["policy"])
    waiting = [asyncio.create_task(called(gateway, "add", {"a": a})) for a in (1, 2)]

    async def both_wait():
        return len(await pending(gateway)) == 2

    await until(both_wait)
    names = {each["arguments"]["a"]: each["id"] for each in await pending(gateway)}
    await decide(gateway, names[1], arguments={"a": 5})
    assert text_of(await waiting[0]) == '6\n[An approver changed the arguments to {"a":5}]'
    clock.advance(4)
    assert (approval_in(await waiting[1]), log) == (names[2], [("add", 5, 1)])


async def test_a_result_that_is_held_is_given_later_without_running_the_tool_again(start):
    async with Provider().running() as endpoint:
        endpoint.otherwise = reply(b"risky")
        config = offering({"lookup": {"python": None, "http": endpoint.url}}) | guarded(
            BY_WORD, at="tool_result"
        )
        gateway = await start(**config, approvals={"wait": 0})
        name = approval_in(await called(gateway, "lookup", {}))
        assert approval_in(await called(gateway, "lookup", {})) == name
        await decide(gateway, name)
        assert (text_of(await called(gateway, "lookup", {})), len(endpoint.seen)) == ("risky", 1)


@in_both_generations
async def test_a_hang_up_cancels_the_call(start, log, mode):
    gateway = await start(**offering({"wait": {}, "add": {}}))
    async with connected(gateway, mode) as client:
        calling = asyncio.create_task(client.call_tool("wait", {"gate": "never"}))
        await until(lambda: log)
        calling.cancel()
    await until(lambda: gateway.metric("gateway_tool_calls_total", outcome="cancelled"))
    assert text_of(await called(gateway, "add", {"a": 1})) == "2"


@on_redis
async def test_a_client_opens_on_one_replica_and_calls_on_another(write_config):
    async with Provider().running() as endpoint, AsyncExitStack() as running:
        endpoint.otherwise = reply(b"charged")
        path = write_config(**offering({"add": {"python": None, "http": endpoint.url}}), **ASKS)
        replicas = [await running.enter_async_context(served("serve", "--config", path)) for _ in range(2)]
        ports = [int(each.url.rpartition(":")[2]) for each in replicas]

        async def in_turns(request):
            ports.reverse()
            request.url = request.url.copy_with(port=ports[0])

        for number, mode in enumerate(("auto", "legacy"), 1):
            async with connected(replicas[0], mode, event_hooks={"request": [in_turns]}) as client:
                asked = await asyncio.gather(*(client.call_tool("add", {"n": number}) for _ in range(8)))
                (name,) = set(map(approval_in, asked))
                decisions = await asyncio.gather(*(decide(each, name) for each in replicas * 4))
                assert sorted(each.status for each in decisions) == [200, *[409] * 7]
                ran = await asyncio.gather(*(client.call_tool("add", {"n": number}) for _ in range(8)))
                assert ([text_of(each) for each in ran if not each.is_error], len(endpoint.seen)) == (
                    ["charged"],
                    number,
                )


async def test_a_server_that_is_down_or_takes_no_get_leaves_the_others_usable(start):
    async def by_handshake(request, seen):
        if request.method != "POST":
            return web.Response(status=405)
        result = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "old", "version": "1"},
            },
            "tools/list": {"tools": [{"name": "time", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": "noon"}]},
        }.get(seen.json["method"])
        if "id" not in seen.json:
            return web.Response(status=202)
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown."}}
        return web.json_response(
            {"jsonrpc": "2.0", "id": seen.json["id"], **answer}, headers={"mcp-session-id": "1"}
        )

    async with Provider().running() as old, Provider().running() as broken:
        old.otherwise, broken.otherwise = by_handshake, reply({}, 503)
        urls = {"old": old.url, "broken": broken.url, "gone": f"http://127.0.0.1:{free_port()}/mcp"}
        gateway = await start(
            **offering({"shop": SHOP} | {name: {"python": None, "mcp": url} for name, url in urls.items()})
        )
        tries, began = len(broken.seen), asyncio.get_running_loop().time()
        async with connected(gateway) as client:
            for _ in range(40):
                assert {each.name.partition("__")[0] for each in (await client.list_tools()).tools} == {
                    "old",
                    "shop",
                }
                assert text_of(await client.call_tool("old__time", {})) == "noon"
            assert text_of(await client.call_tool("shop__echo", {"text": "Hi"})) == "Hi"
        assert len(broken.seen) - tries <= 2 * (1 + 4 * (asyncio.get_running_loop().time() - began))
        assert sum(each.method == "GET" for each in old.seen) <= 2
        await start.stop()


async def test_a_secret_in_a_tools_exception_stays_out_of_the_log(write_config):
    path = write_config(**offering({"odd": {}}))
    async with served("serve", "--config", path) as gateway:
        await called(gateway, "odd", {"how": SECRET})
        logged = (
            await gateway.process.stderr.readuntil(b"KeyError: ") + await gateway.process.stderr.readline()
        )
    assert (logged.endswith(b"'[REDACTED]'\n"), SECRET.encode() in logged) == (True, False)
