"""Finds a target's profile, and the ways in which a call can be translated for it."""

from typing import Any

from msgspec.structs import replace

from gateway.config import schema
from gateway.config.fields import given_values
from gateway.config.presets import preset_name
from gateway.dialects import CHAT, CONVERSATION_DIALECTS
from gateway.dialects.profiles.names import ModelName, parse_model_name
from gateway.dialects.profiles.profile import Profile
from gateway.dialects.profiles.table import LOCAL_SERVERS, VENDORS_BY_DOMAIN, built_in_profile
from gateway.dialects.translation import TranslationTarget
from gateway.providers.accounts import Provider
from middleware.context import DEFAULT_OUTPUT_CEILING


def profile_of(provider: Provider, section: schema.Target, name: str) -> Profile:
    """Returns the rules for one target of the model that the gateway calls `name`.

    The target's `profile` overrides the provider's, and that overrides the table.
    """
    overrides: dict[str, Any] = {}
    for given in (provider.section.profile, section.profile):
        if given is not None:
            overrides |= given_values(given)
    vendor = _vendor_of(provider.section)
    model = _model_of(overrides.pop("like", None) or section.model or name, name, vendor)
    profile = _with_providers_keys(built_in_profile(model, vendor), provider.section)
    frozen = {key: tuple(value) if isinstance(value, list) else value for key, value in overrides.items()}
    return replace(profile, **frozen)


def _vendor_of(section: schema.Provider) -> str:
    if section.preset:
        return preset_name(section)
    host = f".{section.base_url.hostname}"
    return next((vendor for domain, vendor in VENDORS_BY_DOMAIN if host.endswith(f".{domain}")), "")


def _model_of(upstream_name: str, alias: str, vendor: str) -> ModelName | None:
    """A deployment's name may say nothing, and then the gateway's own name for the model may."""
    model = parse_model_name(upstream_name)
    if vendor in LOCAL_SERVERS.split():  # There a hosted model's name is only a disguise for clients.
        return None if model is None or model.family in ("claude", "gpt", "o") else model
    model = model or parse_model_name(alias)
    if model is None and vendor == "anthropic":
        return ModelName("claude")
    return model


def _with_providers_keys(profile: Profile, section: schema.Provider) -> Profile:
    """Applies `max_tokens_field` and `drop`, which also covers the fields that the gateway adds."""
    changes: dict[str, Any] = {"drop": (*profile.drop, *section.drop)}
    if section.max_tokens_field:
        changes["max_tokens_field"] = section.max_tokens_field
    if "stream_options" in section.drop:
        changes["stream_options"] = False
    if "cache_control" in section.drop:
        changes["cache_marks_in"] = ()
    if "thinking" in section.drop and profile.stale_thinking == "drop_block":
        changes["stale_thinking"] = "strip"
    return replace(profile, **changes)


def translations_to(
    provider: Provider, model: str, profile: Profile, dialect: str, max_output_tokens: int | None
) -> tuple[TranslationTarget, ...]:
    """Returns the ways to translate a call in `dialect` for a provider that doesn't speak it."""
    if dialect not in CONVERSATION_DIALECTS:
        return ()
    spoken = [name for name in provider.dialects_for(model) if name in CONVERSATION_DIALECTS]
    if not profile.reasons_with_chat_tools:
        spoken.sort(key=lambda name: name == CHAT.name)
    usual_cap = min(DEFAULT_OUTPUT_CEILING, profile.max_output_tokens or DEFAULT_OUTPUT_CEILING)
    highest_cap = max_output_tokens or profile.max_output_tokens
    return tuple(
        TranslationTarget(
            name,
            model,
            max_output_tokens or usual_cap,
            highest_cap=highest_cap,
            drop=profile.drop,
            profile=profile,
        )
        for name in spoken
    )
