"""The table of what each model family and each vendor accepts.

Every rule that matches a target applies, from the top down, so a later one overrides an earlier one. A rule
holds from its version on. That is how a model that is newer than the table gets its family's newest profile.
"""

from typing import Any

from gateway.dialects.profiles.names import ModelName, Version
from gateway.dialects.profiles.profile import Profile

_CLAUDE_DOCS = "https://platform.claude.com/docs/en"
_PYDANTIC_AI = "https://github.com/pydantic/pydantic-ai, pydantic_ai/profiles"

_LOW_TO_HIGH = ("low", "medium", "high")
_LOW_TO_XHIGH = (*_LOW_TO_HIGH, "xhigh")
_LOW_TO_MAX = (*_LOW_TO_XHIGH, "max")
_OPEN_FAMILIES = "gpt-oss gemma deepseek qwen llama glm kimi minimax mistral"
_ONLY_OPENAIS = ("metadata", "prompt_cache_retention", "safety_identifier", "verbosity")
LOCAL_SERVERS = "vllm ollama llama.cpp"

VENDORS_BY_DOMAIN = (
    ("openai.com", "openai"),
    ("azure.com", "azure"),
    ("anthropic.com", "anthropic"),
    ("generativelanguage.googleapis.com", "gemini"),
    ("openrouter.ai", "openrouter"),
    ("mistral.ai", "mistral"),
    ("groq.com", "groq"),
    ("deepseek.com", "deepseek"),
    ("moonshot.ai", "moonshot"),
    ("moonshot.cn", "moonshot"),
    ("kimi.com", "moonshot"),
)
"""For a provider that has no preset. Otherwise the preset's name is the vendor's."""


class Rule:
    """Sets fields of `Profile`. `family`, `line` and `vendor` each list names, with spaces between them."""

    def __init__(
        self,
        family: str = "",
        line: str = "",
        *,
        since: Version = (0, 0),
        vendor: str = "",
        source: str,
        **sets: Any,
    ) -> None:
        self.source = source
        self.sets = sets
        self._since = since
        self._names = (family.split(), line.split(), vendor.split())

    def matches(self, model: ModelName, vendor: str) -> bool:
        given = zip((model.family, model.line, vendor), self._names, strict=True)
        return model.version >= self._since and all(name in names for name, names in given if names)


# fmt: off
RULES = (
    # Claude
    Rule("claude", signed_thinking=True, call_ids="any",
         source="anthropic's ThinkingBlockParam, whose `signature` is required"),
    Rule("claude", cache_marks_in=("messages",),
         source="anthropic's MessageCreateParams, on `cache_control`"),
    Rule("claude", thinking="never", efforts=(), structured_output=False, sampling="one_without_reasoning",
         source="assumed"),
    Rule("claude", since=(3, 7), thinking="budget", efforts=("none",),
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", since=(4, 5), structured_output=True,
         source=f"{_CLAUDE_DOCS}/build-with-claude/structured-outputs/schema-rules"),
    Rule("claude", "opus", since=(4, 5), efforts=("none", *_LOW_TO_HIGH),
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", since=(4, 6), thinking="adaptive", efforts=("none", *_LOW_TO_HIGH, "max"),
         source="observed: This model does not support effort level 'xhigh'"),
    Rule("claude", since=(4, 7), efforts=("none", *_LOW_TO_MAX), sampling="never",
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", since=(5, 0), reasons_by_default=True,
         source=f"{_CLAUDE_DOCS}/about-claude/models/whats-new-opus-5"),
    Rule("claude", "fable mythos", efforts=_LOW_TO_MAX,
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", since=(5, 1), efforts=_LOW_TO_MAX, forced_tools=False,
         source=f"{_CLAUDE_DOCS}/models/opus-5-5/whats-new-opus-5-5"),
    Rule("claude", since=(5, 1), stale_thinking="drop_block",
         source=f"{_CLAUDE_DOCS}/build-with-claude/preserved-thinking"),
    Rule("claude", "sonnet", since=(5, 5), efforts=("none", *_LOW_TO_MAX), thinking_off="between_tools",
         source=f"{_CLAUDE_DOCS}/models/sonnet-5-5/whats-new-sonnet-5-5"),
    Rule("claude", "haiku", since=(5, 5), efforts=("none", *_LOW_TO_MAX), forced_tools=True,
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", max_output_tokens=4_096,
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", since=(3, 5), max_output_tokens=8_192,
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", since=(3, 7), max_output_tokens=32_000,
         source="assumed: the lowest of these models' caps"),
    Rule("claude", since=(4, 5), max_output_tokens=64_000,
         source=f"{_PYDANTIC_AI}/anthropic.py"),
    Rule("claude", since=(4, 6), max_output_tokens=128_000,
         source=f"{_PYDANTIC_AI}/anthropic.py"),

    # OpenAI's models
    Rule("gpt o", late_system=True, max_stops=4,
         source="openai's CompletionCreateParams"),
    Rule("gpt", efforts=(),
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule("o", efforts=_LOW_TO_HIGH, reasons_by_default=True, sampling="never",
         max_tokens_field="max_completion_tokens",
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule("o", max_stops=0,
         source="assumed: some of them take `stop`, and cutting the text works for all"),
    Rule("gpt", since=(5, 0), efforts=("minimal", *_LOW_TO_HIGH), reasons_by_default=True,
         sampling="without_reasoning", max_tokens_field="max_completion_tokens",
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule("gpt", since=(5, 0), max_stops=0,
         source="openai's CompletionCreateParams, for gpt-6.3-astra and gpt-6-luna; assumed for the others"),
    Rule("gpt", since=(5, 1), efforts=("none", *_LOW_TO_HIGH), reasons_by_default=False,
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule("gpt", since=(5, 2), efforts=("none", *_LOW_TO_XHIGH),
         source="assumed"),
    Rule("gpt", since=(5, 3), phases=True,
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule("gpt", since=(5, 4), reasons_with_chat_tools=False,
         source="https://github.com/livekit/agents/pull/7169, https://github.com/bolna-ai/bolna/pull/1019"),
    Rule("gpt", since=(5, 5), reasons_by_default=True,
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule("gpt", since=(5, 6), efforts=("none", *_LOW_TO_MAX),
         source="https://github.com/experientiallabs/experiential/issues/764"),
    Rule("gpt", "astra", efforts=_LOW_TO_MAX,
         source="https://github.com/bolna-ai/bolna/pull/1019"),
    Rule("gpt", "sol terra", since=(6, 1), efforts=_LOW_TO_MAX,
         source="assumed: `low` is taken whether or not `none` is"),
    Rule("gpt", "codex", since=(5, 0), efforts=_LOW_TO_HIGH, reasons_by_default=True,
         source=f"{_PYDANTIC_AI}/openai.py, for gpt-5.1-codex; assumed for the others"),
    Rule("gpt", "codex", since=(5, 2), efforts=_LOW_TO_XHIGH,
         source="assumed"),
    Rule("gpt", "pro", since=(5, 0), efforts=("high",), reasons_by_default=True,
         source="assumed"),
    Rule("gpt", "pro", since=(5, 2), efforts=("medium", "high", "xhigh"),
         source="assumed"),
    Rule("gpt", "chat", since=(5, 0), efforts=(), reasons_by_default=True,
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule("gpt o claude", image_types=("image/jpeg", "image/png", "image/gif", "image/webp"),
         source="anthropic's Base64ImageSourceParam; assumed for OpenAI"),
    Rule("gpt o", verbosity=False,
         source="its error: 'verbosity' does not support 'low' with this model"),
    Rule("gpt", since=(5, 0), verbosity=True,
         source="openai's CompletionCreateParams"),
    Rule("gpt", "chat codex", verbosity=False,
         source="assumed: some of them take only `medium`"),
    Rule("o", drop=("parallel_tool_calls",),
         source="assumed: some of them refuse it"),
    Rule("gpt", max_output_tokens=16_384,
         source="assumed"),
    Rule("gpt", since=(4, 1), max_output_tokens=32_768,
         source="assumed"),
    Rule("gpt", since=(5, 0), max_output_tokens=128_000,
         source="assumed"),
    Rule("gpt", "chat", max_output_tokens=16_384,
         source="assumed"),
    Rule("o", max_output_tokens=100_000,
         source="assumed"),

    # Other families
    Rule(f"gemini grok {_OPEN_FAMILIES}", call_ids="any",
         source="assumed"),
    Rule(_OPEN_FAMILIES, system_role="system", documents_in=(),
         source="assumed: their chat templates know neither `developer` nor files"),
    Rule("gpt-oss", efforts=_LOW_TO_HIGH, images=False,
         source="observed for the efforts; assumed for images"),
    Rule("mistral", call_ids="nine_characters",
         source="its error: Tool call id ... must be a-z, A-Z, 0-9, with a length of 9"),
    Rule("mistral", user_after_result=False,
         source="assumed"),
    Rule("llama", efforts=(),
         source="assumed: it doesn't reason, and some servers refuse an effort for it"),
    Rule("grok", max_stops=0,
         source="assumed: those that reason refuse `stop`, and cutting the text works for all"),
    Rule("gemini", efforts=("none", "minimal", *_LOW_TO_HIGH),
         source="assumed"),

    # Vendors
    Rule(vendor="openai azure", max_tokens_field="max_completion_tokens", late_system=True,
         source="openai's CompletionCreateParams"),
    Rule(vendor="openai azure", openai_schemas=True,
         source="its error for a pattern: is not a 'regex'; otherwise assumed"),
    Rule(vendor="openai azure", needs_properties=True,
         source="its error for a tool: object schema missing properties"),
    Rule(vendor="openai azure", call_ids="short",
         source="its error: string too long. Expected a string with maximum length 40"),
    Rule(vendor="openai azure mistral", reasoning_fields=(),
         source="openai's ChatCompletionAssistantMessageParam; assumed for Mistral"),
    Rule(vendor="groq", reasoning_fields=("reasoning",), documents_in=(),
         source="assumed"),
    Rule(vendor="groq", drop=("prompt_cache_key", *_ONLY_OPENAIS),
         source="its error: property 'prompt_cache_key' is unsupported; assumed for the others"),
    Rule("qwen", vendor="groq", efforts=("none",),
         source="observed: it is sent only `none` and `default`"),
    Rule(vendor="mistral", drop=("user", "service_tier", *_ONLY_OPENAIS),
         source="its error for `user`: Extra inputs are not permitted; assumed for the others"),
    Rule("mistral", vendor="mistral", efforts=(),
         source="assumed: only some of them take an effort"),
    Rule(vendor="deepseek moonshot", needs_reasoning=True,
         source="https://github.com/NousResearch/hermes-agent/pull/15478"),
    Rule(vendor="azure", documents_in=("responses", "messages"),
         source=f"{_PYDANTIC_AI}/openai.py"),
    Rule(vendor="gemini", documents_in=(),
         drop=("prompt_cache_key", *_ONLY_OPENAIS),
         call_fields={"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}},
         source="assumed"),
    Rule(vendor="openrouter", documents_in=("chat", "responses", "messages"), reasons_with_chat_tools=True,
         max_tokens_field="max_tokens",
         source="observed for files; otherwise assumed"),
    Rule("claude", vendor="openrouter", cache_marks_in=("chat", "messages"),
         source="observed"),
    Rule(vendor=LOCAL_SERVERS, system_role="system", late_system=False, documents_in=(),
         openai_schemas=False,
         source="assumed: they apply the model's own chat template"),
)
# fmt: on


def built_in_profile(model: ModelName | None, vendor: str) -> Profile:
    """Returns what the table says of a model at a vendor. Either may be unknown."""
    fields: dict[str, Any] = {}
    for rule in RULES:
        if rule.matches(model or ModelName(""), vendor):
            fields |= rule.sets
    return Profile(**fields)
