import secrets

from middleware.agents.layers.compaction import view_of
from middleware.agents.layers.tool_dispatch import close_open_calls
from middleware.context import Step, Turn
from middleware.events import TurnResult
from middleware.layer import Layer, Next
from middleware.messages import Message, Text, plain
from middleware.tools import Pause
from middleware.transcript import Began


class ToolLoop(Layer):
    """Runs its inside, which is one step, until the model calls no tool or a layer ends the turn."""

    name = "tool_loop"
    repeats = True

    async def __call__(self, ctx: Turn, next: Next) -> TurnResult:
        transcript = ctx.run.transcript
        if not ctx.run.begun:
            begin(ctx)
        # A turn that is taken up again first finishes the step that it was in, without the model.
        ctx.run.replaying = transcript.messages[-1].role != "user"
        while True:
            ctx.step, ctx.messages = transcript.steps + (not ctx.run.replaying), view_of(transcript)
            ctx.run.view = tuple(ctx.messages)
            try:
                step: Step = await next(ctx)
            except Pause as pause:  # for the reply itself
                return ctx.result("paused", pause.pending.kind, (pause.pending,))
            ctx.run.replaying = False
            if step.pending:
                return ctx.result("paused", step.pending[0].kind, step.pending)
            if step.stop_reason:
                return ctx.result("stopped", plain(str(step.stop_reason)))
            if step.final:
                finish = step.message.finish
                return ctx.result("stopped" if finish else "completed", finish or "end_turn")


def begin(ctx: Turn) -> None:
    close_open_calls(ctx, "the user wrote again", announce=False)
    message = Message("user", (*([Text(plain(ctx.input))] if ctx.input else ()), *ctx.run.attachments))
    ctx.run.transcript.add(Began(secrets.token_hex(12), message))
    ctx.run.begun = True
