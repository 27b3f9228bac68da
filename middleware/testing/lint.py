"""The layer contract as a check that runs: each layer of a stack is wrapped, and named if it breaks it."""

from typing import Any

from middleware.layer import Layer, Middleware, Next, name_of, overrides
from middleware.reply import Reply
from middleware.sink import Sink, Tap
from middleware.stack import Inspector


class LintError(AssertionError):
    """Raised during a call by `Lint`. Its message names the layer that broke the contract, and says how."""


class Lint(Inspector):
    """Holds every layer of its stack to the contract, wherever it is listed.

        chain = Stack().use(Lint()).use(my_layer).run(ScriptedModel("Hello"))
        await chain(ModelCall(stream=True))

    A call raises `LintError` if a layer replaces `ctx`, calls `next` twice without `repeats` or after it has
    returned, starts or ends a stream twice, or writes after the end. The stack is not compiled flat, and so
    is slower: use it in tests.
    """

    name = "lint"

    def inspect(self, layer: Middleware) -> Middleware:
        """Return `layer` with the checks around it. The stack calls this for each of its layers."""
        return _CheckedLayer(layer)


class _CheckedLayer:
    """Runs one layer with a `next` and a sink that check how they are used."""

    def __init__(self, layer: Middleware) -> None:
        self.layer = layer
        self.name = name_of(layer)
        self.repeats = getattr(layer, "repeats", False)
        overrides_again = isinstance(layer, Layer) and overrides(layer, "again")
        self.may_repeat = self.repeats or overrides_again

    async def __call__(self, ctx: Any, next: Next) -> Any:
        runs = 0
        returned = False

        async def checked_next(passed: Any) -> Any:
            nonlocal runs
            runs += 1
            if passed is not ctx:
                raise LintError(f"`{self.name}` replaced ctx; mutate the one that it was given")
            if runs > 1 and not self.may_repeat:
                raise LintError(f"`{self.name}` called next a second time without declaring `repeats`")
            if returned:
                raise LintError(f"`{self.name}` called next after it had returned")
            return await next(ctx)

        sink = getattr(ctx, "sink", None)
        if not isinstance(sink, Sink):  # a context of the user's own may have none
            return await self.layer(ctx, checked_next)
        checked_sink = _CheckedSink(sink, self.name)
        ctx.sink = checked_sink
        try:
            return await self.layer(ctx, checked_next)
        finally:
            returned = True
            checked_sink.close()
            ctx.sink = sink


class _CheckedSink(Tap):
    """Checks the order of what leaves one layer: at most one start, then events, then at most one end."""

    def __init__(self, inner: Sink, layer_name: str) -> None:
        super().__init__(inner)
        self._layer_name = layer_name
        self._ended = False

    def close(self) -> None:
        """Allow no more output, since the layer has returned."""
        self._ended = True

    def start(self, head: Reply) -> None:
        if self._started or self._ended:
            raise self._error("started a stream that had begun")
        super().start(head)

    def write(self, event: Any) -> None:
        if self._ended:
            raise self._error("wrote after the end of the stream")
        super().write(event)

    def end(self) -> None:
        if self._ended:
            raise self._error("ended the stream twice")
        self._ended = True
        super().end()

    def _error(self, mistake: str) -> LintError:
        return LintError(f"`{self._layer_name}`, or something inside it, {mistake}")
