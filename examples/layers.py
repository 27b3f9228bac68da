"""Two layers of a user's own. `scallion.yaml`, beside this file, puts them in a stack."""

import time

from middleware import Layer, ModelCall

CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


async def timed(ctx, next):
    """Function middleware: says in a header how long an unstreamed call took."""
    began = time.monotonic()
    reply = await next(ctx)
    if not ctx.stream:
        reply.headers["x-took-ms"] = f"{(time.monotonic() - began) * 1000:.0f}"
    return reply


class CapOutput(Layer):
    """A hook layer: lowers a caller's output cap. It goes outside the limits, so that they reserve less."""

    outside_of = ("rate_limit", "budget")

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def before(self, ctx: ModelCall) -> None:
        for field in CAP_FIELDS:
            if ctx.request.get(field, 0) > self.tokens:
                ctx.request = ctx.request.replace(**{field: self.tokens})
