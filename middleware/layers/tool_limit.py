"""Rate limits on tool calls. A tool call is counted once, before it runs, and is never anyone's spend."""

from middleware.context import ModelCall, ToolCall
from middleware.layer import Layer
from middleware.layers.rate_limit import RateLimit
from middleware.limits.lookup import LimitFinder
from middleware.store.base import AdmissionMode


class ToolLimit(Layer):
    """Applies the `tool_calls` of a `RateLimit`'s rules, with that layer's store and queue."""

    name = "rate_limit"

    def __init__(self, limit: RateLimit) -> None:
        self._finder = LimitFinder([limit.tool_limits])
        self._store = limit.store
        self._queue = limit.fair_queue

    async def before(self, ctx: ToolCall) -> None:
        if ctx.run.awaited:  # it was counted when it asked for approval
            return
        limits = self._finder.limits_on(ctx)
        if not limits:
            return
        # A store admits model calls, so one of no size stands in for the tool call.
        stand_in = ModelCall.of(
            ctx.identity, session=ctx.session, input_tokens=0, output_cap=0, claims=limits, booked=False
        )
        if self._queue is None:
            reservation = await self._store.granted(self._store.request(stand_in, AdmissionMode.NOW_OR_NEVER))
        else:
            reservation = await self._queue.admit(stand_in)
        self._store.settle_rates(reservation)
