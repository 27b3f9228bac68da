"""The targets of one model in one dialect: everywhere that such a call may go, and in what order.

The order depends only on the config and the conversation, so every replica arrives at the same one.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from gateway.dialects.profiles.profile import Profile
from gateway.dialects.translation import TranslationTarget
from gateway.providers.accounts import ProviderAccount
from gateway.providers.breaker import Breaker
from gateway.providers.prices import HighestPrice, Pricing
from middleware import Price
from middleware.limits.rules import Limit

_MAX_CACHED_SUBSETS = 64
_HASH_BYTES = 6
_HASH_RANGE = 2 ** (8 * _HASH_BYTES)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Target:
    """One model at one account of a provider."""

    name: str
    """The gateway's name for the model: the one that was asked for, or a fallback's."""
    account: ProviderAccount
    model: str
    """The provider's name for the model."""
    profile: Profile
    pricing: Pricing | None
    priced_as: str
    """The model whose price it is charged at by estimate, if its own is unknown."""
    output_ceiling: int
    """The most tokens that the model can write in one reply."""
    weight: float
    breaker: Breaker
    quotas: tuple[Limit, ...]
    """The provider's own rate limits that cover this model."""
    translations: tuple[TranslationTarget, ...]
    """The dialects that the call can be translated to. Empty if the provider speaks the caller's."""

    def price(self, tier: str) -> Price | None:
        """Returns the price in a service tier, or None if it is unknown."""
        return None if self.pricing is None else self.pricing.price(tier)


class Targets:
    """Targets in groups, of which each is used only if those before it fail.

    Within a group, conversations are shared out by weight. All of a group's targets have one `name`.
    """

    def __init__(self, groups: Sequence[Sequence[Target]], may_meet_envelopes: bool) -> None:
        self.groups = groups
        self.all = list(chain.from_iterable(groups))
        self.first = self.all[0]
        self.direct = [target for target in self.all if not target.translations]
        """The targets that speak the caller's dialect."""
        self.may_meet_envelopes = may_meet_envelopes
        """Whether a history may hold reasoning envelopes from a translated call, to this model or another."""
        self.is_plain = len(self.all) == 1 and not self.first.translations and not self.first.quotas
        """Whether there is nothing to choose, reserve or translate, so that a call needs no dispatcher."""
        self.output_ceiling = max(target.output_ceiling for target in self.all)
        self.destinations = tuple(
            chain.from_iterable((target.account.url, target.model) for target in self.all)
        )
        """Each target's URL and model, for the key of a cache."""
        names = dict.fromkeys(target.name for target in self.all)
        self.fallbacks = [name for name in names if name != self.first.name]
        self._first_choices = [target for target in groups[0] if target.weight] or groups[0]
        self._subsets: dict[tuple[str, ...], Targets] = {}

    def allowed_by(self, may_use: Callable[[str], bool]) -> "Targets":
        """Returns these targets without the fallbacks that a key may not use."""
        forbidden = tuple([name for name in self.fallbacks if not may_use(name)])
        if not forbidden:
            return self
        subset = self._subsets.get(forbidden)
        if subset is None:
            groups = [group for group in self.groups if group[0].name not in forbidden]
            subset = Targets(groups, self.may_meet_envelopes)
            if len(self._subsets) < _MAX_CACHED_SUBSETS:
                self._subsets[forbidden] = subset
        return subset

    def price(self, tier: str) -> Price | None:
        """Returns the price for a reservation, which must cover whichever target serves the call.

        It is None if a first choice has no price. A budget then refuses the call, and doesn't divert it.
        """
        if len(self.all) == 1:
            return self.first.price(tier)
        prices = []
        for target in self.all:
            price = target.price(tier)
            if price is not None:
                prices.append(price)
            elif target in self._first_choices:
                return None
        return HighestPrice(prices)

    def in_order(self, affinity_hash: Callable[[], bytes]) -> Iterator[Target]:
        """Yields every target, the best first. `affinity_hash` is only called if a group has a choice."""
        for group in self.groups:
            if len(group) == 1:
                yield group[0]
            else:
                yield from _by_rendezvous(group, affinity_hash())


def _by_rendezvous(targets: Sequence[Target], affinity_hash: bytes) -> list[Target]:
    """Sorts by weighted rendezvous hashing, with the targets of no weight last.

    It needs no shared state, and when a target goes, only its own conversations move.
    """

    def rank(target: Target) -> tuple[bool, float]:
        label = f"{target.account.id} {target.model}".encode(errors="replace")
        digest = hashlib.blake2b(affinity_hash + label, digest_size=_HASH_BYTES).digest()
        uniform = (int.from_bytes(digest) + 0.5) / _HASH_RANGE  # strictly between 0 and 1
        distance = -math.log(uniform)
        if not target.weight:
            return True, distance
        return False, distance / target.weight

    return sorted(targets, key=rank)
