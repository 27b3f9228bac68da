"""A client of one dialect on a provider of another."""

import asyncio
import json
from itertools import permutations, product

import anthropic
import openai
import pytest

from tests.support import wire
from tests.support.agents import SIGNATURE, calls, heard, hosting, says, turn
from tests.support.conversation import Conversation
from tests.support.gateway import NO_RETRY, model, until
from tests.support.oversight import SECRET, guarded
from tests.support.provider import DROP, HANG, answer, reply, stream

in_six_directions = pytest.mark.parametrize("client, spoken", list(permutations(wire.DIALECTS, 2)))
streamed_or_not = pytest.mark.parametrize("streams", [False, True])
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
THREE = [("weather", {"city": "Paris"}), ("weather", {"city": 'K"öln 😀'}), ("now", {})]
TOOLS = {"weather": SCHEMA, "now": {"type": "object"}}
PNG = "data:image/png;base64,AAAA"


@pytest.fixture
def speaking(start):
    async def speaking(dialect, entry=None, **config):
        return await start(provider={"dialects": [dialect], **(entry or {})}, **{"stack": NO_RETRY} | config)

    return speaking


def chunks(*deltas, finish="tool_calls"):
    choices = [*({"delta": each} for each in deltas), {"delta": {}, "finish_reason": finish}]
    events = [{"object": "chat.completion.chunk", "choices": [{"index": 0, **each}]} for each in choices] + [
        {"object": "chat.completion.chunk", "choices": [], "usage": wire.usage("chat", wire.USUAL)}
    ]
    return stream(*(wire.event(each, False) for each in events), b"data: [DONE]\n\n")


def piece(index, arguments, **fields):
    name = {"name": fields.pop("name")} if "name" in fields else {}
    return {"tool_calls": [{"index": index, **fields, "function": {**name, "arguments": arguments}}]}


@pytest.mark.slow
@in_six_directions
@streamed_or_not
async def test_an_sdk_completes_a_conversation_with_parallel_tools(
    speaking, provider, client, spoken, streams
):
    gateway, counts = await speaking(spoken), wire.Counts(10, 20, read=2000, written=500)
    provider.will(says("Let me look.", *THREE, thinks=True, counts=counts), says("Sunny.", counts=counts))
    async with Conversation(gateway, client, "Weather?", TOOLS, streams) as talk:
        first = await talk.step()
        second = await talk.step("sun", "rain", "noon")
    assert (first.text, first.calls) == (
        "Let me look.",
        [(f"call_1_{n}", *each) for n, each in enumerate(THREE)],
    )
    stops = {
        "chat": ("tool_calls", "stop"),
        "responses": ("completed",) * 2,
        "messages": ("tool_use", "end_turn"),
    }
    assert (second.text, (first.stop, second.stop)) == ("Sunny.", stops[client])
    asked = heard(provider.seen[1])
    assert (asked.tools, asked.last_results, asked.signatures) == (
        TOOLS,
        ["sun", "rain", "noon"],
        [SIGNATURE],
    )
    for name, expected in wire.usage(client, counts).items():
        got = second.usage.get(name, expected) if name == "cache_creation" else second.usage[name]
        assert expected.items() <= got.items() if isinstance(expected, dict) else got == expected
    assert (await gateway.usage())["usd"] == pytest.approx(2 * 0.00187)


async def test_three_calls_from_messages_are_indexed_from_zero_for_chat(speaking, provider):
    provider.will(says("Let me look.", *THREE, thinks=True))
    body = (await (await speaking("messages")).call(stream=True)).body
    deltas = [
        json.loads(line[6:])["choices"][0]["delta"]
        for line in body.split(b"\n")
        if line.startswith(b"data: {")
    ]
    opened = [
        (call["index"], call["id"]) for each in deltas for call in each.get("tool_calls", ()) if "id" in call
    ]
    assert opened == [(n, f"call_1_{n}") for n in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("client", wire.DIALECTS)
async def test_a_call_whose_id_is_only_in_its_first_fragment(speaking, provider, client):
    text = json.dumps(arguments := {"city": "Saint-Étienne!"}, ensure_ascii=False).ljust(30)
    ten = [piece(0, text[at : at + 3]) for at in range(0, 30, 3)]
    provider.will(
        chunks(
            {"role": "assistant"} | piece(0, "", id="c1", type="function", name="weather"),
            piece(0, "", id=""),
            *ten,
        )
    )
    async with Conversation(await speaking("chat"), client, "Weather?", TOOLS) as talk:
        assert (await talk.step()).calls == [("c1", "weather", arguments)]


@pytest.mark.slow
@pytest.mark.parametrize("client", ["responses", "messages"])
@pytest.mark.parametrize(
    "deltas",
    [
        [
            piece(0, '{"a"', id="x", name="f"),
            piece(1, '{"b"', id="y", name="g"),
            piece(0, ":1}"),
            piece(1, ":2}"),
        ],
        [piece(0, '{"a":1}', id="x", name="f"), piece(0, '{"b":2}', id="y", name="g")],
        [piece(0, '{"a":1}', name="f"), piece(1, '{"b":2}', name="g")],
        [piece(0, '{"a":1}', id="x", name="f"), piece(1, '{"b":2}', id="x", name="g")],
        [
            piece(0, '{"a":', id="x"),
            piece(0, "1}", name="f"),
            {"content": "\n"},
            piece(1, {"b": 2}, id="y", name="g"),
        ],
    ],
    ids=["interleaved", "all numbered 0", "no ids", "equal ids", "a late name"],
)
async def test_calls_that_a_chat_provider_sends_oddly(speaking, provider, client, deltas):
    provider.will(chunks(*deltas, finish="stop"))
    async with Conversation(await speaking("chat"), client, "Go.", TOOLS) as talk:
        said = await talk.step()
    assert [each[1:] for each in said.calls] == [("f", {"a": 1}), ("g", {"b": 2})]
    assert (len({each[0] for each in said.calls} - {""}), said.stop in ("tool_use", "completed")) == (2, True)


@in_six_directions
async def test_a_stream_is_translated_as_it_comes(speaking, provider, client, spoken):
    gateway, go_on, events = await speaking(spoken), asyncio.Event(), wire.events(spoken)
    cut = next(at for at, event in enumerate(events) if b"there," in event)
    provider.will(stream(*events[:cut], go_on, *events[cut:]))
    async with gateway.open(wire.PATHS[client], wire.request(client, stream=True)) as response:
        await response.content.readuntil(b"Hello")
        go_on.set()
        assert b"world" in await response.read()


@pytest.mark.slow
@in_six_directions
@streamed_or_not
async def test_a_provider_may_stream_or_not_whatever_was_asked(speaking, provider, client, spoken, streams):
    provider.will(reply(wire.whole(spoken)) if streams else stream(*wire.events(spoken)))
    assert await (await speaking(spoken)).sdk_text(client, stream=streams) == wire.TEXT


@in_six_directions
async def test_a_reply_that_is_cut_off_says_so(speaking, provider, client, spoken):
    provider.will(says("It is", cut_off=True))
    async with Conversation(await speaking(spoken), client, "Go.", {}, streams=False) as talk:
        assert (await talk.step()).stop == {"chat": "length", "responses": "incomplete"}.get(
            client, "max_tokens"
        )


@in_six_directions
async def test_a_providers_error_comes_in_the_clients_shape(speaking, provider, client, spoken):
    gateway = await speaking(spoken)
    provider.will(
        reply({"error": {"message": "Slow down, provider-secret."}}, 429, {"retry-after": "7"}),
        reply({"error": {"message": "This model's maximum context length is 8 tokens."}}, 400),
        reply(b"<html>Bad gateway</html>", 502, {"content-type": "text/html"}),
    )
    with pytest.raises(
        (openai.RateLimitError, anthropic.RateLimitError), match=r"Slow down, \[redacted\]"
    ) as raised:
        await gateway.sdk_text(client, stream=True)
    assert raised.value.response.headers["retry-after"] == "7"
    long, html = await gateway.call(client), await gateway.call(client)
    assert (long.status, long.code, "prompt is too long" in long.message) == (
        400,
        "context_length_exceeded",
        True,
    )
    assert (html.status, "Bad gateway" in html.message, "type" in html.json) == (
        502,
        True,
        client == "messages",
    )


@pytest.mark.slow
@in_six_directions
@pytest.mark.parametrize("how", ["drop", "error", "garbage", "clean close"])
async def test_a_broken_stream_raises_and_invents_no_finish(speaking, provider, client, spoken, how):
    gateway, events = await speaking(spoken), wire.events(spoken)
    cut = next(at for at, event in enumerate(events) if b"world" in event)
    error = wire.event({"type": "error", "error": {"type": "api_error", "message": "No."}}, spoken != "chat")
    ending = {"drop": [DROP], "error": [error], "garbage": [b"data: {oops\n\n"]}.get(how, [])
    provider.otherwise = stream(*events[:cut], *ending)
    with pytest.raises((openai.APIError, anthropic.APIError)):
        await gateway.sdk_text(client, stream=True)
    body = (await gateway.call(client, stream=True)).body
    assert not any(word in body for word in (b"[DONE]", b"message_stop", b"response.completed"))
    assert (await gateway.settled(2))["estimated_usd"] > 0


async def test_arguments_that_are_not_json_do_not_become_an_empty_call(speaking, provider):
    provider.will(calls(("delete", '{"only": ')))
    got = await (await speaking("chat")).call("messages")
    assert (got.status, "not a JSON object" in got.message) == (502, True)


async def test_a_provider_that_pings_or_works_unseen_is_not_idle(speaking, provider, clock):
    gateway = await speaking("messages", stack=[*NO_RETRY[:-1], {"timeout": {"idle": "10s"}}])
    events, go_on = wire.events("messages"), asyncio.Event()
    provider.will(stream(*events[:3], go_on, wire.event({"type": "ping"}), HANG))
    async with gateway.open("/v1/chat/completions", wire.request("chat", stream=True)) as response:
        await response.content.readuntil(b"assistant")
        clock.advance(9)
        go_on.set()
        await response.content.readuntil(b": keep-alive")
        clock.advance(9)
        assert provider.active == 1
        clock.advance(2)
        assert b"silent for 10 s" in await response.read()


@pytest.mark.parametrize(
    "client, spoken, fields, dropped",
    [
        (
            "chat",
            "messages",
            {"seed": 0, "temperature": 1.5, "made\r\nup": 1, "top_p": 0.5},
            "seed, other, temperature",
        ),
        (
            "chat",
            "responses",
            {"frequency_penalty": 1, "logprobs": False, "n": 1, "user": "u"},
            "frequency_penalty",
        ),
        ("responses", "messages", {"store": True, "text": {"verbosity": "low"}}, "store, text.verbosity"),
        (
            "responses",
            "chat",
            {"store": False, "prompt_cache_key": "k", "reasoning": {"effort": "low"}},
            None,
        ),
        (
            "messages",
            "chat",
            {"top_k": 5, "system": [{"type": "text", "text": "Hm.", "cache_control": {"type": "ephemeral"}}]},
            "top_k, cache_control",
        ),
    ],
)
async def test_a_hint_with_no_equivalent_is_dropped_and_named(
    speaking, provider, client, spoken, fields, dropped
):
    got = await (await speaking(spoken)).call(client, **fields)
    assert (got.status, got.headers.get("x-gateway-dropped")) == (200, dropped)
    assert not any(name.encode() in provider.seen[0].body for name in (dropped or "nothing").split(", "))


@pytest.mark.slow
@pytest.mark.parametrize(
    "client, spoken, fields, name",
    [
        ("chat", "messages", {"n": 2}, "n"),
        ("chat", "messages", {"logprobs": True}, "logprobs"),
        ("chat", "responses", {"prompt": [{"type": "input_audio", "input_audio": {}}]}, "input_audio"),
        (
            "messages",
            "chat",
            {"tools": [{"type": "web_search_20250305", "name": "s"}]},
            "web_search_20250305",
        ),
        ("messages", "chat", {"messages": [{"role": "assistant", "content": "It is"}]}, "prefill"),
        ("responses", "chat", {"tools": [{"type": "tool_search"}], "tool_choice": "required"}, "tool_choice"),
        ("responses", "chat", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", "messages", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", "messages", {"input": [{"id": "msg_1"}]}, "item_reference"),
        ("chat", "messages", {"messages": [{"role": "tool", "content": "5"}]}, "tool_call_id"),
    ],
)
async def test_what_would_change_the_meaning_is_refused_by_name(
    speaking, provider, client, spoken, fields, name
):
    gateway = await speaking(spoken)
    got = await gateway.call(client, **fields)
    assert (got.status, got.code, f"`{name}`" in got.message, provider.seen) == (
        400,
        "invalid_request",
        True,
        [],
    )
    assert (await gateway.call(client)).status == 200


async def test_a_providers_entry_can_drop_more(speaking, provider):
    gateway = await speaking(
        "chat", {"drop": ["web_search", "reasoning_effort"], "max_tokens_field": "max_completion_tokens"}
    )
    got = await gateway.call(
        "responses", tools=[{"type": "web_search"}], reasoning={"effort": "low"}, max_output_tokens=9
    )
    assert got.headers["x-gateway-dropped"] == "web_search, reasoning_effort"
    assert provider.seen[0].json == wire.request("chat", max_completion_tokens=9)


async def test_a_tool_is_dropped_in_any_version_and_a_tiny_cap_is_raised(speaking, provider):
    gateway = await speaking("responses", {"drop": ["web_search"]})
    got = await gateway.call("messages", tools=[{"type": "web_search_20250305", "name": "s"}], max_tokens=1)
    assert got.headers["x-gateway-dropped"] == "web_search_20250305"
    assert provider.seen[0].json["max_output_tokens"] == 16


async def test_a_target_is_asked_in_the_first_dialect_that_can_say_it(start, provider):
    gateway = await start(provider={"dialects": ["messages", "chat"]})
    await gateway.call("responses")
    await gateway.call("responses", moderation={"model": "m"})
    assert [each.dialect for each in provider.seen] == ["messages", "chat"]


async def test_headers_and_caps_fit_the_target(speaking, provider):
    gateway = await speaking("messages", models={"m": model("theirs", max_output_tokens=500)})
    await gateway.send(
        "/v1/chat/completions?x=1", wire.request("chat"), headers={"openai-project": "p", "traceparent": "t"}
    )
    await gateway.call(max_tokens=9_000)
    seen = provider.seen[0]
    assert (seen.target, seen.json["model"], [each.json["max_tokens"] for each in provider.seen]) == (
        "/v1/messages",
        "theirs",
        [500, 500],
    )
    names = ("x-api-key", "anthropic-version", "traceparent", "openai-project", "authorization")
    assert [*map(seen.headers.get, names)] == ["provider-secret", "2023-06-01", "t", None, None]


async def test_an_image_in_a_result_reaches_chat_in_a_users_message(speaking, provider):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    history = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "see", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [image]}]},
    ]
    await (await speaking("chat")).call("messages", messages=history)
    *_, result, shown = provider.seen[0].json["messages"]
    assert (result["role"], shown["role"], shown["content"][1]["image_url"]) == ("tool", "user", {"url": PNG})


@pytest.mark.parametrize("spoken, streams", list(product(["chat", "messages"], [False, True])))
async def test_codexs_kinds_of_tool_go_as_functions_and_come_back_as_they_were(
    speaking, provider, spoken, streams
):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    found = {"type": "namespace", "name": "mcp.shop", "tools": [{"type": "function", "name": "buy" * 30}]}
    history = [
        {"role": "user", "content": "Go."},
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "shop"}},
        {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [found]},
    ]

    async def call_each(request, seen):
        search, patch, buy = heard(seen).tools
        assert (b"start: X" in seen.body, len(buy), buy in heard(seen).last_results[0]) == (True, 64, True)
        return await calls((search, {"query": "x"}), (patch, {"input": 'a\n"b"'}), (buy, {}))(request, seen)

    provider.will(call_each)
    async with (await speaking(spoken)).openai() as sdk:
        tools = [{"type": "tool_search", "execution": "client"}, patch]
        got = await sdk.responses.create(model="m", input=history, tools=tools, stream=streams)
        searched, patched, bought = ([each async for each in got][-1].response if streams else got).output
    assert (searched.type, searched.arguments) == ("tool_search_call", {"query": "x"})
    assert (patched.type, patched.input) == ("custom_tool_call", 'a\n"b"')
    assert (bought.namespace, bought.name) == ("mcp.shop", "buy" * 30)


@in_six_directions
async def test_reasoning_from_another_dialect_never_reaches_a_provider_of_the_clients_own(
    start, provider, client, spoken
):
    providers = {name: {"base_url": provider.url, "dialects": [name]} for name in (client, spoken)}
    models = {"m": {"targets": [{"provider": client}, {"provider": spoken}]}}
    gateway = await start(providers=providers, models=models)
    provider.will(reply({}, 503), calls(("now", {}), thinks=True), says("Noon."))
    thinking = {"thinking": {"type": "adaptive"}} if client == "messages" else {}
    async with Conversation(gateway, client, "Time?", TOOLS, streams=False, **thinking) as talk:
        await talk.step()
        assert "SCALLION_SEALED_REASONING_VERSION_1." in str(talk.history)
        assert (await talk.step("12")).text == "Noon."
    assert (provider.seen[2].dialect, b"SCALLION_SEALED_REASONING_VERSION_1." in provider.seen[2].body) == (
        client,
        False,
    )


@in_six_directions
async def test_guardrails_the_cache_and_lint_work_on_a_translated_stream(speaking, provider, client, spoken):
    provider.otherwise = answer(words=["It is ", SECRET[:9], SECRET[9:]])
    config = guarded(action="redact", stream="window")
    gateway = await speaking(spoken, stack=["lint", "cache", *config["stack"]])
    assert [await gateway.sdk_text(client, stream=True) for _ in range(2)] == ["It is [REDACTED]"] * 2
    assert len(provider.seen) == 1


async def test_a_hang_up_closes_the_providers_socket(speaking, provider):
    gateway = await speaking("messages")
    provider.will(stream(*wire.events("messages")[:4], HANG))
    await gateway.leave_after("chat", b"data: {")
    await until(provider.seen[0].hung_up.is_set)
    assert (await gateway.settled())["input_tokens"] == 10


async def test_side_routes_without_a_target_of_their_dialect(speaking, provider):
    gateway = await speaking("chat")
    counted = await gateway.send("/v1/messages/count_tokens", wire.request("messages", "four" * 100))
    assert (100 < counted.json["input_tokens"] < 130, counted.headers["x-gateway-estimated"]) == (
        True,
        "true",
    )
    assert ("only in: chat" in (await gateway.call("embeddings")).message, provider.seen) == (True, [])


@pytest.mark.slow
@in_six_directions
@streamed_or_not
async def test_a_hosted_turn_fails_over_to_another_dialect(start, provider, client, spoken, streams):
    providers = {name: {"base_url": provider.url, "dialects": [name]} for name in (client, spoken)}
    models = {"m": {"targets": [{"provider": client}, {"provider": spoken}]}}
    gateway = await start(providers=providers, models=models, **hosting({"add": {}}))
    provider.will(reply({}, 429, {"retry-after": "60"}), calls(("add", {"a": 1}), thinks=True), says("Two."))
    assert (await turn(gateway, stream=streams))["output"] == "Two."
    assert (heard(provider.seen[2]).last_results, heard(provider.seen[2]).signatures) == (["2"], [SIGNATURE])


async def test_a_system_text_parts_no_call_from_its_result_and_repeated_ids_are_told_apart(
    speaking, provider
):
    call = {"type": "function_call", "call_id": "c", "name": "now", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "noon"}
    aside, said = {"role": "developer", "content": "Hurry."}, {"role": "assistant", "content": "Noon."}
    history = [{"role": "user", "content": "Time?"}, call, aside, result, call, result, said, aside]
    await (await speaking("chat", {"profile": {"late_system": True}})).call("responses", input=history)
    roles = [each["role"] for each in provider.seen[0].json["messages"]]
    assert roles == ["user", "assistant", "tool", "system", "assistant", "tool", "assistant", "system"]
    await (await speaking("messages")).call("responses", input=history)
    asked = heard(provider.seen[1])
    assert (list(asked.results), asked.items[-1], asked.is_valid()) == (
        ["c", "c_2"],
        ("user", "<system>\nHurry.\n</system>"),
        True,
    )


async def test_a_reply_that_failed_or_was_cut_off_in_a_call_does_not_look_whole(speaking, provider):
    provider.will(
        reply(wire.whole("responses") | {"status": "failed"}),
        calls(("run", '{"input": "rm -rf /t'), cut_off=True),
    )
    assert (await (await speaking("responses")).call()).status == 502
    (item,) = (
        await (await speaking("chat")).call("responses", tools=[{"type": "custom", "name": "run"}])
    ).json["output"]
    assert (item["status"], item["input"]) == ("incomplete", "")


async def test_a_prompt_that_is_found_too_long_in_mid_stream_is_told_as_such(speaking, provider):
    failed = {
        "type": "response.failed",
        "response": {"error": {"code": "context_length_exceeded", "message": "No."}},
    }
    provider.will(stream(wire.events("responses")[0], wire.event(failed)))
    with pytest.raises(anthropic.APIError, match=r"prompt is too long.*invalid_request_error"):
        await (await speaking("responses")).sdk_text("messages", stream=True)


async def test_a_tier_that_is_dropped_does_not_change_the_price(speaking):
    gateway, costs = await speaking("chat", models={"m": model("gpt-5", price=None)}), []
    for fields in ({}, {"speed": "flex"}):
        await gateway.call("messages", **fields)
        costs.append((await gateway.usage())["usd"])
    assert costs[1] == 2 * costs[0] > 0
