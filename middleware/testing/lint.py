from typing import Any

from middleware.layer import Layer, Middleware, Next, name_of, overrides
from middleware.reply import Reply
from middleware.sink import Sink, Tap
from middleware.stack import Inspector


class LintError(AssertionError):
    """A layer broke the contract."""


class Lint(Inspector):
    """Holds every layer of its stack to the contract, wherever it is listed. The stack then isn't flat."""

    name = "lint"

    def inspect(self, layer: Middleware) -> Middleware:
        return _Checked(layer)


class _Checked:
    def __init__(self, layer: Middleware) -> None:
        self.layer = layer
        self.name = name_of(layer)
        self.repeats = getattr(layer, "repeats", False)
        self.may_repeat = self.repeats or (isinstance(layer, Layer) and overrides(layer, "again"))

    async def __call__(self, ctx: Any, next: Next) -> Any:
        runs, returned = 0, False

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
        if not isinstance(sink, Sink):
            return await self.layer(ctx, checked_next)
        guard = ctx.sink = _Guard(sink, self.name)
        try:
            return await self.layer(ctx, checked_next)
        finally:
            returned = guard.ended = True
            ctx.sink = sink


class _Guard(Tap):
    def __init__(self, inner: Sink, name: str) -> None:
        super().__init__(inner)
        self.name = name
        self.ended = False

    def start(self, head: Reply) -> None:
        if self._started or self.ended:
            raise LintError(f"`{self.name}`, or something inside it, started a stream that had begun")
        super().start(head)

    def write(self, event: Any) -> None:
        if self.ended:
            raise LintError(f"`{self.name}`, or something inside it, wrote after the end of the stream")
        super().write(event)

    def end(self) -> None:
        if self.ended:
            raise LintError(f"`{self.name}`, or something inside it, ended the stream twice")
        self.ended = True
        super().end()
