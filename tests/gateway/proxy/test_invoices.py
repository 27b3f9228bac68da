"""A reply costs the same however the call is made: streamed or not, translated or not, or by an agent."""

import json

import pytest

from tests.support import wire
from tests.support.agents import hosting, turn
from tests.support.bills import BUDGET, chat_tokens, tokens
from tests.support.gateway import NO_RETRY, model
from tests.support.provider import reply, stream

FABLE, OPUS, HAIKU, GPT = "claude-fable-5-2", "claude-opus-5-5", "claude-haiku-5-5", "gpt-6.3-astra"
OWN = {"input": 1, "output": 2, "cache_read": 0.1}
MEDIA = OWN | {"audio_input": 10, "image_input": 5, "audio_cache_read": 0.5, "image_cache_read": 0.3}
THINKER = OWN | {"reasoning": 5}
DECLINED = [
    tokens(100_000, 4000, type="message", model=FABLE),
    tokens(100_000, 1000, type="fallback_message", model=OPUS),
]
ADVISED = [tokens(10_000, 2000, type="message"), tokens(20_000, 2000, type="advisor_message", model=FABLE)]
CACHED = {"prompt_tokens_details": {"cached_tokens": 8000}}
CACHED_MEDIA = {
    "cached_tokens": 3000,
    "audio_tokens": 3000,
    "image_tokens": 2000,
    "cached_tokens_details": {"audio_tokens": 2000, "image_tokens": 1000},
}
LONG_WRITE = {"cache_write_tokens": 100_000, "cache_write_tokens_details": {"ttl_12h_tokens": 100_000}}
RESEARCH = chat_tokens(
    1000, 1000, total_tokens=2000, reasoning_tokens=100_000, citation_tokens=20_000, num_search_queries=20
)


def case(dialect, name, price, usage, usd, provider=None, **fields):
    return dialect, model(name, price), provider or {}, {"usage": usage, **fields}, usd


CASES = {
    "ratio": case(
        "messages", OPUS, {"input": 4, "output": 20}, tokens(0, 100, cache_read_input_tokens=100_000), 0.022
    ),
    "fast": case("messages", OPUS, {"input": 4, "output": 20}, tokens(100_000, 1000, speed="fast"), 0.84),
    "bedrock": case("messages", "eu.anthropic.claude-haiku-4-5-20251001-v1:0", None, tokens(1000, 0), 0.0011),
    "declined": case("messages", FABLE, None, tokens(100_000, 1000, iterations=DECLINED), 1.38),
    "advisor": case("messages", HAIKU, None, tokens(10_000, 2000, iterations=ADVISED), 0.242),
    "geo": case("messages", OPUS, None, tokens(100_000, 1000, inference_geo="us"), 0.462),
    "refusal": case(
        "messages",
        OPUS,
        None,
        tokens(100_000, 0),
        0,
        content=[],
        stop_reason="refusal",
        stop_details={"category": "cyber"},
    ),
    "thinking": case(
        "messages", "m", THINKER, tokens(1000, 1000, output_tokens_details={"thinking_tokens": 500}), 0.0045
    ),
    "gap": case(
        "chat",
        "m",
        {"input": 1.5, "output": 9, "cache_read": 0.15},
        chat_tokens(10_000, 100, total_tokens=15_100, **CACHED),
        0.0501,
    ),
    "gap as reasoning": case("chat", "m", THINKER, chat_tokens(1000, 500, total_tokens=2000), 0.0045),
    "cache hits": case("chat", "m", OWN, chat_tokens(1000, 0, prompt_cache_hit_tokens=1000), 0.0001),
    "own cost": case("chat", OPUS, None, chat_tokens(1000, 1, cost=0.25), 0.25, {"preset": "openrouter"}),
    "cached media": case(
        "chat", "m", MEDIA, chat_tokens(5000, 0, prompt_tokens_details=CACHED_MEDIA), 0.0163
    ),
    "video": case(
        "chat",
        "gemini-omni-1.2-flash",
        {"input": 1, "output": 3, "video_input": 2},
        chat_tokens(
            1000,
            1000,
            prompt_tokens_details={"video_tokens": 1000},
            completion_tokens_details={"video_tokens": 1000},
        ),
        0.006,
    ),
    "research": case("chat", "sonar-deep-research", None, RESEARCH, 0.45, {"name": "perplexity"}),
    "itemized cost": case(
        "chat", OPUS, None, chat_tokens(1000, 1, cost={"input_tokens_cost": 0.1, "total_cost": 0.3}), 0.3
    ),
    "another currency": case(
        "chat", OPUS, None, chat_tokens(1000, 0, cost={"currency": "EUR", "total_cost": 0.3}), 0.004
    ),
    "reasoning within the output": case(
        "chat", "m", OWN, chat_tokens(1000, 1000, reasoning_tokens=500), 0.003
    ),
    "searches": case(
        "responses", GPT, None, tokens(1000, 0), 0.018, tool_usage={"web_search": {"num_requests": 1}}
    ),
    "long write": case("responses", GPT, None, tokens(100_000, 0, input_tokens_details=LONG_WRITE), 1.6),
    "reasoning": case(
        "responses", "m", THINKER, tokens(1000, 1000, output_tokens_details={"reasoning_tokens": 500}), 0.0045
    ),
}


def streamed(dialect, fields):
    """The usual stream, with `fields` in the event that has the final usage."""
    events = wire.events(dialect)
    if dialect == "messages":
        opening = wire.whole(dialect) | {"content": [], "stop_reason": None, "usage": {"input_tokens": 1}}
        ending = {
            "stop_reason": fields.get("stop_reason", "end_turn"),
            "stop_details": fields.get("stop_details"),
        }
        return stream(
            wire.event({"type": "message_start", "message": opening}),
            *([] if "content" in fields else events[1:-2]),
            wire.event({"type": "message_delta", "delta": ending, "usage": fields["usage"]}),
            events[-1],
        )
    index = -2 if dialect == "chat" else -1
    last = json.loads(events[index].partition(b"data: ")[2])
    last.get("response", last).update(fields)
    events[index] = wire.event(last, named=dialect != "chat")
    return stream(*events)


@pytest.mark.parametrize("name", CASES)
async def test_a_reply_costs_the_same_on_every_path(start, provider, name):
    dialect, entry, options, fields, usd = CASES[name]
    seller = options.get("name", "p")
    one = {"base_url": provider.url, "dialects": [dialect], "api_key": "made-up"} | {
        k: options[k] for k in options.keys() - {"name"}
    }
    entry = entry | {"targets": [entry["targets"][0] | {"provider": seller}]}
    gateway = await start(
        providers={seller: one}, models={"m": entry}, stack=NO_RETRY, **hosting(team=BUDGET)
    )
    paths = [(client, streams) for client in (*wire.DIALECTS, "agent") for streams in (False, True)]
    for count, (client, streams) in enumerate(paths, start=1):
        provider.will(streamed(dialect, fields) if streams else reply(wire.whole(dialect) | fields))
        if client == "agent":
            await turn(gateway, stream=streams)
        else:
            got = await gateway.call(client, stream=streams)
            assert got.status == 200, got.body
        total = await gateway.usage()
        assert total["usd"] == pytest.approx(count * usd, abs=1e-10, rel=0), (client, streams)
        assert (total["requests"], total["estimated_usd"]) == (count, 0), (client, streams)


async def test_a_hosted_agent_on_claude_marks_its_prefix_for_the_cache(start, provider):
    agent = hosting(instructions="Be brief.")
    gateway = await start(provider={"dialects": ["messages"]}, models={"m": model(OPUS, None)}, **agent)
    await turn(gateway)
    assert 1 <= provider.seen[0].body.count(b'"cache_control"') <= 4
