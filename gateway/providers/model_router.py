"""From the model that a caller names, in its dialect, to the routes that can serve it."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from gateway.config import schema
from gateway.dialects import CONVERSING
from gateway.dialects.translation import TranslationTarget
from gateway.providers import prices
from gateway.providers.breaker import Breaker
from gateway.providers.provider import Provider, ProviderEntry
from gateway.providers.targets import Target, Targets
from middleware import Refusal
from middleware.clock import Clock
from middleware.context import DEFAULT_OUTPUT_CEILING
from middleware.errors import invalid
from middleware.patterns import matches

_MOST_WILDCARD_NAMES = 4_096


class ModelRouter:
    def __init__(self, config: schema.Config, providers: Mapping[str, ProviderEntry], clock: Clock) -> None:
        self.providers = providers
        self._models = models = config.models
        self.exact_names = [name for name in models if "*" not in name]
        self._clock = clock
        # The pattern that spells out most of the name wins.
        patterns = (name for name in models if "*" in name)
        self._patterns = sorted(patterns, key=lambda name: -len(name.replace("*", "")))
        self.can_fail_over = any(
            model.fallbacks or len(model.targets) > 1 for model in models.values()
        ) or any(len(entry.accounts) > 1 for entry in providers.values())
        self.targets = lru_cache(maxsize=_MOST_WILDCARD_NAMES + 4 * len(models))(self._targets)
        self.window = lru_cache(maxsize=_MOST_WILDCARD_NAMES)(self._window)
        self.dialect_for_agents = lru_cache(maxsize=_MOST_WILDCARD_NAMES)(self._dialect_for_agents)
        self._breaking = config.breaker
        self._breakers: WeakValueDictionary[tuple[Provider, str], Breaker] = WeakValueDictionary()
        self._of_named_models: set[Breaker] = set()
        """The others last as long as a route that has them, and callers can push those out."""
        self._named = {*self.exact_names, *(name for model in models.values() for name in model.fallbacks)}
        if any(
            not (configured.price or model.price) for model in models.values() for configured in model.targets
        ):
            prices.catalogue()  # now, and not while calls wait

    def entry_for(self, name: str) -> str | None:
        """The key of `models` that a name falls under."""
        if name in self._models and "*" not in name:
            return name
        return next((pattern for pattern in self._patterns if matches(pattern, name)), None)

    def account_of(self, holder: str) -> Provider | None:
        """If its key has been replaced, the provider's first may well be of the same account."""
        if (entry := self.providers.get(holder.partition("#")[0])) is None:
            return None
        return next((each for each in entry.accounts if each.holder == holder), entry.accounts[0])

    def health(self) -> list[dict[str, Any]]:
        """For each provider, its models whose breakers have tripped, once for each such key."""
        resting: dict[str, list[str]] = {name: [] for name in self.providers}
        for (account, model), breaker in self._breakers.items():
            resting[account.name] += [model] * (breaker.due is not None)
        return [
            {
                "name": name,
                "dialects": entry.accounts[0].dialects,
                "keys": len(entry.accounts),
                "resting": resting[name],
            }
            for name, entry in self.providers.items()
        ]

    def own_targets(self, name: str) -> Iterator[Target]:
        """In each dialect that a target of the model speaks, and without its fallbacks."""
        for dialect in self._dialects_of(name):
            yield from (target for target in self._targets_of(name, dialect) if not target.translations)

    def _dialects_of(self, name: str) -> list[str]:
        targets = self._models[entry].targets if (entry := self.entry_for(name)) else ()
        spoken = (
            self.providers[each.provider].accounts[0].dialects_for(each.model or name) for each in targets
        )
        return list(dict.fromkeys(dialect for dialects in spoken for dialect in dialects))

    def _dialect_for_agents(self, name: str, preferred: str) -> str:
        """The first that the model's first provider lists, unless another is preferred and served."""
        if not (served := [dialect for dialect in self._dialects_of(name) if dialect in CONVERSING]):
            raise Refusal(
                f"The gateway has no model `{name[:256]}` that can converse.", code="model_not_found"
            )
        return preferred if preferred in served else served[0]

    def _window(self, name: str) -> int | None:
        if (entry := self.entry_for(name)) is None or self._models[entry].context_window:
            return None if entry is None else self._models[entry].context_window
        windows = (target.pricing.window for target in self.own_targets(name) if target.pricing)
        return min(filter(None, windows), default=None)

    def _targets(self, name: str, dialect: str) -> Targets:
        if self.entry_for(name) is None:
            raise Refusal("The gateway has no such model; GET /v1/models lists them.", code="model_not_found")
        names, groups = [name], list[list[Target]]()
        for each in names:  # which grows by the fallbacks, and then by theirs
            targets = list(self._targets_of(each, dialect))
            if not targets and each is name:
                spoken = ", ".join(self._dialects_of(name))
                raise invalid(f"The model `{name}` is not served in {dialect}, only in: {spoken}.")
            groups.append([target for target in targets if not target.translations])
            groups.append([target for target in targets if target.translations])
            fallbacks = self._models[self.entry_for(each) or ""].fallbacks
            names += [fallback for fallback in dict.fromkeys(fallbacks) if fallback not in names]
        accounts = [entry.accounts[0] for entry in self.providers.values()]
        mixed = any(dialect not in each.dialects or each.preset.claude_path for each in accounts)
        return Targets(
            [group for group in groups if group], may_meet_envelopes=mixed and dialect in CONVERSING
        )

    def _targets_of(self, name: str, dialect: str) -> Iterator[Target]:
        model = self._models[self.entry_for(name) or ""]
        ceiling = model.max_output_tokens or DEFAULT_OUTPUT_CEILING
        for configured in model.targets:
            entry, upstream_name = self.providers[configured.provider], configured.model or name
            provider = entry.accounts[0]
            spoken = provider.dialects_for(upstream_name)
            translations = tuple(
                TranslationTarget(
                    each,
                    upstream_name,
                    ceiling,
                    ceiling_is_known=model.max_output_tokens is not None,
                    max_tokens_field=provider.max_tokens_field,
                    drop=provider.drop + (provider.preset.drop_for_claude if each == "messages" else ()),
                    call_fields=provider.preset.call_fields,
                )
                for each in spoken
                if dialect not in spoken and dialect in CONVERSING and each in CONVERSING
            )
            if dialect not in spoken and not translations:
                continue
            pricing = self._pricing(configured.price or model.price, upstream_name, provider, dialect)
            quotas = tuple(each for each in entry.quotas if each.covers(upstream_name) or each.covers(name))
            for account in entry.accounts:
                weight, breaker = (
                    configured.weight / len(entry.accounts),
                    self._breaker_of(account, upstream_name),
                )
                if name in self._named:
                    self._of_named_models.add(breaker)
                yield Target(
                    name, account, upstream_name, pricing, ceiling, weight, breaker, quotas, translations
                )

    def _breaker_of(self, account: Provider, model: str) -> Breaker:
        return self._breakers.setdefault(
            (account, model), Breaker(self._breaking.failures, self._breaking.cooldown)
        )

    def _pricing(
        self, section: schema.PriceSection | None, model: str, provider: Provider, dialect: str
    ) -> prices.Pricing | None:
        if section is None:
            return prices.look_up(model, provider.url, provider.name, self._clock)
        return None if section.output is None and dialect != "embeddings" else prices.Fixed(section)
