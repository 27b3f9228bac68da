from middleware.context import ModelCall
from middleware.reply import Answer, Reply
from middleware.usage import Usage

_USAGE = Usage(input_tokens=10, output_tokens=20)


class ScriptedModel:
    """A terminal that takes one step for each call: it says a text or raises an error. The last repeats."""

    def __init__(self, *steps: str | Exception, usage: Usage = _USAGE) -> None:
        self._steps = steps or ("ok",)
        self._usage = usage
        self.calls = 0

    async def __call__(self, ctx: ModelCall) -> Answer:
        step = self._steps[min(self.calls, len(self._steps) - 1)]
        self.calls += 1
        if isinstance(step, Exception):
            raise step
        ctx.charge(self._usage)
        if ctx.stream:
            ctx.sink.start(Reply())
            for word in step.split():
                ctx.sink.write(word)
            ctx.sink.end()
        return Answer(step)
