"""What OpenTelemetry's GenAI conventions call a provider: the well-known values of `gen_ai.provider.name`."""

from urllib.parse import urlsplit

from gateway.config.presets import PRESETS
from gateway.providers.accounts import Provider

_BY_PRESET = {
    "openai": "openai",
    "anthropic": "anthropic",
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "bedrock": "aws.bedrock",
}
_BY_END_OF_HOST = {
    ".openai.com": "openai",
    ".anthropic.com": "anthropic",
    ".openai.azure.com": "azure.ai.openai",
    ".ai.azure.com": "azure.ai.inference",
    ".generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    ".cohere.com": "cohere",
    ".cohere.ai": "cohere",
    ".deepseek.com": "deepseek",
    ".groq.com": "groq",
    ".mistral.ai": "mistral_ai",
    ".perplexity.ai": "perplexity",
    ".x.ai": "x_ai",
    ".ml.cloud.ibm.com": "ibm.watsonx.ai",
}


def conventional_name(provider: Provider, dialect: str) -> str:
    """Goes by the provider's host, then its preset, then the dialect of the call. Else it is the config's."""
    host = f".{urlsplit(provider.url).hostname}"
    if host.startswith(".bedrock") and host.endswith((".amazonaws.com", ".api.aws")):
        return "aws.bedrock"
    for end, name in _BY_END_OF_HOST.items():
        if host.endswith(end):
            return name
    for preset_name, preset in PRESETS.items():
        if provider.preset is preset:
            return _BY_PRESET.get(preset_name, preset_name)
    # Nearly every server speaks OpenAI's dialects, so those say nothing of who it is.
    spoken = [dialect] if dialect in provider.dialects else list(provider.dialects)
    return "anthropic" if spoken == ["messages"] else provider.name
