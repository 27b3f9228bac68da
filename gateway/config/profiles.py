"""The keys of `profile`, with which a provider or a target overrides the built-in rules."""

from typing import Annotated, Literal

from gateway.config.fields import Section
from gateway.dialects.profiles.names import parse_model_name
from middleware import units

_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Dialect = Literal["chat", "responses", "messages"]
_Number = Annotated[int, units.parse_count]


def _parse_known_model(text: str) -> str:
    if parse_model_name(text) is None:
        raise ValueError("expected a model of a known family, such as claude-opus-5-5 or gpt-5.6")
    return text


class ProfileSection(Section, kw_only=True):
    """A key that is left out keeps its built-in value. `Profile` says what each means."""

    shorthand = "like"
    like: Annotated[str, _parse_known_model] | None = None
    """The model whose built-in rules apply, for a name that doesn't tell."""
    stream_options: bool | None = None
    efforts: list[_Effort] | None = None
    reasons_by_default: bool | None = None
    thinking: Literal["adaptive", "budget", "never"] | None = None
    thinking_off: Literal["disabled", "between_tools"] | None = None
    stale_thinking: Literal["keep", "drop_block", "strip"] | None = None
    signed_thinking: bool | None = None
    reasoning_fields: list[str] | None = None
    needs_reasoning: bool | None = None
    verbosity: bool | None = None
    sampling: Literal["always", "without_reasoning", "one_without_reasoning", "never"] | None = None
    max_stops: _Number | None = None
    forced_tools: bool | None = None
    reasons_with_chat_tools: bool | None = None
    structured_output: bool | None = None
    max_strict_tools: _Number | None = None
    openai_schemas: bool | None = None
    needs_properties: bool | None = None
    call_ids: Literal["any", "short", "nine_characters"] | None = None
    system_role: Literal["developer", "system"] | None = None
    late_system: bool | None = None
    user_after_result: bool | None = None
    phases: bool | None = None
    images: bool | None = None
    image_types: list[str] | None = None
    documents_in: list[_Dialect] | None = None
    cache_marks_in: list[_Dialect] | None = None
