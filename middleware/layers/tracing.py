import logging

from middleware.clock import SYSTEM_CLOCK, Clock
from middleware.context import ModelCall
from middleware.layer import Layer
from middleware.layers.metrics import verdict
from middleware.usage import Usage

log = logging.getLogger("scallion.trace")


class Tracing(Layer):
    """Logs the time and the tokens of each model call, and none of its text."""

    name = "tracing"

    def __init__(self, *, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock

    def enter(self, ctx: ModelCall) -> tuple[int, Usage]:
        return self._clock.now(), ctx.usage

    def exit(self, ctx: ModelCall, token: tuple[int, Usage], error: BaseException | None) -> None:
        usage = ctx.usage - token[1]
        log.info(
            "model call %s team=%r session=%r model=%r outcome=%s ms=%.1f "
            "input_tokens=%d output_tokens=%d cache_read_tokens=%d cache_write_tokens=%d",
            *(ctx.request_id, ctx.team, ctx.session, ctx.model, verdict(ctx, error)[1]),
            (self._clock.now() - token[0]) / 1e6,
            *(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens),
        )
