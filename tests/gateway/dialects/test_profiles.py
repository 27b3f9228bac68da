"""A request that the gateway writes keeps its target's rules, as the strict providers enforce them."""

import json

import pytest

from gateway.config import ConfigError, load
from gateway.dialects import CallParams
from gateway.dialects.common.reasoning_envelope import Signature, wrap
from gateway.dialects.profiles.names import parse_model_name
from gateway.dialects.profiles.profile import EFFORTS
from gateway.dialects.profiles.table import RULES, VENDORS_BY_DOMAIN, built_in_profile
from gateway.dialects.translation import TranslationTarget
from gateway.dialects.translation.request import translate_request
from tests.support.agents import hosting, says, turn
from tests.support.gateway import NO_RETRY, model
from tests.support.provider import answer, reply
from tests.support.strict import signed_thinking, strictly

OPUS = "claude-opus-5-5"
HAIKU = "claude-haiku-4-5"
ASTRA = "gpt-6.3-astra"
USER = {"role": "user", "content": "Go on."}
PDF = {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERv8="}
MARK = {"type": "ephemeral"}


@pytest.fixture
def target(start, provider):
    """Makes `send(client, **fields)` for one model, which returns what arrived and what was dropped."""

    async def target(name, dialect="messages", template=False, **entry):
        provider.otherwise = strictly(answer(), template=template)
        models = {"m": model(name)}
        gateway = await start(provider={"dialects": [dialect], **entry}, models=models, stack=NO_RETRY)

        async def send(client="chat", **fields):
            got = await gateway.call(client, **fields)
            assert got.status == 200, got.body
            return provider.seen[-1].json, got.headers.get("x-gateway-dropped", "").split(", ")

        return send

    return target


def closed(**members):
    return {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}


def tool(name="f", schema=None, strict=False):
    return {"type": "function", "name": name, "parameters": schema or closed(), "strict": strict}


def output(schema):
    return {"format": {"type": "json_schema", "name": "r", "schema": schema, "strict": True}}


def used(call_id, result="5"):
    call = {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": call_id, "output": result}]


def marks_in(body):
    return json.dumps(body).count('"cache_control"')


def profile(name):
    return built_in_profile(parse_model_name(name), "")


@pytest.mark.parametrize(
    "name, known",
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5"),
        ("claude-sonnet-4-20250514", "claude-sonnet-4-0"),
        ("claude-3-7-sonnet@20250219", "claude-sonnet-3-7"),
        ("publishers/anthropic/models/claude-opus-5-5@20260922", OPUS),
        ("anthropic/claude-haiku-4.5:thinking", HAIKU),
        ("claude-opus-7[1m]", OPUS),
        ("claude-opus-latest", OPUS),
        ("claude-saga-6", OPUS),
        ("claude-sonnet-5-10", "claude-sonnet-5-5"),
        ("openai.gpt-8-astra", ASTRA),
        ("prod-gpt4o-eu", "gpt-4o"),
        ("openai/o4-mini", "o3"),
    ],
)
def test_a_model_is_known_by_any_spelling_and_a_new_one_by_its_family(name, known):
    assert profile(name) == profile(known) != profile("unknown")


def test_every_rule_has_a_source():
    assert all(rule.source for rule in RULES)


async def test_a_deployment_takes_its_aliass_rules_and_the_config_overrides_them(start, provider):
    def deployed(**profile):
        return {"targets": [{"provider": "p", "model": "prod-7", "profile": profile}]}

    models = {OPUS: deployed(images=True), "m": deployed(like=HAIKU), "n": deployed(efforts=["max"])}
    entry = {"dialects": ["messages"], "profile": {"max_stops": 0}}
    gateway = await start(provider=entry, models=models)
    for name in models:
        await gateway.call(model=name, reasoning_effort="minimal", stop="END")
    efforts = [seen.json.get("output_config", {}).get("effort") for seen in provider.seen]
    assert (efforts, any(b"END" in seen.body for seen in provider.seen)) == (["low", None, "max"], False)


def test_an_unknown_model_to_be_like_is_a_fault(write_config):
    with pytest.raises(ConfigError, match="a known family"):
        load(write_config(provider={"profile": {"like": "mine"}}), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        OPUS,
        HAIKU,
        "claude-opus-4-5",
        "claude-opus-4-6",
        "claude-sonnet-5-6",
        "claude-fable-5-2",
        "gpt-4o",
        ASTRA,
    ],
)
async def test_every_setting_is_fitted_to_the_model(target, name):
    send = await target(name, "messages" if "claude" in name else "responses")
    tools = [{"type": "function", "function": {"name": "f", "parameters": closed()}}]
    usual = {
        "temperature": 0.3,
        "top_p": 0.9,
        "user": "ann@example.com",
        "stop": ["\n", "END"],
        "tools": tools,
    }
    for effort in (None, *EFFORTS):
        await send(reasoning_effort=effort, max_tokens=200_000, **usual)
        await send(reasoning_effort=effort, max_tokens=100, tool_choice="required", **usual)


async def test_a_setting_comes_as_near_as_the_model_allows(target):
    send = await target(OPUS)
    choice = {"type": "function", "name": "f"}
    sent, dropped = await send(
        "responses", reasoning={"effort": "none"}, tools=[tool()], tool_choice=choice, user="ann@example.com"
    )
    assert (sent["output_config"], sent["tool_choice"]) == ({"effort": "low"}, {"type": "auto"})
    assert ("the tool f" in sent["system"][-1]["text"], set(dropped)) == (True, {"effort", "tool_choice"})
    assert len(sent["metadata"]["user_id"]) == 64
    sent, _ = await (await target(HAIKU))(reasoning_effort="low", user="u-7")
    assert (sent["thinking"]["budget_tokens"], sent["metadata"]) == (2_048, {"user_id": "u-7"})


async def test_sampling_stays_while_a_model_does_not_reason(target):
    send = await target("gpt-5.6", "responses")
    assert (await send(temperature=0.2, reasoning_effort="none"))[0]["temperature"] == 0.2
    assert (await send(temperature=0.2, service_tier="on_demand"))[1] == ["service_tier", "temperature"]


async def test_chat_with_tools_does_not_reason_where_it_cannot(target):
    send = await target("gpt-5.6", "chat")
    for effort in ("high", None):
        sent, _ = await send("responses", tools=[tool()], reasoning={"effort": effort})
        assert sent["reasoning_effort"] == "none"


async def test_tools_stay_strict_up_to_claudes_limits(target):
    send = await target(OPUS)
    bounded = closed(minimum={"type": "integer", "minimum": 1})
    sent, dropped = await send("responses", tools=[tool(f"f{n}", bounded, True) for n in range(21)])
    assert [each.get("strict") for each in sent["tools"]] == [True] * 20 + [None]
    assert '{"minimum":1}' in sent["tools"][0]["input_schema"]["properties"]["minimum"]["description"]
    assert (sent["tools"][20]["input_schema"], dropped) == (bounded, ["tools.constraints", "tools.strict"])
    nullable = closed(a={"type": ["string", "null"]}, b={"anyOf": [{"type": "string"}, {"type": "null"}]})
    sent, _ = await send("responses", tools=[tool(f"f{n}", nullable, True) for n in range(10)])
    assert sum("strict" in each for each in sent["tools"]) == 8


ODD_SCHEMAS = [
    {"type": "object", "properties": {"a": {"type": "object", "properties": {"b": {"type": "string"}}}}},
    {
        "anyOf": [closed(a={"type": "string"}), {"$ref": "#/$defs/b"}],
        "$defs": {"b": closed(b={"type": "null"})},
    },
    closed(a={"type": "string", "pattern": r"^(?!_)[^\p{Cc}]+$", "format": "path"}),
    closed(a={"type": "array", "minItems": 2, "uniqueItems": True}),
    closed(a={"oneOf": [{"type": "string"}, {"type": "integer"}]}),
    closed(a={"type": "object", "additionalProperties": {"type": "string"}}),
    closed(a={"$ref": "#/$defs/a", "title": "A"}) | {"$defs": {"a": closed(a={"$ref": "#/$defs/a"})}},
]


@pytest.mark.slow
@pytest.mark.parametrize("name, dialect", [(OPUS, "messages"), ("gpt-4.1", "chat")])
async def test_any_schema_is_accepted(target, name, dialect):
    send = await target(name, dialect)
    for schema in ODD_SCHEMAS:
        for strict in (False, True):
            await send("responses", tools=[tool("f", schema, strict)], text=output(schema))


async def test_references_that_multiply_are_not_followed_for_ever(target):
    inner = [{"$ref": f"#/$defs/d{n}"} for n in range(41)]
    definitions = {f"d{n}": closed(a=inner[n + 1], b=inner[n + 1]) for n in range(40)} | {"d40": closed()}
    tools = [tool(f"f{n}", closed(a=inner[0]) | {"$defs": definitions}, True) for n in range(20)]
    send = await target(OPUS)
    assert (await send("responses", tools=tools))[1] == ["tools.strict"]


async def test_a_choice_at_the_top_keeps_every_member(target):
    sent, _ = await (await target(OPUS))("responses", tools=[tool("f", ODD_SCHEMAS[1])])
    schema = sent["tools"][0]["input_schema"]
    assert (list(schema["properties"]), "required" in schema) == (["a", "b"], False)


async def test_a_format_that_cannot_be_enforced_is_asked_for(target):
    send = await target(OPUS)
    sent, dropped = await send(response_format={"type": "json_object"})
    assert ("JSON object" in sent["system"][0]["text"], dropped) == (True, ["json_object"])
    sent, dropped = await send("responses", text=output(ODD_SCHEMAS[-1]))
    assert ("#/$defs/a" in sent["system"][0]["text"], dropped) == (True, ["json_schema"])
    sent, _ = await send("responses", text=output(ODD_SCHEMAS[0]))
    assert sent["output_config"]["format"]["schema"]["properties"]["a"]["additionalProperties"] is False


@pytest.mark.parametrize("name, lengths", [("gpt-4.1", [40, 40, 1]), ("devstral-2", [9, 9, 9])])
async def test_an_id_changes_only_when_it_must_and_alike_in_call_and_result(target, name, lengths):
    send = await target(name, "chat")
    sent, _ = await send("responses", input=[USER, *used("a" * 51), *used("a" * 52), *used("c")])
    calls = [call["id"] for each in sent["messages"] for call in each.get("tool_calls", ())]
    assert calls == [each["tool_call_id"] for each in sent["messages"] if each["role"] == "tool"]
    assert ([len(each) for each in calls], len(set(calls))) == (lengths, 3)


async def test_a_chat_template_gets_one_system_message_and_a_line_for_a_file(target):
    send = await target("Qwen/Qwen3.5-27B", "chat", template=True)
    history = [USER, *used("c", [PDF]), {"role": "developer", "content": "Hurry."}]
    sent, dropped = await send("responses", instructions="Be brief.", input=history)
    assert [each["role"] for each in sent["messages"]] == ["system", "user", "assistant", "tool", "user"]
    assert ("a.pdf" in sent["messages"][3]["content"], set(dropped)) == (True, {"document", "system_role"})


async def test_mistral_gets_a_reply_between_a_result_and_the_user(target):
    sent, _ = await (await target("mistral-large", "chat"))("responses", input=[USER, *used("c"), USER])
    assert [each["role"] for each in sent["messages"][2:]] == ["tool", "assistant", "user"]


async def test_a_past_text_gets_its_likely_phase(target):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    said = {"role": "assistant", "content": "So."}
    result = {"role": "tool", "tool_call_id": "c", "content": "5"}
    send = await target(ASTRA, "responses")
    sent, _ = await send(messages=[USER, said | {"tool_calls": [call]}, result, said, USER])
    assert [item["phase"] for item in sent["input"] if "phase" in item] == ["commentary", "final_answer"]


async def test_another_vendors_reasoning_does_not_go_to_openai(target):
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": wrap(Signature("reasoning_content"), 4)}
    said = {"role": "assistant", "content": [thought, {"type": "text", "text": "So."}]}
    send = await target("gpt-5.5", "chat", preset="openai")
    sent, dropped = await send("messages", messages=[USER, said, USER])
    assert (sent["messages"][1], dropped) == ({"role": "assistant", "content": "So."}, ["reasoning"])


async def test_system_text_leads_the_input_of_responses(target):
    sent, _ = await (await target(ASTRA, "responses"))("messages", system="Be brief.")
    assert (sent["input"][0], "instructions" in sent) == (
        {"role": "developer", "content": "Be brief."},
        False,
    )


@pytest.mark.parametrize("entry", [{"drop": ["stream_options"]}, {"profile": {"stream_options": False}}])
async def test_stream_options_can_be_left_out(target, entry):
    send = await target("gpt-4.1", "chat", **entry)
    for client, fields in [
        ("messages", {}),
        ("chat", {}),
        ("chat", {"stream_options": {"include_usage": True}}),
    ]:
        assert "stream_options" not in (await send(client, stream=True, **fields))[0]


async def test_claudes_prefix_is_marked_unless_the_client_has_marks(target):
    send = await target(OPUS)
    sent, _ = await send("responses", instructions="Be brief.", input=[USER, *used("a"), *used("b")])
    marked = [marks_in(each) for each in (sent["system"], *sent["messages"])]
    assert marked == [1, 0, 0, 1, 0, 1]
    own = {"role": "user", "content": [{"type": "text", "text": "A", "cache_control": MARK | {"ttl": "1h"}}]}
    sent, dropped = await send(messages=[own, USER])
    assert (marks_in(sent), sent["messages"][0]["content"][0], dropped) == (1, own["content"][0], [""])
    sent, dropped = await send(messages=[own] * 6)
    assert (marks_in(sent), dropped) == (4, ["cache_control"])
    assert marks_in((await (await target(OPUS, drop=["cache_control"]))())[0]) == 0


async def test_claude_is_marked_in_chat_at_openrouter(start, provider):
    entry = {"preset": "openrouter", "dialects": ["chat"]}
    gateway = await start(provider=entry, models={"m": model("anthropic/claude-opus-5.5")})
    await gateway.call("responses", instructions="Be brief.", input=[USER, *used("a")])
    assert [marks_in(each) for each in provider.seen[0].json["messages"]] == [1, 1, 0, 1]


async def thinks(request, seen):
    content = [signed_thinking(seen.json), {"type": "text", "text": "Done."}]
    body = {"content": content, "stop_reason": "end_turn", "usage": {"input_tokens": 1, "output_tokens": 1}}
    return await reply(body)(request, seen)


@pytest.mark.parametrize("name, effort", [(OPUS, "high"), ("claude-sonnet-5-5", "none")])
async def test_bound_thinking_outlives_a_later_instruction_and_a_change_of_tools(
    start, provider, name, effort
):
    provider.otherwise = strictly(thinks)
    gateway = await start(provider={"dialects": ["messages"]}, models={"m": model(name)})
    history = [{"role": "developer", "content": "Be brief."}, USER]
    for tools in ([tool()], [tool()], []):
        got = await gateway.call("responses", input=history, tools=tools, reasoning={"effort": effort})
        assert got.status == 200, got.body
        history += [*got.json["output"], {"role": "developer", "content": "A new sandbox."}, USER]
    first, second, _ = (seen.json for seen in provider.seen)
    assert (second["system"], "signed." in json.dumps(second)) == (first["system"], effort == "high")


async def test_another_vendors_thinking_does_not_go_back_to_claude(start, provider):
    provider.otherwise = strictly(answer())
    models = {"m": model(OPUS, fallbacks=["other"]), "other": model("glm-5")}
    gateway = await start(provider={"dialects": ["messages"]}, models=models)
    unsigned = {"type": "thinking", "thinking": "Hmm.", "signature": ""}
    signed = unsigned | {"signature": "Claude's"}
    said = {"type": "text", "text": "Done."}
    history = [USER]
    for blocks in ([signed, said], [unsigned, said], [{"type": "thinking", "thinking": "Hmm."}]):
        history += [{"role": "assistant", "content": blocks}, USER]
    got = await gateway.call("messages", messages=history, max_tokens=9)
    kept = [each["content"] for each in provider.seen[0].json["messages"] if each["role"] == "assistant"]
    assert (got.headers["x-gateway-dropped"], kept) == ("reasoning", [[signed, said], [said]])
    provider.will(reply({}, 503), answer())
    await gateway.call("messages", messages=history, max_tokens=9)
    assert provider.seen[-1].json["messages"] == history


async def test_a_hosted_step_is_fitted_to_each_target(start, provider):
    provider.will(reply({}, 503), says("Hello."))
    models = {"m": model(OPUS, fallbacks=["other"]), "other": model("glm-5")}
    config = hosting(instructions="Be brief.")
    gateway = await start(provider={"dialects": ["messages"]}, models=models, **config)
    assert (await turn(gateway))["output"] == "Hello."
    fitted = [
        (marks_in(seen.json), b"drop_block" in seen.body, "anthropic-beta" in seen.headers)
        for seen in provider.seen
    ]
    assert fitted == [(2, True, True), (0, False, False)]


@pytest.mark.parametrize(("name", "sent"), [("gpt-4.1", None), ("gpt-5.5", "low")])
async def test_verbosity_goes_only_where_it_is_taken_and_metadata_not_to_chat(target, name, sent):
    send = await target(name, "chat")
    body, dropped = await send("responses", text={"verbosity": "low"}, metadata={"a": "b"})
    assert (body.get("verbosity"), "text.verbosity" in dropped) == (sent, not sent)
    assert "metadata" in dropped


async def test_a_tool_without_members_gets_properties_at_openai(target):
    send = await target("gpt-4.1", "chat", preset="openai", api_key="made-up-key")
    body, _ = await send("messages", tools=[{"name": "now", "input_schema": {"type": "object"}}])
    assert body["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}


async def test_another_models_turn_gets_reasoning_where_it_is_needed(target):
    send = await target("kimi-k2.5", "chat", template=True, profile={"needs_reasoning": True})
    body, _ = await send("responses", input=[USER, *used("c")])
    assert [message.get("reasoning_content") for message in body["messages"]] == [None, " ", None]


@pytest.mark.parametrize(
    ("host", "name", "refused"),
    [
        ("api.mistral.ai", "devstral-latest", {"user", "reasoning_effort", "verbosity"}),
        ("api.groq.com", "llama-3.3-70b", {"prompt_cache_key", "reasoning_effort", "verbosity"}),
        ("api.groq.com", "qwen/qwen3-32b", {"prompt_cache_key", "reasoning_effort", "verbosity"}),
    ],
)
def test_a_vendor_gets_none_of_the_hints_that_it_refuses(host, name, refused):
    hints = {
        "user": "u",
        "prompt_cache_key": "k",
        "reasoning": {"effort": "high"},
        "text": {"verbosity": "low"},
    }
    rules = built_in_profile(parse_model_name(name), dict(VENDORS_BY_DOMAIN)[host.removeprefix("api.")])
    body = json.dumps({"input": "Hi", **hints}).encode()
    to = TranslationTarget("chat", name, 100, drop=rules.drop, profile=rules)
    sent = translate_request(body, CallParams("m", False, None), "responses", to).request
    assert {"user", "prompt_cache_key", "reasoning_effort", "verbosity"} - sent.names == refused


@pytest.mark.parametrize("label", ["image/png", "application/octet-stream"])
async def test_claude_gets_an_image_under_its_true_type(target, label):
    send = await target(OPUS)
    image = {"type": "image_url", "image_url": {"url": f"data:{label};base64,/9j/4AAQ"}}
    body, _ = await send(messages=[{"role": "user", "content": [image]}])
    assert body["messages"][0]["content"][0]["source"]["media_type"] == "image/jpeg"


async def test_claude_gets_words_for_a_failure_that_has_none(target):
    send = await target(OPUS)
    call = {"type": "apply_patch_call", "call_id": "c", "operation": {"type": "delete_file", "path": "a"}}
    failed = {"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": ""}
    body, _ = await send("responses", input=[USER, call, failed])
    result = body["messages"][-1]["content"][0]
    assert (result["is_error"], result["content"]) == (True, "(The call failed.)")
