"""What is known of the usual providers, so that an entry needs only a key or an address.

Whatever an entry gives for itself overrides its preset.
"""

from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from msgspec.structs import replace

from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from gateway.config.schema import Config, Provider

_COMMON_DIALECTS = ("chat", "responses", "messages", "embeddings")
_OPENAI_DIALECTS = ("responses", "chat", "embeddings")
_DEFAULT_REGION = "us-east-1"


class Preset(NamedTuple):
    """How to reach one kind of provider. What it accepts is in `gateway.dialects.profiles.table`."""

    address: str
    """The scheme and the host. It is empty if each deployment has its own."""
    path: str
    """The path for a `base_url` that has none."""
    dialects: tuple[str, ...]
    """The dialects that the provider speaks, the preferred one first."""
    needs_key: bool = True
    bearer_for_messages: bool = False
    """Whether a Messages call carries its key as a bearer token, and not in `x-api-key`."""
    claude_path: str = ""
    """Set if the provider serves Claude models only in Messages, at this path, and no other models there."""


NO_PRESET = Preset(address="", path="", dialects=(), needs_key=False)
PRESETS = {
    "openai": Preset(address="https://api.openai.com", path="/v1", dialects=_OPENAI_DIALECTS),
    "anthropic": Preset(
        address="https://api.anthropic.com",
        path="/v1",
        dialects=("messages",),
    ),
    "azure": Preset(address="", path="/openai/v1", dialects=_OPENAI_DIALECTS),
    "gemini": Preset(
        address="https://generativelanguage.googleapis.com",
        path="/v1beta/openai",
        dialects=("chat", "embeddings"),
    ),
    "bedrock": Preset(
        address="https://bedrock-runtime.{region}.amazonaws.com",
        path="/openai/v1",
        dialects=("chat", "responses", "messages"),
        claude_path="/anthropic/v1",
    ),
    "openrouter": Preset(
        address="https://openrouter.ai",
        path="/api/v1",
        dialects=_COMMON_DIALECTS,
        bearer_for_messages=True,
    ),
    "vllm": Preset(
        address="http://127.0.0.1:8000",
        path="/v1",
        dialects=_COMMON_DIALECTS,
        needs_key=False,
        bearer_for_messages=True,
    ),
    "ollama": Preset(
        address="http://127.0.0.1:11434",
        path="/v1",
        dialects=_COMMON_DIALECTS,
        needs_key=False,
        bearer_for_messages=True,
    ),
    "llama.cpp": Preset(
        address="",  # its usual port is the gateway's own
        path="/v1",
        dialects=_COMMON_DIALECTS,
        needs_key=False,
        bearer_for_messages=True,
    ),
}
_OTHER_SPELLINGS = {"azureopenai": "azure", "llamacpp": "llama.cpp"}


def preset_name(provider: Provider) -> str:
    """The usual spelling of the provider's preset. Only the letters of its name count, in any case."""
    letters = "".join(filter(str.isalpha, provider.preset.lower()))
    return _OTHER_SPELLINGS.get(letters, letters)


def preset_of(provider: Provider) -> Preset:
    """The provider's preset, or `NO_PRESET`."""
    return PRESETS.get(preset_name(provider), NO_PRESET)


def with_presets(config: Config, errors: ConfigErrors) -> Config:
    """A copy of the config in which each provider has what it left to its preset."""
    providers = {
        name: _with_preset(provider, ("providers", name), errors)
        for name, provider in config.providers.items()
    }
    return replace(config, providers=providers)


def _with_preset(provider: Provider, path: ConfigPath, errors: ConfigErrors) -> Provider:
    preset = preset_of(provider)
    if provider.preset and preset is NO_PRESET:
        errors.add((*path, "preset"), f"not a known preset{suggest(provider.preset, PRESETS)}")
        return provider
    if provider.region and "{region}" not in preset.address:
        errors.add((*path, "region"), "is only for the preset `bedrock`")
    dialects = provider.dialects if errors.is_written((*path, "dialects")) else list(preset.dialects)
    provider = replace(provider, base_url=_base_url(provider, preset), dialects=dialects)
    _check_nothing_is_missing(provider, preset, path, errors)
    return provider


def _base_url(provider: Provider, preset: Preset) -> SplitResult:
    url = provider.base_url
    if not url.netloc:
        url = urlsplit(preset.address.format(region=provider.region or _DEFAULT_REGION))
    if provider.preset and not url.path.strip("/"):
        url = url._replace(path=preset.path)
    return url


def _check_nothing_is_missing(
    provider: Provider, preset: Preset, path: ConfigPath, errors: ConfigErrors
) -> None:
    missing = []
    if not provider.base_url.netloc:
        missing.append("base_url")
    if not provider.dialects:
        missing.append("dialects")
    if preset.needs_key and not provider.api_key and not provider.headers:
        missing.append("api_key")
    alternative = "" if provider.preset else ", or a `preset`"
    for key in missing:
        if not errors.is_written((*path, key)):  # a key that is there but bad has its own error
            errors.add(path, f"`{key}` is required{alternative}")
