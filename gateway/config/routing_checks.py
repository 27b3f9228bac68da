"""What must hold of a config's providers and models."""

from gateway.config import presets
from gateway.config.faults import Faults, Place, suggest
from gateway.config.schema import Config, LimitRule, Model, Provider
from middleware.patterns import matches, overlap

_NEED_A_VERSION = ("api.openai.com", "api.anthropic.com")
_MOST_TARGETS = 64
_AMOUNTS = ("requests", "concurrency", "tokens", "input_tokens", "output_tokens", "total_tokens")


def check_routing(config: Config, faults: Faults) -> None:
    presets.fill_in(config, faults)
    for name, provider in config.providers.items():
        _check_provider(provider, ("providers", name), faults)
        for index, rule in enumerate(provider.limits):
            here = ("providers", name, "limits", index)
            _check_quota(rule, name, here if here in faults.positions else here[:-1], config, faults)
    for name, model in config.models.items():
        _check_targets(model, ("models", name), config, faults)
        for index, fallback in enumerate(model.fallbacks):
            place = ("models", name, "fallbacks", index)
            if "*" in fallback:
                faults.add(place, "is a pattern; name one model")
            elif not any(matches(entry, fallback) for entry in config.models):
                missing = f"`{faults.shown(fallback)}` matches no entry of `models`"
                faults.add(place, missing + suggest(fallback, config.models))


def _check_provider(provider: Provider, place: Place, faults: Faults) -> None:
    if not provider.dialects and (*place, "dialects") in faults.positions:
        faults.add((*place, "dialects"), "is empty; list what the provider speaks")
    if provider.base_url.hostname in _NEED_A_VERSION and not provider.base_url.path.strip("/"):
        faults.add((*place, "base_url"), "must end in /v1")
    if provider.api_key and not any(provider.api_key):
        faults.warn((*place, "api_key"), "is empty, so calls go to it without a key")
    if len(provider.api_key) > _MOST_TARGETS:
        faults.add((*place, "api_key"), f"has more than {_MOST_TARGETS} keys")


def _check_quota(rule: LimitRule, provider: str, place: Place, config: Config, faults: Faults) -> None:
    for key in ("per", "tool_calls"):
        if getattr(rule, key):
            faults.add((*place, key), "is for the org, a team or a key, and not for a provider")
    if not any(getattr(rule, key) for key in (*_AMOUNTS, "tool_calls")):
        faults.add(place, "limits nothing; give it an amount, or remove it")
    if rule.models == []:
        faults.add((*place, "models"), "is empty; leave it out to cover every model")
    served = [
        each
        for name, model in config.models.items()
        for target in model.targets
        if target.provider == provider
        for each in (name, target.model or name)
    ]
    for index, pattern in enumerate(rule.models or ()):
        if not any(overlap(pattern, name) for name in served):
            missing = f"`{faults.shown(pattern)}` matches no model that leads to this provider"
            faults.add((*place, "models", index), missing + suggest(pattern, served))


def _check_targets(model: Model, place: Place, config: Config, faults: Faults) -> None:
    if not model.targets:
        faults.add((*place, "targets"), "is empty; name a provider")
    elif len(model.targets) > _MOST_TARGETS:
        faults.add((*place, "targets"), f"has more than {_MOST_TARGETS} entries")
    seen = set()
    for index, target in enumerate(model.targets):
        here = (*place, "targets", index)
        if (provider := config.providers.get(target.provider)) is None:
            missing = f"no provider is named `{faults.shown(target.provider)}`"
            faults.add((*here, "provider"), missing + suggest(target.provider, config.providers))
            continue
        if (target.provider, target.model) in seen:
            faults.add(here, "repeats an earlier target; raise that one's `weight` instead")
        seen.add((target.provider, target.model))
        price = target.price or model.price
        if price and price.output is None and "embeddings" not in provider.dialects:
            faults.add((*(here if target.price else place), "price"), "`output` is required")
