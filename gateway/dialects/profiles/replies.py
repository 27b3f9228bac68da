"""What providers' finish reasons and error messages mean, as data.

Servers borrow each other's words, so every row holds for every dialect. A row's source is one of:

    openai, anthropic  the types of the official Python SDKs
    gemini             Google's `FinishReason`, as its TypeScript SDK and other clients list it
    codex              github.com/openai/codex, codex-rs/codex-api/src/api_bridge.rs
    pi                 github.com/earendil-works/pi, packages/ai/src/utils/overflow.ts
    an issue's address, `observed` in users' reports, or `assumed`
"""

import re
from types import MappingProxyType
from typing import Literal, NamedTuple

from middleware.messages import Finish

Ending = Finish | Literal["failure"]
_MAX_REASON = 200

_REASONS: tuple[tuple[Ending, str, str], ...] = (
    # What it means, the reasons in lower case, and the source.
    ("", "stop tool_calls function_call completed", "openai"),
    ("", "end_turn tool_use stop_sequence", "anthropic"),
    ("max_tokens", "length max_output_tokens max_messages reasoning_deadline_exceeded", "openai"),
    ("max_tokens", "max_tokens model_context_window_exceeded server_timeout", "anthropic"),
    ("max_tokens", "model_length", "observed"),
    ("max_tokens", "continuation", "pi"),
    ("refusal", "content_filter", "openai"),
    ("refusal", "refusal schema_enforcement_failed", "anthropic"),
    ("refusal", "safety recitation language blocklist prohibited_content spii", "gemini"),
    ("refusal", "image_safety image_prohibited_content image_recitation", "gemini"),
    ("refusal", "sensitive", "observed"),
    ("unfinished", "pause_turn compaction", "anthropic"),
    ("failure", "failed cancelled", "openai"),
    ("failure", "malformed_function_call malformed_response missing_thought_signature", "gemini"),
    ("failure", "unexpected_tool_call too_many_tool_calls other image_other no_image", "gemini"),
    ("failure", "error network_error abort insufficient_system_resource", "observed"),
)
_WORDS_IN_OTHER_REASONS: tuple[tuple[Ending, str], ...] = (
    # All assumed. The first row that matches counts, and a reason that matches none is a normal end.
    ("failure", "error|fail|malformed|invalid|abort|cancel|interrupt|time_?out|timed_out|overload"),
    ("failure", "unavailable|insufficient|exhausted|rate_limit|function_call_filter"),
    ("refusal", "filter|safety|block|guardrail|refus|moderat|prohibit|policy|censor|toxic"),
    ("max_tokens", "length|limit|max_|truncat|exceed|incomplete|repetition|context"),
)


class Wording(NamedTuple):
    """A regular expression for a vendor's error, in any letter case."""

    pattern: str
    vendor: str
    source: str


TOO_LONG = (
    # Anywhere in an error's code, type or message.
    Wording(r"context[_ ](?:length|window)[_ ]exceeded", "OpenAI, LiteLLM, Z.ai", "pi"),
    Wording(r"exceeds the (?:available )?context", "OpenAI, llama.cpp", "pi"),
    Wording(r"input tokens exceed the configured limit", "OpenAI", "assumed"),
    Wording(r"prompt (?:is )?too long", "Anthropic, Ollama, Z.ai", "pi"),
    Wording(r"exceed context limit", "Anthropic", "assumed"),
    Wording(r"input is too long", "Bedrock", "pi"),
    Wording(r"input token count.{0,40}exceeds the maximum", "Gemini", "pi"),
    Wording(r"maximum (?:context|prompt) length", "OpenRouter, Mistral, xAI", "pi"),
    Wording(r"reduce the length of the messages", "Groq", "pi"),
    Wording(r"(?:longer|greater) than the (?:model'?s )?context length", "Together, LM Studio", "pi"),
    Wording(r"too many tokens:|too_many_tokens", "Cohere", "assumed"),
    Wording(r"maximum allowed input length", "Poolside", "pi"),
    Wording(r"prompt token count of \d+ exceeds the limit", "GitHub Copilot", "pi"),
    Wording(r"context window exceeds limit", "MiniMax", "pi"),
    Wording(r"exceeded model token limit", "Kimi", "pi"),
    Wording(r"prompt exceeds max length", "Z.ai", "pi"),
    Wording(r"range of input length should be", "DashScope", "pi"),
    Wording(r"but the configured context size is", "DS4", "pi"),
    Wording(r"(?:longer than|exceeds) the max(?:imum)?[_ ]model[_ ]len", "vLLM", "assumed"),
    Wording(r"`inputs` (?:tokens \+ `max_new_tokens` must be|must have less than)", "TGI", "assumed"),
    Wording(r"input length.{0,40}exceeds the maximum", "SGLang", "assumed"),
    Wording(r"exceed(?:s|ed)? (?:\S+ ){0,4}context (?:length|window|size)", "others", "assumed"),
)

REFUSED_REASONING = (
    # Anywhere in an error.
    Wording(r"Invalid `?(?:signature|data)`? in `?(?:redacted_)?thinking`? block", "Anthropic", "observed"),
    Wording(r"thinking\.signature: Field required", "Anthropic", "assumed"),
    Wording(r"thinking`? blocks in the latest assistant message cannot be modified", "Anthropic", "observed"),
    Wording(r"invalid_encrypted_content", "OpenAI", "github.com/openai/codex/issues/8145"),
    Wording(
        r"encrypted content.{0,200}could not be verified", "OpenAI", "github.com/openai/codex/issues/8145"
    ),
    Wording(r"of type 'reasoning' was provided without its required following item", "OpenAI", "observed"),
    Wording(r"Item with id 'rs_\w+' not found", "OpenAI", "assumed"),
    Wording(r"Could not decrypt the provided encrypted_content", "xAI", "assumed"),
    Wording(r"Corrupted thought signature|Thought signature is not valid", "Gemini", "assumed"),
)

CHANGED_PREFIX = (
    # What is added to such an error when the reasoning is the provider's own.
    Wording(r"bound to a different conversation|prefix_mismatch", "Anthropic", "observed"),
)

ABOUT_THE_ACCOUNT = (
    # At the start of a message, where no text of the caller's can be quoted.
    Wording(r"You have reached your (?:specified )?(?:workspace )?API usage limits", "Anthropic", "observed"),
    Wording(r"Your credit balance", "Anthropic", "observed"),
    Wording(r"(?:This|Your) (?:organization|workspace|account) has been disabled", "Anthropic", "assumed"),
    Wording(r"Your account is not active", "OpenAI", "assumed"),
    Wording(r"Billing hard limit", "OpenAI", "assumed"),
    Wording(r"API key (?:not valid|expired)", "Gemini", "observed"),
    Wording(r"User location is not supported|Gemini API free tier is not available", "Gemini", "assumed"),
    Wording(r"This API method requires billing", "Google Cloud", "assumed"),
    Wording(
        r"Access denied, please make sure your account", "DashScope", "github.com/QwenLM/Qwen/issues/1414"
    ),
    Wording(r"Account \S+ is suspended", "Fireworks", "github.com/amd/gaia/issues/3766"),
    Wording(r"You have run out of credits", "xAI", "github.com/chenyme/grok2api/pull/739"),
    Wording(r"Your team \S+ has either used all available credits", "xAI", "assumed"),
    Wording(r"Incorrect API key provided", "xAI", "assumed"),
    Wording(r"Key limit exceeded|Insufficient (?:credits|balance)", "OpenRouter, DeepSeek", "assumed"),
)

ACCOUNT_CODES = (
    # The whole of an error's code or type.
    Wording(r"insufficient_quota|credit_balance_exhausted", "OpenAI", "codex"),
    Wording(r"(?:organization|project)_(?:spend|usage)_limit_exceeded", "OpenAI", "codex"),
    Wording(r"usage_limit_reached|usage_not_included", "OpenAI", "codex"),
    Wording(r"billing_hard_limit_reached|billing_not_active", "OpenAI", "assumed"),
    Wording(
        r"account_deactivated|access_terminated|unsupported_country_region_territory", "OpenAI", "assumed"
    ),
    Wording(r"billing_error", "Anthropic", "anthropic"),
    Wording(r"Arrearage", "DashScope", "github.com/dataelement/bisheng/pull/2426"),
    Wording(r"organization_restricted|blocked_api_access", "Groq", "assumed"),
    Wording(r"exceeded_current_quota_error", "Kimi", "assumed"),
)


def _any_of(wordings: tuple[Wording, ...]) -> re.Pattern[str]:
    return re.compile("|".join(wording.pattern for wording in wordings), re.IGNORECASE)


says_too_long = _any_of(TOO_LONG).search
refuses_reasoning = _any_of(REFUSED_REASONING).search
says_the_prefix_changed = _any_of(CHANGED_PREFIX).search
speaks_of_the_account = _any_of(ABOUT_THE_ACCOUNT).match
is_account_code = _any_of(ACCOUNT_CODES).fullmatch
_ENDINGS = MappingProxyType({reason: ending for ending, reasons, _ in _REASONS for reason in reasons.split()})


def ending_of(reason: object) -> Ending:
    """Returns what a provider's finish reason means. It is empty for a normal end."""
    if type(reason) is str and reason in _ENDINGS:
        return _ENDINGS[reason]
    spelled = str(reason)[:_MAX_REASON].lower()
    # Some servers add a detail, as in `content_filter: PROHIBITED_CONTENT`.
    known = _ENDINGS.get(spelled.partition(":")[0])
    if known is not None:
        return known
    for ending, words in _WORDS_IN_OTHER_REASONS:
        if re.search(words, spelled):
            return ending
    return ""


def is_failure(reason: object) -> bool:
    """Whether a finish reason says that the reply failed."""
    return ending_of(reason) == "failure"
