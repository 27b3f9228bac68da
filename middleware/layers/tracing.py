"""Logs one line for each model call. The line never holds any text of the request or the reply."""

import logging

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.context import ModelCall
from middleware.layer import Layer
from middleware.layers.metrics import status_and_outcome
from middleware.usage import Usage

_NANOSECONDS_PER_MILLISECOND = 1e6

log = logging.getLogger("scallion.trace")

_Token = tuple[int, Usage]
"""When the call began, and the usage that it came with. It is a plain tuple for speed."""


class Tracing(Layer):
    """Logs the caller, outcome, time and tokens of each model call, and none of its text.

    The lines go to the logger `scallion.trace`, at the level `INFO`. Inside `Retry`, each attempt gets one.

        logging.basicConfig(level=logging.INFO)
        chain = Stack().use(Tracing()).run(call_model)

    Args:
        clock: The source of time, for tests.
    """

    name = "tracing"

    def __init__(self, *, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock

    def enter(self, ctx: ModelCall) -> _Token:
        return self._clock.now(), ctx.usage

    def exit(self, ctx: ModelCall, token: _Token, error: BaseException | None) -> None:
        began_at, earlier_usage = token
        usage = ctx.usage - earlier_usage
        _, outcome = status_and_outcome(ctx, error)
        milliseconds = (self._clock.now() - began_at) / _NANOSECONDS_PER_MILLISECOND
        log.info(
            "model call %s team=%r session=%r model=%r outcome=%s ms=%.1f "
            "input_tokens=%d output_tokens=%d cache_read_tokens=%d cache_write_tokens=%d",
            ctx.request_id,
            ctx.team,
            ctx.session,
            ctx.model,
            outcome,
            milliseconds,
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
        )
