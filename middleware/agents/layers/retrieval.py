"""An agent's `retrieval`. What a retriever finds is bounded, and is shown to the model as data."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from middleware.context import Passage, Turn
from middleware.layer import Layer, call_hook
from middleware.messages import plain

MAX_CHARACTERS = 100_000
"""How much of a turn's passages is used, in all."""


class Retrieval(Layer):
    """Puts what `retriever(ctx)` finds, as texts or `Passage`s, in `ctx.retrieved` and the turn's note.

    A turn that is taken up again keeps the passages that it had.
    """

    name = "retrieval"
    provides = ("retrieved",)

    def __init__(self, retriever: Callable[[Turn], Any]) -> None:
        self._retriever = retriever

    async def before(self, ctx: Turn) -> None:
        if ctx.run.begun:
            ctx.retrieved = [each for note in ctx.run.transcript.turn_notes() for each in note.passages]
            if ctx.retrieved:
                return
        found = await call_hook(self._retriever, ctx)
        if not found:
            found = []
        elif isinstance(found, str):
            found = [found]
        ctx.retrieved = _bounded_passages(found)
        ctx.run.note = replace(ctx.run.note, passages=tuple(ctx.retrieved))


def _bounded_passages(found: Iterable[Passage | str]) -> list[Passage]:
    passages = []
    room = MAX_CHARACTERS
    for item in found:
        passage = Passage(item) if isinstance(item, str) else item
        if room > 0:
            passages.append(Passage(plain(passage.text[:room]), plain(passage.source)))
            room -= len(passage.text)
    return passages
