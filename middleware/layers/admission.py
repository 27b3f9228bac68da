"""The one step that admits a call against all of its limits or none, and settles it however it ends.

Nobody lists it: a stack puts it just inside the last of the layers that bring limits.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from middleware.context import ModelCall
from middleware.errors import Refusal, StackError, Unserved
from middleware.layer import Layer, name_of
from middleware.layers.waiting import FairQueue
from middleware.limits.reservation import Reservation
from middleware.limits.rules import USD, Limit, LimitIndex
from middleware.store.base import AdmissionMode, Store, unavailable
from middleware.store.sqlite.store import EmbeddedStore

_MAX_REMEMBERED = 50_000


class LimitLayer(Layer):
    """Brings limits to its stack's admission."""

    outside_of = ("retry",)  # inside it, one call would be admitted once for each attempt
    _queue: FairQueue | None = None

    def __init__(self, store: Store, limits: Iterable[Limit]) -> None:
        self._store = store
        self.limits = LimitIndex(limits)

    @staticmethod
    def _companion(limit_layers: Sequence["LimitLayer"]) -> Layer:
        first, *others = limit_layers
        for other in others:
            if other._store is not first._store:
                raise StackError(f"`{name_of(first)}` and `{name_of(other)}` must share one store")
        return admission(first._store, limit_layers)


def admission(store: Store, limit_layers: Sequence[LimitLayer] = ()) -> Layer:
    queue = next((limit_layer._queue for limit_layer in limit_layers if limit_layer._queue), None)
    if queue is None and isinstance(store, EmbeddedStore):
        return _AtOnce(store, limit_layers)
    return _Awaited(store, limit_layers, queue)


class Claims:
    """Finds the limits on a call. Equal calls get the same tuple, under which a store keeps their plan."""

    def __init__(self, limit_layers: Sequence[LimitLayer]) -> None:
        self._indexes = [limit_layer.limits for limit_layer in dict.fromkeys(limit_layers)]
        self.on = lru_cache(maxsize=_MAX_REMEMBERED)(self._find)
        for index in self._indexes:
            index.on_change.append(self.on.cache_clear)

    def _find(self, team: str, key: str, model: str) -> tuple[Limit, ...]:
        return tuple(
            each for index in self._indexes for each in index.on_key(team, key) if each.covers(model)
        )


class _Admission(Layer):
    def __init__(self, limit_layers: Sequence[LimitLayer]) -> None:
        self.name = "_".join(["admit", *map(name_of, limit_layers)])
        self._claims_on = Claims(limit_layers).on

    def _claim(self, ctx: ModelCall) -> None:
        ctx.follow_edits()
        ctx.claims = self._claims_on(ctx.team, ctx.key, ctx.model)
        if ctx.price is None:
            refuse_unpriced(ctx)


class _AtOnce(_Admission):
    """With nothing to wait for, the hooks can be sync."""

    def __init__(self, store: EmbeddedStore, limit_layers: Sequence[LimitLayer]) -> None:
        super().__init__(limit_layers)
        self._store = store

    def enter(self, ctx: ModelCall) -> Reservation:
        store = self._store
        if not store.up and store.refuse_when_down:
            raise unavailable()
        self._claim(ctx)
        hold = ctx.hold = store.ledger.admit(ctx)
        return hold

    def exit(self, ctx: ModelCall, token: Reservation, error: BaseException | None) -> None:
        ctx.hold = None
        if error is not None and _went_nowhere(ctx, error):
            self._store.withdraw(token)
        else:
            self._store.ledger.settle(token)


class _Awaited(_Admission):
    def __init__(self, store: Store, limit_layers: Sequence[LimitLayer], queue: FairQueue | None) -> None:
        super().__init__(limit_layers)
        self._store = store
        self._queue = queue

    async def enter(self, ctx: ModelCall) -> Reservation:
        self._claim(ctx)
        if self._queue is None:
            hold = await self._store.granted(self._store.request(ctx, AdmissionMode.NOW_OR_NEVER))
        else:
            hold = await self._queue.admit(ctx)
        ctx.hold = hold
        return hold

    async def exit(self, ctx: ModelCall, token: Reservation, error: BaseException | None) -> None:
        ctx.hold = None
        if error is not None and _went_nowhere(ctx, error):
            self._store.withdraw(token)
            settled = None
        else:
            settled = self._store.settle(token)
        if self._queue is not None:
            self._queue.on_room(ctx)
        # The settlement is on its way whether or not this wait is cancelled.
        if settled is not None and isinstance(error, Exception | None):
            await settled


def _went_nowhere(ctx: ModelCall, error: BaseException) -> bool:
    return isinstance(error, Unserved) and not ctx.attempts


def refuse_unpriced(ctx: ModelCall) -> None:
    """For a call without a price: it may go on only if no budget in dollars binds it."""
    for limit in ctx.claims:
        if limit.measure == USD and not limit.rule.shadow:
            message = f"The model `{ctx.model}` has no price, so the budget {limit.label} can't count it."
            raise Refusal(f"{message} Give it a `price` in the config.", code="model_not_priced")
