"""Finds a model in the catalogue of prices: the one that genai-prices bundles, under the operator's file.

Nothing is fetched. The search in genai-prices is not used, since it remembers every name.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from gateway.dialects.profiles import usage as rules
from gateway.providers.families import Family, family_of, plain_name
from gateway.providers.rates import FEES, Rate, Rates

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

_CATALOGUE_NAMES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "audio_input": "input_audio_mtok",
    "audio_output": "output_audio_mtok",
    "image_input": "input_image_mtok",
    "image_output": "output_image_mtok",
    "video_input": "input_video_mtok",
    "video_output": "output_video_mtok",
    "audio_cache_read": "cache_audio_read_mtok",
    "image_cache_read": "cache_image_read_mtok",
    "reasoning": "output_reasoning_mtok",
    "citation": "output_citation_mtok",
    "web_search": "web_searches_kcount",
    "file_search": "storage_searches_kcount",
    "request": "requests_kcount",
}
"""For each of our rates, its name in the catalogue."""
_MORE_ADDRESSES = {
    "aws": r"https://bedrock-(mantle|runtime)[.-]",
    "openai": r"https://[a-z]+\.api\.openai\.com",
}
"""Hosts that the catalogue's own patterns miss."""
_OTHER_IDS = {"bedrock": "aws", "gemini": "google", "azureopenai": "azure", "xai": "x-ai"}
"""The catalogue's ids for what a config calls a provider or its preset."""
_BEDROCK_ID = re.compile(r"(arn:aws.*/)?([a-z-]+\.)+[a-z]")
_MAKERS_PREFIX = re.compile(r"^(publishers/\w+/)?models/|^(anthropic|openai|google|x-?ai|deepseek)/")
"""What Google and the routers put before the name that a model's maker gives it."""
_OPTION_SUFFIX = re.compile(r"\[\w+\]$|:(nitro|floor|online|exacto)$")
"""Claude Code's `[1m]`, and OpenRouter's ways of routing one model."""
_TIER_FIELDS = ("service_tier", "speed")


class Seller(NamedTuple):
    """A provider of the config, by all that can identify it in the catalogue."""

    url: str = ""
    name: str = ""
    preset: str = ""


@dataclass(frozen=True, kw_only=True)
class Listing:
    """One model's entry in the catalogue, as it applies at one address."""

    model: "ModelInfo"
    source: str
    """Where the entry is from, for people to read."""
    url: str

    @property
    def changes(self) -> bool:
        """Whether its rates depend on the date or the hour."""
        variants = self.model.price_variants or ()
        return isinstance(self.model.prices, list) or any(variant.constraint for variant in variants)

    def has_rate(self, name: str) -> bool:
        """Whether it has this rate at any time or in any tier."""
        return any(vars(prices).get(_CATALOGUE_NAMES[name]) is not None for prices in _all_prices(self.model))

    def tiers(self) -> list[str]:
        """Returns the service tiers and speeds that have rates of their own."""
        tiers = []
        for variant in self.model.price_variants or ():
            if vars(variant.prices):
                tiers += [tier for field, tier in variant.when.items() if field in _TIER_FIELDS]
        return list(dict.fromkeys(tiers))

    def thresholds(self, when: datetime, tier: str) -> set[int]:
        """Returns the sizes of prompt above which some rate steps up."""
        thresholds: set[int] = set()
        for rate in vars(self._prices(when, tier)).values():
            thresholds.update(step.start for step in getattr(rate, "tiers", ()))
        return thresholds

    def rates(self, when: datetime, tier: str, prompt_tokens: int) -> Rates:
        listed = vars(self._prices(when, tier))
        rates = {}
        for ours, theirs in _CATALOGUE_NAMES.items():
            if listed.get(theirs) is not None:
                rates[ours] = Rate(_amount_at(listed[theirs], prompt_tokens), self.source)
        family = family_of(self.model.id)
        if family.words[:1] != ("gpt",) or "input" not in rates:
            return rates
        if "cache_write" in rates and "cache_write_1h" not in rates:
            amount = rates["input"].amount * rules.LONG_CACHE_WRITE
            rates["cache_write_1h"] = Rate(amount, "OpenAI's rule for 12 hours")
        if rules.REGIONAL_OPENAI.match(self.url) and family.version >= rules.FIRST_SURCHARGED_GPT:
            for name in rates.keys() - FEES:
                amount, source = rates[name]
                rates[name] = Rate(amount * rules.REGIONAL_SURCHARGE, f"{source}, and the regional surcharge")
        return rates

    def _prices(self, when: datetime, tier: str) -> "ModelPrice":
        return self.model.get_prices(when, dict.fromkeys(_TIER_FIELDS, tier))


class Catalogue:
    """The `bundled` providers' prices, under the `newer` ones of a file. Either may be empty."""

    def __init__(self, bundled: Sequence["Provider"] = (), newer: Sequence["Provider"] = ()) -> None:
        self._providers = {provider.id: provider for provider in bundled}
        self._from_the_file = {id(model) for provider in newer for model in provider.models}
        for provider in newer:
            older = self._providers.get(provider.id, replace(provider, models=[]))
            self._providers[provider.id] = replace(
                provider,
                models=[*provider.models, *older.models],
                model_match=provider.model_match or older.model_match,
                fallback_model_providers=provider.fallback_model_providers or older.fallback_model_providers,
            )
        self._families: dict[str, list[tuple[Family, ModelInfo]]] = {}
        """Each provider's models that have a price, once they have been asked for."""

    def find(self, model: str, seller: Seller) -> Listing | None:
        """Returns the entry of a model that is priced by its tokens, however the name is spelled."""
        without_option = _OPTION_SUFFIX.sub("", model.lower())
        for name in dict.fromkeys([model, without_option, _MAKERS_PREFIX.sub("", without_option)]):
            listing = self._find(name, seller)
            if listing is not None:
                return listing
        return None

    def _find(self, model: str, seller: Seller) -> Listing | None:
        providers = self._likely_providers(model, seller)
        for provider in providers:
            found = provider.find_model(model)
            if found is not None and _input_rate(found) is not None:
                return self._listing(provider, found, seller)
        # Bedrock's hosts spell one model in several ways, such as with and without `-1:0`.
        if _BEDROCK_ID.match(model.lower()) and "aws" in [provider.id for provider in providers]:
            aws = self._providers["aws"]
            for entry in aws.models:
                same = plain_name(entry.id) == plain_name(model) and _is_global(entry.id) == _is_global(model)
                if same and _input_rate(entry) is not None:
                    return self._listing(aws, entry, seller)
        return None

    def nearest(self, model: str, seller: Seller) -> Listing | None:
        """Returns the newest priced model of the narrowest family that the name puts it in."""
        wanted = family_of(model)
        providers = self._likely_providers(model, seller)
        shortest = 1 if wanted.version else 2  # a vendor's word alone doesn't make a name a model's
        for length in range(len(wanted.words), shortest - 1, -1):
            words = wanted.words[:length]
            for provider in providers:
                relatives = [each for each in self._families_of(provider) if each[0].words[:length] == words]
                if length > 1 or length == len(wanted.words):
                    relatives = [each for each in relatives if each[0].words == words] or relatives
                if relatives:
                    _, newest = max(relatives, key=lambda each: _rank(each[0], each[1], model))
                    return self._listing(provider, newest, seller)
        return None

    def names(self, like: str, seller: Seller) -> Iterator[str]:
        """Yields the models of the seller, or else of whoever makes those whose names are `like` this."""
        for provider in self._known_as(seller) or self._makers_of(like):
            for entry in provider.models:
                yield entry.id

    def is_openrouter(self, seller: Seller) -> bool:
        return any(provider.id == "openrouter" for provider in self._known_as(seller))

    def _known_as(self, seller: Seller) -> list["Provider"]:
        """Goes by the seller's address. If that is unknown: by its name in the config, and its preset."""
        return self._at(seller.url) or self._with_ids([_id_of(seller.name), _id_of(seller.preset)])

    def _with_ids(self, ids: Sequence[str]) -> list["Provider"]:
        return [self._providers[each] for each in dict.fromkeys(ids) if each in self._providers]

    def _at(self, url: str) -> list["Provider"]:
        found = [provider for provider in self._providers.values() if re.match(provider.api_pattern, url)]
        more = [name for name, pattern in _MORE_ADDRESSES.items() if re.match(pattern, url)]
        return found or self._with_ids(more)

    def _makers_of(self, model: str) -> list["Provider"]:
        makers = self._with_ids(["aws"]) if _BEDROCK_ID.match(model.lower()) else []
        for provider in self._providers.values():
            if provider.model_match and provider.model_match.is_match(model):
                makers.append(provider)
        return makers

    def _likely_providers(self, model: str, seller: Seller) -> list["Provider"]:
        """Returns whose entries may apply, the likeliest first. Each is followed by those that it resells."""
        likely = self._at(seller.url)
        if not likely:
            likely = [*self._known_as(seller), *self._makers_of(model), *self._with_ids(["openai"])]
        ids = []
        for provider in likely:
            ids += [provider.id, *(provider.fallback_model_providers or ())]
        return self._with_ids(ids)

    def _families_of(self, provider: "Provider") -> list[tuple[Family, "ModelInfo"]]:
        if provider.id not in self._families:
            entries: dict[str, ModelInfo] = {}
            for entry in provider.models:
                entries.setdefault(entry.id, entry)  # the file's come first
            priced = [entry for entry in entries.values() if _input_rate(entry)]
            self._families[provider.id] = [(family_of(entry.id), entry) for entry in priced]
        return self._families[provider.id]

    def _listing(self, provider: "Provider", entry: "ModelInfo", seller: Seller) -> Listing:
        edition = "the catalogue's file" if id(entry) in self._from_the_file else "the bundled catalogue"
        return Listing(model=entry, source=f"{edition} ({provider.id}: {entry.id})", url=seller.url)


def bundled_providers() -> list["Provider"]:
    """The first call takes a third of a second, so it must not be on a call's path."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


def prices_any_model(providers: Sequence["Provider"]) -> bool:
    """Whether any of the providers' models is priced by its tokens."""
    return any(_input_rate(model) is not None for provider in providers for model in provider.models)


def _all_prices(model: "ModelInfo") -> list["ModelPrice"]:
    return [*_standard_prices(model), *(variant.prices for variant in model.price_variants or ())]


def _standard_prices(model: "ModelInfo") -> list["ModelPrice"]:
    if isinstance(model.prices, list):
        return [dated.prices for dated in model.prices]
    return [model.prices]


def _input_rate(model: "ModelInfo") -> Decimal | None:
    """The latest rate for input. None if the model is priced by something other than tokens."""
    prices = _standard_prices(model)
    rate = vars(prices[-1]).get("input_mtok") if prices else None
    return None if rate is None else _amount_at(rate, 0)


def _amount_at(rate: Any, prompt_tokens: int) -> Decimal:
    """`rate` is a number, or a base with steps."""
    amount: Decimal = getattr(rate, "base", rate)
    for step in getattr(rate, "tiers", ()):
        if prompt_tokens > step.start:
            amount = step.price
    return amount


def _rank(family: Family, entry: "ModelInfo", wanted: str) -> tuple[Any, ...]:
    """Another snapshot of the same model wins, or else the newest model.

    Of equals: the one for the same kind of Bedrock endpoint, one with no date, and then the dearest.
    """
    is_same_model = plain_name(entry.id) == plain_name(wanted)
    is_same_endpoint = _is_global(entry.id) == _is_global(wanted)
    is_undated = entry.id.endswith(plain_name(entry.id))
    return is_same_model, family.version, is_same_endpoint, -len(family.words), is_undated, _input_rate(entry)


def _is_global(model: str) -> bool:
    """Whether it is Bedrock's id for a global endpoint, which is cheaper than a regional one."""
    return "global." in model


def _id_of(name: str) -> str:
    letters = "".join(filter(str.isalpha, name.lower()))
    return _OTHER_IDS.get(letters, name.lower())
