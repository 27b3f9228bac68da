"""A user's layers, named in the config."""

import shutil
from pathlib import Path

import openai
import pytest

from gateway.config import ConfigError
from tests.support import wire
from tests.support.gateway import OTHER_KEY, model
from tests.support.provider import reply

LAYERS = """
import middleware


class Stamp(middleware.Layer):
    provides = ("stamp",)

    def __init__(self, field="user", value=None):
        self.field, self.value = field, value

    def before(self, ctx):
        stamps = [*ctx.request.get(self.field, []), self.value or ctx.team]
        ctx.request = ctx.request.replace(**{self.field: stamps})


class NeedsStamp(middleware.Layer):
    requires = ("stamp",)


async def act(ctx, next, word="do"):
    wish = ctx.headers.get(word)
    if wish == "refuse":
        raise middleware.Refusal("Not today.")
    if wish == "answer":
        return middleware.Answer("From a layer.")
    if wish == "crash":
        raise RuntimeError("private detail")
    if wish == "reroute":
        ctx.model = ctx.headers["to"]
    if wish == "rename":
        ctx.request = ctx.request.replace(model=ctx.headers["to"])
    if wish == "inject":
        ctx.headers["x-a"] = "1\\r\\nx-b: 2"
    reply = await next(ctx)
    if wish == "regret":
        raise middleware.Refusal("On second thought, no.")
    reply.headers["x-seen"] = str(ctx.usage.output_tokens)
    return None if wish == "forget" else reply


class Shout(middleware.Layer):
    class Loud(middleware.Tap):
        def write(self, event):
            if b"world" in event:
                raise middleware.Refusal("No worlds.", code="guardrail_blocked")
            super().write(event.replace(b"Hello", b"HELLO"))

    def tap(self, ctx, sink):
        return self.Loud(sink)
"""


@pytest.fixture(autouse=True)
def _layers_beside_the_config(tmp_path):
    """Under the very name that must not shadow the library."""
    (tmp_path / "middleware.py").write_text(LAYERS)


async def test_a_teams_layers_run_at_the_marker_with_their_arguments(start, provider):
    stack = [
        {"middleware:Stamp": {"value": 1}},
        "team",
        "retry",
        {"middleware:Stamp": {"value": "3"}},
        "lint",
    ]
    gateway = await start(stack=stack, team={"stack": ["middleware:Stamp"]})
    await gateway.call()
    await gateway.call(key=OTHER_KEY)
    assert [seen.json["user"] for seen in provider.seen] == [[1, "a", "3"], [1, "3"]]


@pytest.mark.slow
async def test_a_layer_can_refuse_answer_and_edit_the_reply(start, provider):
    gateway = await start(team={"stack": [{"middleware:act": {"word": "wish"}}]})
    refused = await gateway.call("messages", headers={"wish": "refuse"})
    assert (refused.status, refused.code, refused.message) == (403, "not_allowed", "Not today.")
    assert (await gateway.call()).headers["x-seen"] == "20"
    async with gateway.openai() as gpt, gateway.anthropic() as claude:
        wish = {"extra_headers": {"wish": "answer"}}
        async with gpt.responses.stream(**wire.request("responses"), **wish) as events:
            said = [(await events.get_final_response()).output_text]
        async with gpt.chat.completions.stream(**wire.request("chat"), **wish) as events:
            said.append((await events.get_final_completion()).choices[0].message.content)
        async with claude.messages.stream(max_tokens=9, **wire.request("messages"), **wish) as events:
            said.append(await events.get_final_text())
        said.append((await gpt.responses.create(**wire.request("responses"), **wish)).output_text)
    assert (said, len(provider.seen)) == (["From a layer."] * 4, 1)


@pytest.mark.parametrize(
    ("wish", "logged"), [("crash", "private detail"), ("forget", "NoneType"), ("inject", "line break")]
)
async def test_a_faulty_layer_is_a_500_that_holds_nothing(start, provider, caplog, wish, logged):
    gateway = await start(
        stack=["metrics", "rate_limit", "middleware:act"], key={"limits": {"concurrency": 1}}
    )
    got = await gateway.call(headers={"do": wish})
    assert (got.status, got.code, logged in got.message, logged in caplog.text) == (
        500,
        "internal_error",
        False,
        True,
    )
    assert len(provider.seen) == (wish == "forget")
    assert (await gateway.call()).status == 200


@pytest.mark.parametrize("stack", [["middleware:act", "budget"], ["budget", "middleware:act"]])
async def test_a_rerouted_call_is_priced_by_where_it_went(start, provider, stack):
    models = {"m": model(), "dear": model(price={"input": 100, "output": 100}), "local-*": model(price=None)}
    gateway = await start(models=models, stack=stack, team={"budget": {"usd": "5/day"}})
    await gateway.call(headers={"do": "reroute", "to": "dear"})
    assert (provider.seen[0].json["model"], (await gateway.usage())["usd"]) == ("dear", 0.003)
    assert (await gateway.call(headers={"do": "reroute", "to": "local-1"})).code == "model_not_priced"


async def test_a_tap_changes_a_stream_and_can_stop_it(start):
    gateway = await start(team={"stack": ["middleware:Shout"]})
    body = (await gateway.call("messages", stream=True)).body
    assert (b"HELLO" in body, b'world"' in body) == (True, False)
    assert b"guardrail_blocked" in body.rpartition(b"event: error\n")[2]
    assert (await gateway.usage())["output_tokens"] > 1


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        (
            ["middleware:NeedsStamp", "middleware:Stamp"],
            "`NeedsStamp` requires `stamp`, which `Stamp` provides",
        ),
        (["middleware:Missing"], "has no attribute 'Missing'"),
        (["absent.layers:Audit"], "No module named 'absent'"),
        ([{"middleware:Stamp": {"colour": 1}}], "unexpected keyword argument 'colour'"),
        ([{"middleware:act": {"colour": 1}}], "can't be made"),
        (["middleware:middleware"], "not a callable"),
    ],
)
async def test_a_layer_that_cannot_work_stops_the_start(start, stack, cause):
    with pytest.raises(ConfigError, match=rf"scallion.yaml:\d+:\d+: stack.*{cause}"):
        await start(stack=stack)


async def test_the_example_layers_work(start, provider, tmp_path):
    shutil.copy(Path(__file__).parents[3] / "examples" / "layers.py", tmp_path)
    gateway = await start(team={"stack": ["lint", "layers:timed", {"layers:CapOutput": {"tokens": 99}}]})
    assert "x-took-ms" in (await gateway.call("messages", max_tokens=5000)).headers
    await gateway.call("responses", max_output_tokens=7)
    assert (provider.seen[0].json["max_tokens"], provider.seen[1].json["max_output_tokens"]) == (99, 7)


@pytest.mark.parametrize("wish", ["reroute", "rename"])
async def test_a_change_of_model_is_limited_as_that_model_and_holds_for_a_retry(start, provider, wish):
    headers, rule = {"do": wish, "to": "wild-big"}, {"models": ["wild-big"], "requests": "1/day"}
    gateway = await start(stack=["rate_limit", "middleware:act", "budget"], team={"limits": rule})
    assert await gateway.statuses(2, headers=headers) == [200, 429]
    for stack in (["retry", "middleware:act"], ["middleware:act", "retry"]):
        provider.will(reply(status=500))
        await (await start(stack=stack)).call(headers=headers)
    assert [seen.json["model"] for seen in provider.seen] == ["wild-big"] * 5


async def test_a_refusal_after_the_whole_stream_is_no_normal_end(start):
    gateway = await start(team={"stack": ["middleware:act"]})
    async with gateway.openai() as sdk:
        events = await sdk.chat.completions.create(
            **wire.request("chat"), stream=True, extra_headers={"do": "regret"}
        )
        with pytest.raises(openai.APIError, match="second thought"):
            [event async for event in events]
