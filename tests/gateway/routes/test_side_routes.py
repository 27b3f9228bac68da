"""Model lists, token counts, and objects that a provider keeps."""

import pytest

from tests.support import wire
from tests.support.gateway import OTHER_KEY, model
from tests.support.provider import HANG, reply, stream
from tests.support.servers import on_every_store

pytestmark = on_every_store


async def test_model_lists_show_what_the_key_may_use(start):
    gateway = await start(team={"models": ["alias", "wild-*", "m"]}, key={"models": ["alias", "wild-one"]})
    async with gateway.openai() as gpt, gateway.anthropic() as claude:
        assert [(each.id, each.object) async for each in gpt.models.list()] == [
            ("alias", "model"),
            ("wild-one", "model"),
        ]
        assert [each.display_name async for each in claude.models.list(limit=1000)] == ["alias", "wild-one"]
        assert (await claude.models.retrieve("alias")).type == "model"
    assert (await gateway.send("/v1/models/m")).code == "model_not_found"
    assert (await gateway.send("/v1/models", key=None)).status == 401


async def test_an_exact_name_wins_and_then_the_longest_pattern(start, provider):
    gateway = await start(models={"*": model("any"), "a-*": model("family"), "a-1": model("exact")})
    for name in ("a-1", "a-2", "b"):
        await gateway.call(model=name)
    assert [seen.json["model"] for seen in provider.seen] == ["exact", "family", "any"]


async def test_each_dialect_goes_to_the_target_that_speaks_it(start, provider):
    providers = {
        name: {"base_url": provider.url, "dialects": [name], "headers": {"x-is": name}}
        for name in ("chat", "messages")
    }
    gateway = await start(
        providers=providers, models={"m": model() | {"targets": [{"provider": p} for p in providers]}}
    )
    await gateway.call("messages")
    await gateway.call("chat")
    assert [seen.headers["x-is"] for seen in provider.seen] == ["messages", "chat"]


async def test_counting_tokens_takes_nothing_and_compacting_is_metered(start, provider):
    gateway = await start(key={"limits": {"requests": "1/day"}})
    provider.otherwise = reply({"input_tokens": 42})
    async with gateway.openai() as gpt, gateway.anthropic() as claude:
        for _ in range(2):
            assert (
                await claude.messages.count_tokens(**wire.request("messages", model="alias"))
            ).input_tokens == 42
            assert (await gpt.responses.input_tokens.count(model="alias", input="Hi")).input_tokens == 42
        provider.will(reply(wire.whole("responses") | {"object": "response.compaction"}))
        await gpt.responses.compact(model="alias", input="Hi")
    assert [seen.target for seen in provider.seen[2:]] == [
        "/v1/messages/count_tokens",
        "/v1/responses/input_tokens",
        "/v1/responses/compact",
    ]
    assert {seen.json["model"] for seen in provider.seen} == {"m"}
    usage = await gateway.usage()
    assert (usage["requests"], usage["usd"]) == (1, 0.00022)


async def test_what_cannot_be_metered_is_refused_with_the_reason(gateway, provider):
    for got in (
        await gateway.send("/v1/batches", {}),
        await gateway.send("/v1/messages/batches", {}),
        await gateway.call("responses", background=True),
    ):
        assert (got.status, "can't be metered" in got.message) == (400, True)
    assert provider.seen == []


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("restart", [False, True])
async def test_a_stored_response_is_its_teams_alone(start, provider, streamed, restart):
    gateway = await start()
    await gateway.call("responses", stream=streamed)
    if restart:
        gateway = await start()
    provider.otherwise = reply(wire.whole("responses", name="later"))
    uses = [
        ("GET", "/v1/responses/resp_1?include[]=x", None),
        ("GET", "/v1/responses/resp_1/input_items", None),
        ("POST", "/v1/responses/resp_1/cancel", b""),
        ("DELETE", "/v1/responses/resp_1", None),
        ("POST", "/v1/responses", wire.request("responses", previous_response_id="resp_1")),
        ("POST", "/v1/responses", wire.request("responses", [{"type": "item_reference", "id": "msg_1"}])),
        ("POST", "/v1/responses", wire.request("responses", [{"id": "msg_1"}])),
        ("POST", "/v1/responses", wire.request("responses", [{"type": "reasoning", "id": "msg_1"}])),
        (
            "POST",
            "/v1/responses",
            wire.request("responses", [{"type": "image_generation_call", "id": "msg_1"}]),
        ),
        ("POST", "/v1/responses", wire.request("responses", [{"id": "msg_1", "content": None}])),
        ("POST", "/v1/responses", b'{"model":"m","input":[{"type":"message","id":"msg_1","id":"new"}]}'),
        ("POST", "/v1/responses/compact", wire.request("responses", previous_response_id="resp_1")),
        ("POST", "/v1/responses/input_tokens", wire.request("responses", previous_response_id="resp_1")),
    ]
    for method, path, body in uses:
        foreign = await gateway.send(path, body, method=method, key=OTHER_KEY)
        assert (foreign.status, foreign.code) == (404, "not_found"), path
        assert (await gateway.send(path, body, method=method)).status == 200
    assert [(seen.method, seen.target) for seen in provider.seen[1:]] == [use[:2] for use in uses]
    assert (await gateway.usage())["requests"] == 9


async def test_a_response_is_owned_from_its_first_event(gateway, provider):
    provider.will(stream(wire.events("responses")[0], HANG), reply())
    async with gateway.open("/v1/responses", wire.request("responses", stream=True)):
        assert (await gateway.send("/v1/responses/resp_1/cancel", b"")).status == 200


async def test_unknown_objects_and_odd_paths_reach_no_provider(gateway, provider):
    await gateway.call("responses", store=False)
    await gateway.call("responses")
    for path in ("resp_1", "resp_2/../resp_9", "resp_2%2F..%2Fresp_9", "resp_2/other", ""):
        assert (await gateway.send(f"/v1/responses/{path}")).status == 404
    assert (await gateway.call("responses", conversation={"id": "conv_1"})).status == 404
    assert (
        await gateway.call("responses", tools=[{"type": "code_interpreter", "container": "cntr_1"}])
    ).status == 404
    assert len(provider.seen) == 2
    resent = [{"type": "reasoning", "id": "rs_9"}, {"id": "msg_9", "role": "assistant", "content": "Hi"}]
    tools = [{"type": "code_interpreter", "container": {"type": "auto"}}]
    assert (await gateway.call("responses", prompt=resent, tools=tools)).status == 200


async def test_a_thread_or_container_is_its_teams_alone(gateway, provider):
    provider.will(reply(wire.whole("messages") | {"container": {"id": "box_1"}}))
    await gateway.call("messages", thread={"type": "create"})
    for fields in ({"container": "box_1"}, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}):
        assert (await gateway.call("messages", key=OTHER_KEY, **fields)).status == 404
        assert (await gateway.call("messages", **fields)).status == 200
