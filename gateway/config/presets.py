"""What is known of the usual providers, so that an entry needs only a key or an address."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gateway.config.errors import ConfigErrors, suggest
from gateway.config.schema import Config, Provider

_ALL = ("chat", "responses", "messages", "embeddings")
_OPENAIS = ("responses", "chat", "embeddings")
_NO_SAMPLING = ("temperature", "top_p")
"""Anthropic's current models refuse them."""
_USUAL_REGION = "us-east-1"


class Preset(NamedTuple):
    address: str
    """Empty if each deployment has its own."""
    path: str
    """For a `base_url` that has none."""
    dialects: tuple[str, ...]
    needs_key: bool = True
    bearer_for_messages: bool = False
    drop: tuple[str, ...] = ()
    drop_for_claude: tuple[str, ...] = ()
    call_fields: dict[str, Any] | None = None
    """What each tool call in a translated history must have."""
    claude_path: str = ""
    """If Claude models are served there in Messages alone, and no others are."""


NO_PRESET = Preset("", "", (), needs_key=False)
PRESETS = {
    "openai": Preset("https://api.openai.com", "/v1", _OPENAIS),
    "anthropic": Preset("https://api.anthropic.com", "/v1", ("messages",), drop_for_claude=_NO_SAMPLING),
    "azure": Preset("", "/openai/v1", _OPENAIS),
    "gemini": Preset(
        "https://generativelanguage.googleapis.com",
        "/v1beta/openai",
        ("chat", "embeddings"),
        drop=("metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "verbosity"),
        call_fields={"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}},
    ),
    "bedrock": Preset(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "/openai/v1",
        _ALL[:3],
        claude_path="/anthropic/v1",
        drop_for_claude=_NO_SAMPLING,
    ),
    "openrouter": Preset("https://openrouter.ai", "/api/v1", _ALL, bearer_for_messages=True),
    "vllm": Preset("http://127.0.0.1:8000", "/v1", _ALL, needs_key=False, bearer_for_messages=True),
    "ollama": Preset("http://127.0.0.1:11434", "/v1", _ALL, needs_key=False, bearer_for_messages=True),
    # Its usual port is the gateway's own.
    "llama.cpp": Preset("", "/v1", _ALL, needs_key=False, bearer_for_messages=True),
}
_OTHER_SPELLINGS = {"azureopenai": "azure", "llamacpp": "llama.cpp"}


def preset_of(provider: Provider) -> Preset:
    name = "".join(filter(str.isalpha, provider.preset.lower()))
    return PRESETS.get(_OTHER_SPELLINGS.get(name, name), NO_PRESET)


def fill_in(config: Config, errors: ConfigErrors) -> None:
    """Gives each provider's entry what it leaves to its preset."""
    for name, provider in config.providers.items():
        place, preset = ("providers", name), preset_of(provider)
        if provider.preset and preset is NO_PRESET:
            errors.add((*place, "preset"), f"not a known preset{suggest(provider.preset, PRESETS)}")
            continue
        if provider.region and "{region}" not in preset.address:
            errors.add((*place, "region"), "is only for the preset `bedrock`")
        if not provider.base_url.netloc:
            provider.base_url = urlsplit(preset.address.format(region=provider.region or _USUAL_REGION))
        if not provider.base_url.path.strip("/") and provider.preset:
            provider.base_url = provider.base_url._replace(path=preset.path)
        if (*place, "dialects") not in errors.positions:
            provider.dialects = list(preset.dialects)  # type: ignore[arg-type]
        lacking = {
            "base_url": not provider.base_url.netloc,
            "dialects": not provider.dialects,
            "api_key": preset.needs_key and not provider.api_key and not provider.headers,
        }
        for key in (key for key in lacking if lacking[key] and (*place, key) not in errors.positions):
            errors.add(place, f"`{key}` is required" + ("" if provider.preset else ", or a `preset`"))
