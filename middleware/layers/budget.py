from collections.abc import Iterable

from middleware.layers.admission import LimitLayer
from middleware.limits.rules import Rule, budgets
from middleware.store.base import Store


class Budget(LimitLayer):
    """Limits the dollars and tokens spent in a calendar day, week or month."""

    name = "budget"

    def __init__(self, store: Store, rules: Iterable[Rule]) -> None:
        super().__init__(store, (limit for rule in rules for limit in budgets(rule)))
