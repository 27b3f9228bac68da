from middleware.context import ModelCall, ToolCall
from middleware.layer import Layer
from middleware.layers.rate_limit import RateLimit
from middleware.store.base import AdmissionMode


class ToolLimit(Layer):
    """Applies the `tool_calls` of a `RateLimit`'s rules."""

    name = "rate_limit"

    def __init__(self, limit: RateLimit) -> None:
        self._limits = limit.tool_limits
        self._store = limit._store
        self._queue = limit._queue

    async def before(self, ctx: ToolCall) -> None:
        if ctx.run.awaited:  # it was counted when it asked for approval
            return
        if claims := tuple(each for each in self._limits.on_key(ctx.team, ctx.key) if each.covers(ctx.model)):
            # The ledger admits model calls, so this stands in as one of no size.
            call = ModelCall(
                team=ctx.team,
                key=ctx.key,
                session=ctx.session,
                input_tokens=0,
                output_cap=0,
                claims=claims,
                booked=False,
            )
            if self._queue is None:
                hold = await self._store.granted(self._store.request(call, AdmissionMode.NOW_OR_NEVER))
            else:
                hold = await self._queue.admit(call)
            self._store.let_go(hold)
