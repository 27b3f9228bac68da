"""Refuses a large turn whose model call is certain to be refused, before it is scanned or made a request."""

from collections.abc import Mapping

from middleware.context import ModelCall, Turn
from middleware.layer import Layer
from middleware.layers.early_refusal import EarlyRefusal
from middleware.offload import SMALL


class LimitCheck(Layer):
    """`early_refusals` are by team. A small turn is left to its model call, which costs no more."""

    name = "limit_check"

    def __init__(self, early_refusals: Mapping[str, EarlyRefusal]) -> None:
        self._early_refusals = early_refusals

    async def before(self, ctx: Turn) -> None:
        early_refusal = self._early_refusals.get(ctx.team)
        size = len(ctx.input) + ctx.run.transcript.replayed_bytes
        if early_refusal is None or size <= SMALL or ctx.run.resumed:
            return
        call = ModelCall.of(ctx.identity, session=ctx.session, model=ctx.model)
        refusal = await early_refusal.refusal_of_unread(call, size)
        if refusal is not None:
            try:
                raise refusal
            finally:
                del refusal  # its traceback refers to this frame
