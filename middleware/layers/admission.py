"""The one step that admits a call's claims, all or none, and settles them however the call ends.

Nobody lists it: a stack puts it just inside the last layer that makes claims.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from middleware.context import ModelCall
from middleware.errors import Refusal
from middleware.layer import Layer
from middleware.rules import USD, Limit, LimitIndex
from middleware.store import EmbeddedStore
from middleware.store.hold import Hold


@dataclass
class Admission(Layer):
    name = "admission"
    store: EmbeddedStore

    def enter(self, ctx: ModelCall) -> Hold:
        if not self.store.up and self.store.refuse_when_down:
            raise Refusal("The gateway can't record spend just now.", code="store_unavailable", retry_after=1)
        ctx.follow_edits()
        require_price(ctx)
        hold = ctx.hold = self.store.ledger.admit(ctx)
        return hold

    def exit(self, ctx: ModelCall, token: Hold, error: BaseException | None) -> None:
        ctx.hold = None
        self.store.ledger.settle(token)


class Claimant(Layer):
    """Claims those of its limits that bind the call."""

    outside_of = ("retry",)  # inside it, one call would be admitted once for each attempt

    def __init__(self, store: EmbeddedStore, limits: Iterable[Limit]) -> None:
        self._companion = Admission(store)
        self.limits = LimitIndex(limits)

    def before(self, ctx: ModelCall) -> None:
        ctx.claims += self.limits.on_call(ctx.team, ctx.key, ctx.model)


def require_price(ctx: ModelCall) -> None:
    if ctx.price is not None:
        return
    for limit in ctx.claims:
        if limit.measure == USD and not limit.rule.shadow:
            message = f"The model `{ctx.model}` has no price, so the budget {limit.label} can't count it."
            raise Refusal(f"{message} Give it a `price` in the config.", code="model_not_priced")
