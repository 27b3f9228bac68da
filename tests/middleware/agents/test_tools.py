"""Tool calls: at once, within bounds, exactly one result each, from every kind of source."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from middleware import Layer, ToolCall
from middleware.agents.runner import Runner
from middleware.tools import NotRun
from tests.support import servers, toys
from tests.support.agents import calls, heard, hosting, turn
from tests.support.children import next_child_frozen
from tests.support.gateway import OTHER_KEY, until
from tests.support.provider import Provider, drop, hang, reply
from tests.support.servers import on_both_stores

pytestmark = pytest.mark.usefixtures("agent_setup")

MCP_SERVER = str(Path(toys.__file__).with_name("mcp_server.py"))
BY_ID = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}


async def results(gateway, provider, *asked):
    provider.will(calls(*asked))
    assert (await turn(gateway))["status"] == "completed"
    return heard(provider.seen[-1]).last_results


def waits(*gates, tool="wait"):
    return [(tool, {"gate": gate}) for gate in gates]


async def test_a_steps_calls_run_at_once_and_return_in_call_order(start, provider, log):
    gateway = await start(**hosting({"wait": {}, "block": {}, "fail": {}}))
    provider.will(
        calls(*waits("x"), ("block", {}), ("fail", {"how": "plainly"}), *waits("y")), calls(*waits("y"))
    )
    running = asyncio.create_task(turn(gateway))
    await until(lambda: len(log) == 4)
    assert ("block", False) in log
    for opener in (toys.gates["y"], toys.thread_gate, toys.gates["x"]):
        await gateway.usage()
        opener.set()
    assert (await running)["usage"]["requests"] == (await gateway.usage())["requests"] == 3
    assert heard(provider.seen[1]).last_results == [
        "x opened",
        "unblocked",
        "Error: No such order.",
        "y opened",
    ]


@pytest.mark.parametrize(
    ("tool", "agent", "at_once"), [({}, {"max_parallel_tools": 2}, 4), ({"concurrency": 3}, {}, 3)]
)
async def test_calls_are_capped_for_a_step_and_for_a_tool(start, provider, log, tool, agent, at_once):
    gateway = await start(**hosting({"wait": tool}, **agent))
    provider.will(*[calls(*waits(*"xxxxx"))] * 2)
    running = asyncio.gather(turn(gateway), turn(gateway))
    await until(lambda: len(log) >= at_once and len(provider.seen) == 2)
    await gateway.send("/v1/sessions")
    assert len(log) == at_once
    toys.gates["x"].set()
    await running
    assert len({each[2] for each in log}) == 10


async def test_a_call_that_is_unknown_unlisted_or_ill_formed_never_runs(start, provider, log):
    config = hosting({"add": {}, "wait": {}})
    config["agents"]["helper"]["tools"] = ["add"]
    gateway = await start(**config)
    asked = [
        ("made_up", {}),
        *waits("x"),
        ("add", {"a": "1"}),
        ("add", {}),
        ("add", {"a": 1, "c": 1}),
        ("add", "[1]"),
    ]
    causes = [
        "no tool `made_up`",
        "no tool `wait`",
        "Expected `int`",
        "missing required field `a`",
        "unknown field `c`",
        "not a JSON",
    ]
    for result, cause in zip(await results(gateway, provider, *asked), causes, strict=True):
        assert result.startswith("Error: Not run") and cause in result
    assert await gateway.metric("gateway_tool_calls_total", tool="other", outcome="invalid") == 2
    gateway = await start(tool_stack=["tests.support.toys:Spoil"], **config)
    assert "Expected `int`" in (await results(gateway, provider, ("add", {"a": 1})))[0]
    assert log == []


async def test_the_observers_see_a_call_that_is_not_run_and_only_so_much_of_its_name(clock):
    seen = []

    class Observer(Layer):
        def exit(self, ctx, token, error):
            seen.append((ctx.tool, type(error), error.message))

    models = SimpleNamespace(window=None)
    runner = Runner(models, None, None, clock, scrub=str, tool_layers=(), tool_observers=[Observer()])
    await runner.observe_unrun(ToolCall(tool="x" * 10_000), "There is no such tool.")
    assert seen == [("x" * 100, NotRun, "There is no such tool.")]


async def test_a_function_gets_its_own_types_and_long_output_is_cut(start, provider, log):
    gateway = await start(**hosting({"ship": {}, "repeat": {"max_output": 100}}))
    asked = [("ship", {"to": [{"city": "Oslo"}], "parcel": {"kilos": kilos}}) for kilos in (2, "heavy")]
    shipped, refused, long = await results(
        gateway, provider, *asked, ("repeat", {"text": "é", "times": 5000})
    )
    assert (shipped, log) == ('{"kilos":2.0}', [([toys.Address("Oslo")], toys.Parcel(kilos=2), "slow")])
    assert refused.startswith("Error: Not run")
    assert long == "é" * 100 + "\n[Cut: these are the first 100 of 5,000 characters.]"
    assert heard(provider.seen[0]).tools["ship"]["$defs"]["Address"]["required"] == ["city"]


async def test_pydantics_fields_bind_and_a_pattern_that_python_lacks_is_left_to_the_tool(start, provider):
    letters = {"properties": {"id": {"type": "string", "pattern": r"^\p{L}+$"}}}
    dead = {"python": None, "http": f"http://127.0.0.1:{servers.free_port()}/", "parameters": letters}
    gateway = await start(**hosting({"count": {}, "dead": dead}))
    asked = [("count", {"n": 5}), ("count", {"n": -1}), ("dead", {"id": "é"}), ("dead", {"id": 1})]
    counted, *refused = await results(gateway, provider, *asked)
    assert counted == '["a",0,2,4]'
    assert all(map(str.__contains__, refused, ("greater than 0", "can't be reached", "not of type")))


async def test_odd_results_names_and_arguments_leave_the_session_whole(start, provider):
    gateway = await start(**hosting({"odd": {}}, after_step="tests.support.toys:stop_oddly"))
    deep = ("odd", '{"how": "word", "also": %s}' % ("[" * 950 + "]" * 950))
    provider.will(calls(*(("odd", {"how": how}) for how in ("word", "wrapped", "empty")), deep, ("a.b", {})))
    assert [(await turn(gateway, session="s"))["stop_reason"] for _ in range(2)] == ["True"] * 2
    *got, too_deep, _ = heard(provider.seen[-1]).results.values()
    assert (got, "Not run" in too_deep) == (["word", "Error: '[redacted]'", "Error: The tool failed."], True)
    assert provider.seen[-1].json["messages"][1]["tool_calls"][-1]["function"]["name"] == "a_b"
    assert (await gateway.send("/v1/sessions/s")).status == 200


async def test_a_tool_that_catches_its_cancellation_does_not_keep_the_turn_going(start, provider, log):
    gateway = await start(**hosting({"odd": {}}))
    provider.will(calls(("odd", {"how": "swallow"})))
    running = asyncio.create_task(turn(gateway, session="s"))
    await until(lambda: log)
    await gateway.send("/v1/sessions/s/cancel", b"")
    assert ((await running)["status"], len(provider.seen)) == ("cancelled", 1)


@pytest.mark.parametrize("how", ["badly", "exit", "cancel"])
@pytest.mark.parametrize(("idempotent", "runs"), [(False, 1), (True, 3)])
async def test_only_an_idempotent_tool_is_retried_and_with_one_key(
    start, provider, log, how, idempotent, runs
):
    gateway = await start(tool_stack=["retry", "lint"], **hosting({"fail": {"idempotent": idempotent}}))
    (result,) = await results(gateway, provider, ("fail", {"how": how}))
    assert (result.startswith("Error: The tool `fail` failed"), "provider-secret" in result) == (True, False)
    assert (len(log), len(set(log))) == (runs, 1)


@pytest.mark.parametrize(("name", "asked"), [("charge", {"gate": "never"}), ("block", {})])
async def test_a_tool_that_charges_a_card_and_times_out_is_not_retried(
    start, provider, clock, log, name, asked
):
    gateway = await start(tool_stack=["retry"], **hosting({name: {"timeout": "30s"}}))
    running = asyncio.create_task(results(gateway, provider, (name, asked)))
    await until(lambda: log)
    clock.advance(30)
    (result,) = await running
    assert ("timed out after 30 s. Its outcome is unknown" in result, len(log)) == (True, 1)
    assert await gateway.metric("gateway_tool_calls_total", outcome="timeout") == 1


@on_both_stores
async def test_tool_calls_have_a_rate_limit_and_a_cache_of_their_own(start, provider, log):
    config = hosting(
        {"add": {"cacheable": True}}, team={"limits": {"tool_calls": "3/min", "requests": "9/min"}}
    )
    gateway = await start(tool_stack=["cache"], **config)
    got = await results(gateway, provider, *[("add", {"a": 1})] * 4)
    assert (got[:3], "team:a:tool_calls/min" in got[3], len(log)) == (["2"] * 3, True, 1)
    usage = (await gateway.send("/v1/usage")).json
    assert [each["remaining"] for each in usage["limits"]] == [7, 0]
    assert (usage["usage"]["requests"], usage["usage"]["held_tokens"]) == (2, 0)


@pytest.mark.parametrize("timed_out", [False, True])
async def test_one_teams_blocked_calls_leave_threads_for_another(start, provider, log, clock, timed_out):
    gateway = await start(**hosting({"block": {"timeout": "5s"}}, max_parallel_tools=70))
    provider.will(calls(*[("block", {})] * 70))
    heavy = asyncio.create_task(turn(gateway))
    await until(lambda: len(log) >= 64)
    if timed_out:
        clock.advance(6)
    await gateway.usage()
    assert len(log) == 64
    provider.will(calls(("block", {})))
    quiet = asyncio.create_task(turn(gateway, key=OTHER_KEY))
    await until(lambda: len(log) == 65)
    toys.thread_gate.set()
    assert [(await each)["status"] for each in (heavy, quiet)] == ["completed"] * 2


@pytest.mark.slow
async def test_large_arguments_are_held_to_their_schema_off_the_loop(start, provider):
    ids = {"type": "object", "properties": {"ids": {"type": "array", "items": {"type": "string"}}}}
    lookup = {"python": None, "http": f"http://127.0.0.1:{servers.free_port()}/", "parameters": ids}
    gateway = await start(**hosting({"lookup": lookup}))
    async with next_child_frozen() as taken:
        checking = asyncio.create_task(results(gateway, provider, ("lookup", {"ids": ["x" * 70_000, 1]})))
        await taken()
        assert (await turn(gateway, key=OTHER_KEY))["status"] == "completed"
    assert "At $.ids[1]: 1 is not of type 'string'" in (await checking)[0]


async def test_an_http_tool(start, provider, clock):
    async with Provider().running() as shop:
        lookup = {"python": None, "http": f"{shop.url}/lookup?key=in-the-url", "parameters": BY_ID}
        lookup["headers"] = {"authorization": "Bearer shop-secret"}
        dead = lookup | {"http": f"http://127.0.0.1:{servers.free_port()}/"}
        elsewhere = lookup | {"parameters": {"$ref": f"{shop.url}/schema"}}
        tools = {"lookup": lookup | {"idempotent": True}, "pay": lookup, "dead": dead, "elsewhere": elsewhere}
        gateway = await start(tool_stack=["retry"], **hosting(tools))
        for tool, actions, expected in [
            ("lookup", [reply(b"", 503), drop, reply("naïve".encode())], "naïve"),
            (
                "lookup",
                [reply(b"no shop-secret", 404)],
                "Error: The tool `lookup` answered HTTP 404: no [redacted]",
            ),
            ("lookup", [reply(b"", 307, {"location": shop.url})], "HTTP 307"),
            ("lookup", [reply(b"x" * 2**23)], "[Cut: these are the first 50,000"),
            ("pay", [reply(b"", 503)], "HTTP 503"),
            ("pay", [drop], "broke off its answer. Its outcome is unknown"),
            ("dead", [], "Not run: the tool `dead` can't be reached"),
            ("elsewhere", [], "refers to a part that it doesn't have"),
        ]:
            shop.seen.clear()
            shop.will(*actions)
            (result,) = await results(gateway, provider, (tool, {"id": "7"}))
            assert (expected in result, "in-the-url" in result, len(shop.seen)) == (
                True,
                False,
                len(actions),
            ), result
            assert len({(seen.body, seen.headers["idempotency-key"]) for seen in shop.seen}) == bool(actions)
        assert "$.id: 7 is not of type 'string'" in (await results(gateway, provider, ("pay", {"id": 7})))[0]
        shop.will(hang)
        running = asyncio.create_task(results(gateway, provider, ("pay", {"id": "7"})))
        await until(lambda: shop.seen)
        assert (shop.seen[0].json, shop.seen[0].headers["authorization"]) == (
            {"id": "7"},
            "Bearer shop-secret",
        )
        clock.advance(60)
        assert "outcome is unknown" in (await running)[0]


def mcp_config(server, **options):
    return hosting({"shop": {"python": None, "mcp": server, **options}})


@pytest.mark.slow
async def test_an_mcp_server_on_stdio_is_paged_called_and_started_again(start, provider, monkeypatch):
    monkeypatch.setenv("NOT_FOR_TOOLS", "private")
    gateway = await start(**mcp_config([sys.executable, MCP_SERVER], env={"GIVEN": "yes"}))
    asked = [("shop__echo", {"text": "hi"}), ("shop__echo", {}), ("shop__fail", {}), ("shop__env", {})]
    echoed, invalid, failed, environment = await results(gateway, provider, *asked)
    assert (echoed, failed, environment) == ("hi", "Error: It broke.", "GIVEN")
    assert "'text' is a required property" in invalid
    listed = list(heard(provider.seen[0]).tools)
    assert (len(listed), sum(name.startswith("shop__odd_name_") for name in listed)) == (5, 1)
    assert "outcome is unknown" in (await results(gateway, provider, ("shop__die", {})))[0]
    assert await results(gateway, provider, ("shop__echo", {"text": "back"})) == ["back"]


@asynccontextmanager
async def mcp_over_http(port):
    process = await asyncio.create_subprocess_exec(sys.executable, MCP_SERVER, str(port), env={})

    async def listens():
        try:
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
        except OSError:
            return False
        return True

    try:
        await until(listens, 30)
        yield
    finally:
        process.kill()
        await process.wait()


@pytest.mark.slow
async def test_an_mcp_server_over_http_can_come_late_go_and_come_back(start, provider, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{servers.free_port()}")
    monkeypatch.setenv("NO_PROXY", "")
    port, echo = servers.free_port(), ("shop__echo", {"text": "hi"})
    gateway = await start(**mcp_config(f"http://127.0.0.1:{port}/mcp"))

    async def answers():
        return await results(gateway, provider, echo) == ["hi"]

    assert "no tool" in (await results(gateway, provider, echo))[0]
    async with mcp_over_http(port):
        await until(answers)

    async def known_to_be_down():
        return "Not run: the MCP server `shop` is down" in (await results(gateway, provider, echo))[0]

    await until(known_to_be_down)
    async with mcp_over_http(port):
        assert await results(gateway, provider, *[echo] * 5) == ["hi"] * 5
