"""What a preset fills in for a provider: its address, its paths and the header for its key."""

import json

import pytest

from gateway.config import ConfigError, load
from tests.support import wire
from tests.support.gateway import model
from tests.support.provider import reply


@pytest.mark.parametrize(
    "entry, address",
    [
        ({"preset": "openai"}, "https://api.openai.com/v1"),
        ({"preset": "anthropic"}, "https://api.anthropic.com/v1"),
        (
            {"preset": "azure-openai", "base_url": "https://x.openai.azure.com/"},
            "https://x.openai.azure.com/openai/v1",
        ),
        ({"preset": "gemini"}, "https://generativelanguage.googleapis.com/v1beta/openai"),
        (
            {"preset": "bedrock", "region": "eu-west-1"},
            "https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1",
        ),
        ({"preset": "openrouter"}, "https://openrouter.ai/api/v1"),
        ({"preset": "vllm"}, "http://127.0.0.1:8000/v1"),
        ({"preset": "ollama"}, "http://127.0.0.1:11434/v1"),
        ({"preset": "llama.cpp", "base_url": "http://models:9000/mine"}, "http://models:9000/mine"),
    ],
)
def test_a_preset_knows_its_address(write_config, entry, address):
    loaded = load(write_config(providers={"p": {"api_key": "made-up", **entry}}), {})
    assert loaded.config.providers["p"].base_url.geturl() == address


@pytest.mark.parametrize(
    "preset, name, client, path, header",
    [
        ("openai", "gpt", "messages", "/v1/responses", "authorization"),
        ("anthropic", "claude", "chat", "/v1/messages", "x-api-key"),
        ("azure", "gpt", "chat", "/openai/v1/chat/completions", "authorization"),
        ("gemini", "gemini", "responses", "/v1beta/openai/chat/completions", "authorization"),
        ("bedrock", "us.anthropic.claude-x", "chat", "/anthropic/v1/messages", "x-api-key"),
        ("bedrock", "openai.gpt-x", "messages", "/openai/v1/chat/completions", "authorization"),
        ("openrouter", "a/b", "messages", "/api/v1/messages", "authorization"),
        ("ollama", "qwen", "messages", "/v1/messages", "authorization"),
    ],
)
async def test_a_preset_knows_its_routes_and_its_header(start, provider, preset, name, client, path, header):
    entry = {"preset": preset, "base_url": provider.url.removesuffix("/v1"), "api_key": "made-up"}
    provider.will(
        reply(wire.whole(next(each for each in wire.DIALECTS if path.endswith(wire.PATHS[each][3:]))))
    )
    gateway = await start(providers={"p": entry}, models={"m": model(name)})
    assert await gateway.sdk_text(client, stream=False) == wire.TEXT
    assert (provider.seen[0].target, provider.seen[0].headers[header].endswith("made-up")) == (path, True)


async def test_gemini_gets_a_signature_on_each_call_of_a_translated_history(start, provider):
    gateway = await start(providers={"p": {"preset": "gemini", "base_url": provider.url, "api_key": "k"}})
    await gateway.call(
        "responses", input=[{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]
    )
    opening, step, _ = provider.seen[0].json["messages"]
    assert opening["role"] == "user"  # Gemini takes a call only after a user's turn or a result
    assert "thought_signature" in json.dumps(step["tool_calls"][0])


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"providers": {"p": {"preset": "opnai"}}}, "preset: not a known preset.*openai"),
        ({"providers": {"p": {"preset": "openai"}}}, "`api_key` is required"),
        ({"providers": {"p": {"preset": "azure", "api_key": "k"}}}, "`base_url` is required"),
        ({"providers": {"p": {"api_key": "k"}}}, "`base_url` is required, or a `preset`"),
        ({"provider": {"region": "eu-west-1"}}, "only for the preset `bedrock`"),
        ({"provider": {"preset": "bedrock", "region": "evil.org/"}}, "expected a region"),
        ({"provider": {"limits": {"requests": "1/s", "per": "session"}}}, "not for a provider"),
        (
            {"provider": {"limits": {"requests": "1/s", "models": ["n"]}}},
            "no model that leads to this provider",
        ),
        ({"models": {"m": model(fallbacks=["n"])}}, "`n` matches no entry"),
        ({"models": {"m": model(fallbacks=["m*"])}}, "is a pattern"),
        ({"models": {"m": {"targets": [{"provider": "p"}] * 2}}}, "repeats an earlier target"),
    ],
)
def test_a_fault_in_routing_is_named(write_config, config, cause):
    with pytest.raises(ConfigError, match=cause):
        load(write_config(**config), {})
