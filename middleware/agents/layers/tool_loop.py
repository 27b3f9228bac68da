"""The loop of a turn. The layers outside it run once for the turn, and those inside once for each step."""

from middleware.agents.history import view_of
from middleware.agents.layers.recording import record_input, record_note
from middleware.context import Step, Turn
from middleware.errors import UpstreamError
from middleware.events import TurnResult
from middleware.layer import Layer, Next
from middleware.messages import plain
from middleware.tools import Pause


class ToolLoop(Layer):
    """Runs its inside, which is one step, until the model calls no tool or a layer ends the turn."""

    name = "tool_loop"
    repeats = True

    async def __call__(self, ctx: Turn, next: Next) -> TurnResult:
        transcript = ctx.run.transcript
        if not ctx.run.begun:
            record_input(ctx)
        # A turn that is taken up again first finishes the step that it was in, without the model.
        ctx.run.replaying = transcript.messages[-1].role != "user"
        while True:
            if not ctx.run.replaying:
                record_note(ctx)
            ctx.step = transcript.steps if ctx.run.replaying else transcript.steps + 1
            ctx.messages = view_of(transcript)
            ctx.run.view = tuple(ctx.messages)
            try:
                step: Step = await next(ctx)
            except Pause as pause:  # the reply itself waits for approval
                return ctx.result("paused", pause.pending.kind, (pause.pending,))
            except UpstreamError:
                if not ctx.run.repeats_step:
                    raise
                ctx.run.repeats_step = False
                continue
            ctx.run.replaying = False
            result = _result_after(ctx, step)
            if result is not None:
                return result


def _result_after(ctx: Turn, step: Step) -> TurnResult | None:
    """Returns the turn's result if this step was its last."""
    if step.pending:
        return ctx.result("paused", step.pending[0].kind, step.pending)
    if step.stop_reason:
        return ctx.result("stopped", plain(str(step.stop_reason)))  # a hook may have set it to anything
    if not step.final:
        return None
    if step.message.finish:  # the reply was cut off, or the model refused
        return ctx.result("stopped", step.message.finish)
    return ctx.result("completed", "end_turn")
