"""Everywhere that one kind of call may go, and in what order."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gateway.dialects.translation import TranslationTarget
from gateway.providers.breaker import Breaker
from gateway.providers.prices import Dearest, Pricing
from gateway.providers.provider import Provider
from middleware import Price
from middleware.limits.rules import Limit

_MOST_NARROWINGS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Target:
    name: str
    """The gateway's, for the model that was asked for or for a fallback."""
    provider: Provider
    model: str
    """The provider's name for it."""
    pricing: Pricing | None
    output_ceiling: int
    weight: float
    breaker: Breaker
    quotas: tuple[Limit, ...]
    translations: tuple[TranslationTarget, ...]
    """Into which the call can be put. Empty if the provider speaks the caller's dialect."""

    @property
    def label(self) -> str:
        """The same on every replica."""
        return f"{self.provider.holder} {self.model}"

    def price(self, tier: str) -> Price | None:
        return None if self.pricing is None else self.pricing.price(tier)


class Targets:
    """A group is used only if those before it fail. Within one, conversations are shared out by weight."""

    def __init__(self, groups: Sequence[Sequence[Target]], may_meet_envelopes: bool) -> None:
        self.groups = groups
        self.all = [target for group in groups for target in group]
        self.first = self.all[0]
        self.direct = [target for target in self.all if not target.translations]
        self.may_meet_envelopes = may_meet_envelopes
        """Whether a history may have reasoning from a translated call, to this model or another."""
        self.is_plain = len(self.all) == 1 and not (self.first.translations or self.first.quotas)
        self.output_ceiling = max(target.output_ceiling for target in self.all)
        self.places = tuple(each for target in self.all for each in (target.provider.url, target.model))
        self.fallbacks = list(dict.fromkeys(each.name for each in self.all if each.name != self.first.name))
        self._narrowed: dict[tuple[str, ...], Targets] = {}

    def allowed_by(self, may_use: Callable[[str], bool]) -> "Targets":
        if not (barred := tuple([name for name in self.fallbacks if not may_use(name)])):
            return self
        if (narrowed := self._narrowed.get(barred)) is None:
            narrowed = Targets(
                [each for each in self.groups if each[0].name not in barred], self.may_meet_envelopes
            )
            if len(self._narrowed) < _MOST_NARROWINGS:
                self._narrowed[barred] = narrowed
        return narrowed

    def price(self, tier: str) -> Price | None:
        """For a hold, which must cover whichever route serves the call."""
        if len(self.all) == 1:
            return self.first.price(tier)
        if not any(target.price(tier) for target in self.groups[0]):
            return None
        return Dearest([price for target in self.all if (price := target.price(tier))])

    def in_order(self, conversation: Callable[[], bytes]) -> Iterator[Target]:
        for group in self.groups:
            yield from group if len(group) == 1 else _by_rendezvous(group, conversation())


def _by_rendezvous(targets: Sequence[Target], conversation: bytes) -> list[Target]:
    """Needs no shared state, and when a route goes, only its own conversations move."""

    def distance(target: Target) -> tuple[bool, float]:
        digest = hashlib.blake2b(conversation + target.label.encode(errors="replace"), digest_size=6).digest()
        return not target.weight, -math.log((int.from_bytes(digest) + 0.5) / 2**48) / (target.weight or 1)

    return sorted(targets, key=distance)
