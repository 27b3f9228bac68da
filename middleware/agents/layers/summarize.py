from msgspec.structs import replace

from middleware.agents.layers.compaction import view_of, written_out
from middleware.context import BYTES_PER_TOKEN, Turn
from middleware.events import TurnResult
from middleware.layer import Layer

_INSTRUCTIONS = (
    "An agent was given a task, and this is its work. Tell the one who set the task the outcome "
    "and the facts that it rests on, and anything that failed. Be brief."
)
_LONGEST_RESULT = 2_000
_USUAL_WINDOW = 100_000


class Summarize(Layer):
    """As a sub-agent, gives its parent a summary of its work in place of its last reply."""

    name = "summarize"

    def __init__(self, *, model: str = "", instructions: str = _INSTRUCTIONS) -> None:
        self._model = model
        self._instructions = instructions

    async def after(self, ctx: Turn, result: TurnResult) -> TurnResult:
        if ctx.parent is None or ctx.parent.overspent():
            return result
        model = self._model or ctx.model
        half = (ctx.run.host.window(model) or _USUAL_WINDOW) * BYTES_PER_TOKEN // 4
        work = "\n".join(
            line for each in view_of(ctx.run.transcript) for line in written_out(each, _LONGEST_RESULT)
        )
        if len(work) > 2 * half:
            work = f"{work[:half]}\n[Cut to save room.]\n{work[-half:]}"
        return replace(result, output=await ctx.retell(self._instructions, work, model) or result.output)
