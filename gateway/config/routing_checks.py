"""What must hold of a config's providers and models."""

from gateway.config import presets
from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from gateway.config.schema import Config, LimitRule, Model, Provider
from middleware.patterns import matches, overlap

_NEED_A_VERSION = ("api.openai.com", "api.anthropic.com")
_MOST_TARGETS = 64
_AMOUNTS = ("requests", "concurrency", "tokens", "input_tokens", "output_tokens", "total_tokens")


def check_routing(config: Config, errors: ConfigErrors) -> None:
    presets.fill_in(config, errors)
    for name, provider in config.providers.items():
        _check_provider(provider, ("providers", name), errors)
        for index, rule in enumerate(provider.limits):
            here = ("providers", name, "limits", index)
            _check_quota(rule, name, here if here in errors.positions else here[:-1], config, errors)
    for name, model in config.models.items():
        _check_targets(model, ("models", name), config, errors)
        for index, fallback in enumerate(model.fallbacks):
            place = ("models", name, "fallbacks", index)
            if "*" in fallback:
                errors.add(place, "is a pattern; name one model")
            elif not any(matches(entry, fallback) for entry in config.models):
                missing = f"`{errors.shown(fallback)}` matches no entry of `models`"
                errors.add(place, missing + suggest(fallback, config.models))


def _check_provider(provider: Provider, place: ConfigPath, errors: ConfigErrors) -> None:
    if not provider.dialects and (*place, "dialects") in errors.positions:
        errors.add((*place, "dialects"), "is empty; list what the provider speaks")
    if provider.base_url.hostname in _NEED_A_VERSION and not provider.base_url.path.strip("/"):
        errors.add((*place, "base_url"), "must end in /v1")
    if provider.api_key and not any(provider.api_key):
        errors.warn((*place, "api_key"), "is empty, so calls go to it without a key")
    if len(provider.api_key) > _MOST_TARGETS:
        errors.add((*place, "api_key"), f"has more than {_MOST_TARGETS} keys")


def _check_quota(
    rule: LimitRule, provider: str, place: ConfigPath, config: Config, errors: ConfigErrors
) -> None:
    for key in ("per", "tool_calls"):
        if getattr(rule, key):
            errors.add((*place, key), "is for the org, a team or a key, and not for a provider")
    if not any(getattr(rule, key) for key in (*_AMOUNTS, "tool_calls")):
        errors.add(place, "limits nothing; give it an amount, or remove it")
    if rule.models == []:
        errors.add((*place, "models"), "is empty; leave it out to cover every model")
    served = [
        each
        for name, model in config.models.items()
        for target in model.targets
        if target.provider == provider
        for each in (name, target.model or name)
    ]
    for index, pattern in enumerate(rule.models or ()):
        if not any(overlap(pattern, name) for name in served):
            missing = f"`{errors.shown(pattern)}` matches no model that leads to this provider"
            errors.add((*place, "models", index), missing + suggest(pattern, served))


def _check_targets(model: Model, place: ConfigPath, config: Config, errors: ConfigErrors) -> None:
    if not model.targets:
        errors.add((*place, "targets"), "is empty; name a provider")
    elif len(model.targets) > _MOST_TARGETS:
        errors.add((*place, "targets"), f"has more than {_MOST_TARGETS} entries")
    seen = set()
    for index, target in enumerate(model.targets):
        here = (*place, "targets", index)
        if (provider := config.providers.get(target.provider)) is None:
            missing = f"no provider is named `{errors.shown(target.provider)}`"
            errors.add((*here, "provider"), missing + suggest(target.provider, config.providers))
            continue
        if (target.provider, target.model) in seen:
            errors.add(here, "repeats an earlier target; raise that one's `weight` instead")
        seen.add((target.provider, target.model))
        price = target.price or model.price
        if price and price.output is None and "embeddings" not in provider.dialects:
            errors.add((*(here if target.price else place), "price"), "`output` is required")
