"""Everywhere that one kind of call may go, and in what order."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gateway.dialects.translation import Target
from gateway.upstream.breaker import Breaker
from gateway.upstream.prices import Dearest, Pricing
from gateway.upstream.provider import Provider
from middleware import Price
from middleware.rules import Limit

_MOST_NARROWINGS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Route:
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
    translations: tuple[Target, ...]
    """Into which the call can be put. Empty if the provider speaks the caller's dialect."""

    @property
    def label(self) -> str:
        """The same on every replica."""
        return f"{self.provider.holder} {self.model}"

    def price(self, tier: str) -> Price | None:
        return None if self.pricing is None else self.pricing.price(tier)


class Routes:
    """A group is used only if those before it fail. Within one, conversations are shared out by weight."""

    def __init__(self, groups: Sequence[Sequence[Route]], may_meet_seals: bool) -> None:
        self.groups = groups
        self.all = [route for group in groups for route in group]
        self.first = self.all[0]
        self.direct = [route for route in self.all if not route.translations]
        self.may_meet_seals = may_meet_seals
        """Whether a history may have reasoning from a translated call, to this model or another."""
        self.is_plain = len(self.all) == 1 and not (self.first.translations or self.first.quotas)
        self.output_ceiling = max(route.output_ceiling for route in self.all)
        self.places = tuple(each for route in self.all for each in (route.provider.url, route.model))
        self.fallbacks = list(dict.fromkeys(each.name for each in self.all if each.name != self.first.name))
        self._narrowed: dict[tuple[str, ...], Routes] = {}

    def allowed_by(self, may_use: Callable[[str], bool]) -> "Routes":
        if not (barred := tuple([name for name in self.fallbacks if not may_use(name)])):
            return self
        if (narrowed := self._narrowed.get(barred)) is None:
            narrowed = Routes(
                [each for each in self.groups if each[0].name not in barred], self.may_meet_seals
            )
            if len(self._narrowed) < _MOST_NARROWINGS:
                self._narrowed[barred] = narrowed
        return narrowed

    def price(self, tier: str) -> Price | None:
        """For a hold, which must cover whichever route serves the call."""
        if len(self.all) == 1:
            return self.first.price(tier)
        if not any(route.price(tier) for route in self.groups[0]):
            return None
        return Dearest([price for route in self.all if (price := route.price(tier))])

    def in_order(self, conversation: Callable[[], bytes]) -> Iterator[Route]:
        for group in self.groups:
            yield from group if len(group) == 1 else _by_rendezvous(group, conversation())


def _by_rendezvous(routes: Sequence[Route], conversation: bytes) -> list[Route]:
    """Needs no shared state, and when a route goes, only its own conversations move."""

    def distance(route: Route) -> tuple[bool, float]:
        digest = hashlib.blake2b(conversation + route.label.encode(errors="replace"), digest_size=6).digest()
        return not route.weight, -math.log((int.from_bytes(digest) + 0.5) / 2**48) / (route.weight or 1)

    return sorted(routes, key=distance)
