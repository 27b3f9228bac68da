"""An agent's `instructions`, which always come before any that the caller sent."""

from collections.abc import Callable
from typing import Any

from middleware.context import Turn
from middleware.layer import Layer, call_hook


class SystemPrompt(Layer):
    """Puts a text, or what a function makes of the turn, first in the instructions."""

    name = "system_prompt"

    def __init__(self, instructions: str | Callable[[Turn], Any]) -> None:
        self._instructions = instructions

    async def before(self, ctx: Turn) -> None:
        if isinstance(self._instructions, str):
            own = self._instructions
        else:
            own = await call_hook(self._instructions, ctx)
        if not isinstance(own, str):
            raise TypeError(f"a builder of instructions returned {type(own).__name__}, and not a text")
        from_caller = ctx.instructions
        ctx.instructions = own
        ctx.instruct(from_caller)
