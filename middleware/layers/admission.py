"""The one step that admits a call against all of its limits or none, and settles it however it ends.

Nobody lists it: a stack puts it just inside the last of the layers that bring limits.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from middleware.context import ModelCall
from middleware.errors import Refusal, StackError
from middleware.layer import Layer, name_of
from middleware.rules import USD, Limit, LimitIndex
from middleware.store import EmbeddedStore
from middleware.store.hold import Hold

_MAX_REMEMBERED = 50_000


class Admission(Layer):
    def __init__(self, store: EmbeddedStore, claimants: Sequence["Claimant"] = ()) -> None:
        self.name = "_".join(["admit", *map(name_of, claimants)])
        self._store = store
        self._indexes = [claimant.limits for claimant in dict.fromkeys(claimants)]
        self._claims = lru_cache(maxsize=_MAX_REMEMBERED)(self._find_claims)

    def enter(self, ctx: ModelCall) -> Hold:
        store = self._store
        if not store.up and store.refuse_when_down:
            raise Refusal("The gateway can't record spend just now.", code="store_unavailable", retry_after=1)
        ctx.follow_edits()
        ctx.claims = self._claims(ctx.team, ctx.key, ctx.model)
        if ctx.price is None:
            refuse_unpriced(ctx)
        hold = ctx.hold = store.ledger.admit(ctx)
        return hold

    def exit(self, ctx: ModelCall, token: Hold, error: BaseException | None) -> None:
        ctx.hold = None
        self._store.ledger.settle(token)

    def _find_claims(self, team: str, key: str, model: str) -> tuple[Limit, ...]:
        return tuple(
            each for index in self._indexes for each in index.on_key(team, key) if each.covers(model)
        )


class Claimant(Layer):
    """Brings limits to its stack's admission."""

    outside_of = ("retry",)  # inside it, one call would be admitted once for each attempt

    def __init__(self, store: EmbeddedStore, limits: Iterable[Limit]) -> None:
        self._store = store
        self.limits = LimitIndex(limits)

    @staticmethod
    def _companion(claimants: Sequence["Claimant"]) -> Layer:
        first, *others = claimants
        for other in others:
            if other._store is not first._store:
                raise StackError(f"`{name_of(first)}` and `{name_of(other)}` must share one store")
        return Admission(first._store, claimants)


def refuse_unpriced(ctx: ModelCall) -> None:
    """For a call without a price: it may go on only if no budget in dollars binds it."""
    for limit in ctx.claims:
        if limit.measure == USD and not limit.rule.shadow:
            message = f"The model `{ctx.model}` has no price, so the budget {limit.label} can't count it."
            raise Refusal(f"{message} Give it a `price` in the config.", code="model_not_priced")
