"""Each vendor's usage is read as the vendor defines it, and charged as its invoice would be."""

import pytest

from gateway.dialects.profiles import usage as layouts
from tests.support import wire
from tests.support.bills import BUDGET, charged, chat_tokens, tokens
from tests.support.gateway import model
from tests.support.provider import stream

FABLE, OPUS, HAIKU = "claude-fable-5-2", "claude-opus-5-5", "claude-haiku-5-5"


@pytest.fixture
async def listed(start):
    """A gateway that has only the catalogue's prices."""
    return await start(models={"*": model(price=None)}, team=BUDGET)


def step(kind, name, fresh, output):
    return tokens(fresh, output, type=kind, model=name)


def handover(category):
    return {"type": "fallback", "trigger": {"type": "refusal", "category": category}}


@pytest.mark.parametrize(
    ("output", "category", "usd"), [(4000, "cyber", 1.38), (0, "cyber", 0.42), (0, "bio", 1.22)]
)
async def test_a_model_that_declines_is_charged_at_its_own_rates(listed, provider, output, category, usd):
    steps = [step("message", FABLE, 100_000, output), step("fallback_message", OPUS, 100_000, 1000)]
    usage = tokens(100_000, 1000, iterations=steps)
    fields = {"content": [handover(category)], "usage": usage}
    assert await charged(listed, provider, "messages", fields, model=FABLE) == usd

    events = [
        {"type": "message_start", "message": {"usage": tokens(100_000, 1)}},
        {"type": "content_block_start", "content_block": handover(category)},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    provider.will(stream(*map(wire.event, events)))
    await listed.call("messages", model=FABLE, stream=True)
    total = await listed.usage()
    assert (total["usd"], total["estimated_usd"], total["input_tokens"]) == (2 * usd, 0, 400_000)


async def test_each_step_has_its_own_model_speed_and_context_tier(listed, provider):
    async def cost(name, fresh, output, *steps, **more):
        usage = tokens(fresh, output, iterations=steps, **more)
        return await charged(listed, provider, "messages", {"usage": usage}, model=name)

    advisor = step("advisor_message", FABLE, 20_000, 2000)
    assert await cost(HAIKU, 10_000, 2000, step("message", None, 10_000, 2000), advisor) == 0.242
    assert await cost(OPUS, 1000, 0, step("message", None, 1000, 0), advisor, speed="fast") == 0.248
    short = step("message", None, 60_000, 0)
    assert await cost(HAIKU, 120_000, 0, short, short) == 0.012  # neither prompt is above 100,000
    assert await cost(HAIKU, 1000, 0, step("compaction", None, 200_000, 0)) == 0.1001
    assert await cost(FABLE, 1000, 0, step("fallback_message", OPUS, 1000, 0)) == 0.004
    assert (await listed.usage())["estimated_usd"] == 0
    assert await cost(HAIKU, 1000, 0, step("advisor_message", "claude-opus-9", 1000, 0)) == 0.0041
    assert (await listed.usage())["estimated_usd"] == 0.004


async def test_an_advisor_has_the_price_that_the_config_gives_it(start, provider):
    gateway = await start(models={"m": model(HAIKU, None), "wise": model(FABLE, {"input": 1, "output": 1})})
    usage = tokens(10_000, 0, iterations=[step("advisor_message", FABLE, 10_000, 0)])
    assert await charged(gateway, provider, "messages", {"usage": usage}) == 0.011


async def test_only_some_refusals_before_any_output_are_billed(listed, provider):
    cases = [("cyber", 0, 0), (None, 0, 0), ("bio", 0, 0.4), ("cyber", 1000, 0.42)]
    for category, output, usd in cases:
        ending = {"stop_reason": "refusal", "stop_details": {"category": category}}
        fields = {"content": [], "usage": tokens(100_000, output), **ending}
        assert await charged(listed, provider, "messages", fields, model=OPUS) == usd
    events = [
        {"type": "message_start", "message": {"usage": tokens(100_000, 1)}},
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 0}},
        {"type": "message_stop"},
    ]
    provider.will(stream(*map(wire.event, events)))
    await listed.call("messages", model=OPUS, stream=True)
    usage = await listed.usage()
    assert (usage["usd"], usage["input_tokens"]) == (0.82, 500_000)


async def test_surcharges_apply_to_tokens_and_not_to_fees(listed, provider):
    usage = tokens(100_000, 1000, inference_geo="us", server_tool_use={"web_search_requests": 1})
    assert await charged(listed, provider, "messages", {"usage": usage}, model=OPUS) == 0.472
    slowed = {"usage": tokens(100_000, 1000, speed="standard", inference_geo="global")}
    assert await charged(listed, provider, "messages", slowed, model=OPUS, speed="fast") == 0.42
    details = {"cache_write_tokens": 100_000, "cache_write_tokens_details": {"ttl_12h_tokens": 100_000}}
    usage = tokens(100_000, 0, input_tokens_details=details)
    assert await charged(listed, provider, "responses", {"usage": usage}, model="gpt-6.3-astra") == 1.6


async def test_hosted_tools_are_charged_as_they_are_billed(listed, provider):
    async def cost(*output, **more):
        fields = {"output": output, "usage": tokens(1000, 0), **more}
        return await charged(listed, provider, "responses", fields, model="gpt-6.3-astra")

    search, opening = (
        {"type": "web_search_call", "action": {"type": each}} for each in ("search", "open_page")
    )
    assert await cost(search, *[opening] * 9) == 0.018
    assert await cost(*[search] * 10, tool_usage={"web_search": {"num_requests": 1}}) == 0.018
    assert await cost(search, tool_usage={"web_search": {"num_requests": 0}}) == 0.008
    assert await cost({"type": "file_search_call"}) == 0.0105
    tools = [{"type": "image_generation", "model": "gpt-image-1"}]
    assert await cost(tools=tools, tool_usage={"image_gen": tokens(100, 1000)}) == 0.0485


async def test_what_only_the_total_counts_is_thinking_unless_it_is_the_cache(start, provider):
    gateway = await start(models={"m": model(price={"input": 1.5, "output": 9, "cache_read": 0.15})})
    cached = {"prompt_tokens_details": {"cached_tokens": 8000}}
    thought = chat_tokens(10_000, 100, total_tokens=15_100, **cached)
    assert await charged(gateway, provider, "chat", {"usage": thought}) == 0.0501
    left_out = chat_tokens(2000, 100, total_tokens=10_100, **cached)
    assert await charged(gateway, provider, "chat", {"usage": left_out}) == 0.0051


async def test_every_other_name_for_a_count_is_read(start, provider):
    price = {"input": 1, "output": 0, "cache_read": 0.1, "cache_write": 2, "web_search": 10}
    gateway = await start(models={"m": model(price=price)})
    cases = [
        *((name, 1000, 0.0001) for name in layouts.CACHE_READ_FIELDS),
        *((name, 1000, 0.002) for name in layouts.CACHE_WRITE_FIELDS),
        *((name, {"web_search_requests": 2}, 0.021) for name in layouts.SERVER_TOOL_FIELDS),
    ]
    for name, value, usd in cases:
        for given, expected in ((value, usd), ("many", 0.001)):
            usage = chat_tokens(1000, 1, **{name: given})
            assert await charged(gateway, provider, "chat", {"usage": usage}) == expected, name


@pytest.mark.parametrize("place", ["choice", "x_groq"])
async def test_usage_is_found_outside_its_usual_place(gateway, provider, place):
    usage = {"usage": chat_tokens(1000, 100)}
    choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
    last = {"choices": [choice | usage]} if place == "choice" else {"choices": [choice], "x_groq": usage}
    provider.will(stream(wire.event(last, named=False), b"data: [DONE]\n\n"))
    assert b"prompt_tokens" in (await gateway.call(stream=True)).body
    got = await gateway.usage()
    assert (got["usd"], got["estimated_usd"]) == (0.003, 0)


async def test_a_compound_models_parts_are_priced_apart_if_they_add_up(start, provider):
    gateway = await start(models={"m": model(), FABLE: model(price=None)})
    parts = [{"model": name, "usage": chat_tokens(1000, 0)} for name in (OPUS, HAIKU)]
    fields = {"usage": chat_tokens(2000, 0), "usage_breakdown": {"models": parts}}
    assert await charged(gateway, provider, "chat", fields, model=FABLE) == 0.0041
    assert await charged(gateway, provider, "chat", fields) == 0.004
    repeated = fields | {"usage": chat_tokens(1000, 0)}
    assert await charged(gateway, provider, "chat", repeated, model=FABLE) == 0.008


@pytest.mark.parametrize("dialect", [*wire.DIALECTS, "embeddings"])
async def test_openrouters_own_cost_wins_over_the_catalogue(start, provider, dialect):
    models = {"m": model(OPUS, price=None), "own": model(OPUS, {"input": 1, "output": 1})}
    gateway = await start(models=models, provider={"preset": "openrouter"})

    async def cost(name="m", **more):
        usage = wire.usage(dialect, wire.Counts(1000, 0)) | more
        return await charged(gateway, provider, dialect, {"usage": usage}, model=name)

    assert await cost(cost=0.25) == 0.25
    assert await cost(cost=0) == 0
    assert await cost(cost=0.01, is_byok=True, cost_details={"upstream_inference_cost": 0.2}) == 0.21
    assert await cost(cost=-1) == await cost(cost="free") == 0.004
    assert await cost("own", cost=0.25) == 0.001


async def test_a_cost_is_believed_only_if_it_is_known_to_be_in_dollars(listed, provider):
    for more, usd in (({"cost": 7}, 0.004), ({"cost_in_usd_ticks": 25 * 10**8}, 0.25)):
        assert (
            await charged(listed, provider, "chat", {"usage": chat_tokens(1000, 0, **more)}, model=OPUS)
            == usd
        )


def naming(name):
    image_tool = {"type": "image_generation", "svg": {"model": name}}
    addition = {"type": "tool_addition", "tool": {"definition": {"type": "advisor_20260301", "model": name}}}
    return [
        {"models": ["m", name]},
        {"Models": [name]},
        {"fallbacks": [{"model": name}]},
        {"plugins": [{"id": "fusion", "analysis_models": [name]}]},
        {"providerOptions": {"gateway": {"models": [name]}}},
        {"moderation": {"model": name}},
        {"tools": [{"type": "openrouter:advisor", "parameters": {"model": name}}]},
        {"tools": [image_tool]},
        {"input": [{"type": "additional_tools", "tools": [image_tool]}]},
        {"messages": [{"role": "system", "content": [addition]}]},
    ]


@pytest.mark.parametrize("dialect", wire.DIALECTS)
async def test_every_field_that_names_a_model_is_held_to_the_keys_list(start, provider, dialect):
    gateway = await start(key={"models": ["m"]})
    for fields in [*naming("alias"), {"preset": "dear"}]:
        assert (await gateway.call(dialect, **fields)).status == 403, fields
    for field in (b'"models":["ali\\u0061s"]', b'"plugins":[{"model":"alias","model":"m"}]'):
        assert (await gateway.send(wire.PATHS[dialect], b'{"model":"m",%s}' % field)).status == 403
    assert provider.seen == []
    schema = {
        "type": "function",
        "name": "advisor",
        "parameters": {"properties": {"model": {"type": "string"}}},
    }
    for fields in [*naming("m"), {"fallbacks": "default"}, {"tools": [schema]}]:
        assert (await gateway.call(dialect, **fields)).status == 200, fields
