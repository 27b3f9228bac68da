"""A terminal for tests, which stands in for a model and does no I/O."""

from middleware.context import ModelCall
from middleware.reply import Answer, Reply
from middleware.usage import Usage

_DEFAULT_USAGE = Usage(input_tokens=10, output_tokens=20)


class ScriptedModel:
    """A terminal that takes one step of its script for each call. The last step repeats.

        model = ScriptedModel(UpstreamError("Down."), "Hello there")
        chain = Stack().use(Retry(clock=FakeClock())).run(model)
        assert await chain(ModelCall()) == Answer("Hello there")
        assert model.calls == 2

    Args:
        steps: Texts to say and errors to raise. With none, it says `ok`.
        usage: What each text is charged. An error is charged nothing.

    Attributes:
        calls: The number of calls so far.
    """

    def __init__(self, *steps: str | Exception, usage: Usage = _DEFAULT_USAGE) -> None:
        self._steps = steps or ("ok",)
        self._usage = usage
        self.calls = 0

    async def __call__(self, ctx: ModelCall) -> Answer:
        """Raise the next step, or return it as an `Answer`. If `ctx.stream`, each word is an event too."""
        last_step = len(self._steps) - 1
        step = self._steps[min(self.calls, last_step)]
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
