"""Finds a target's profile, and the ways in which a call can be translated for it."""

from gateway.config import schema
from gateway.dialects import CONVERSATION_DIALECTS
from gateway.dialects.profiles.profile import Profile
from gateway.dialects.translation import TranslationTarget
from gateway.providers.accounts import Provider, is_claudes_dialect
from middleware.context import DEFAULT_OUTPUT_CEILING


def profile_of(provider: Provider, section: schema.Target, name: str) -> Profile:
    """Returns the rules for one target of the model that the gateway calls `name`."""
    return Profile()


def translations_to(
    provider: Provider, model: str, profile: Profile, dialect: str, max_output_tokens: int | None
) -> tuple[TranslationTarget, ...]:
    """Returns the ways to translate a call in `dialect` for a provider that doesn't speak it."""
    if dialect not in CONVERSATION_DIALECTS:
        return ()
    translations = []
    for spoken in provider.dialects_for(model):
        if spoken not in CONVERSATION_DIALECTS:
            continue
        drop = provider.drop
        if is_claudes_dialect(spoken):
            drop += provider.preset.drop_for_claude
        translation = TranslationTarget(
            spoken,
            model,
            max_output_tokens or DEFAULT_OUTPUT_CEILING,
            ceiling_is_known=max_output_tokens is not None,
            max_tokens_field=provider.max_tokens_field,
            drop=drop,
            call_fields=provider.preset.call_fields,
        )
        translations.append(translation)
    return tuple(translations)
