from collections.abc import Iterable

from middleware.layers.admission import Claimant
from middleware.rules import Rule, rate_limits
from middleware.store import EmbeddedStore


class RateLimit(Claimant):
    """Limits requests and tokens over time, and calls in flight."""

    name = "rate_limit"

    def __init__(self, store: EmbeddedStore, rules: Iterable[Rule]) -> None:
        super().__init__(store, (limit for rule in rules for limit in rate_limits(rule)))
