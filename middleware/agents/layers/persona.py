from collections.abc import Sequence

from middleware.context import Turn
from middleware.layer import Layer
from middleware.tools import Tool, ToolSource


class Persona(Layer):
    """Gives the turn an agent's voice, and the only tools that it may use."""

    name = "persona"

    def __init__(
        self, tools: Sequence[Tool | ToolSource], *, tone: str = "", examples: Sequence[str] = ()
    ) -> None:
        self._fixed = {each.name: each for each in tools if isinstance(each, Tool)}
        self._sources = [each for each in tools if not isinstance(each, Tool)]
        if len(self._fixed) + len(self._sources) < len(tools):
            raise ValueError("two of its tools have the same name")
        lines = [f"Your tone: {tone}"] if tone else []
        if examples:
            listed = [examples] if isinstance(examples, str) else examples
            lines += ["Examples of your voice:", *(f"- {example}" for example in listed)]
        self._voice = "\n".join(lines)

    def before(self, ctx: Turn) -> None:
        ctx.instruct(self._voice)
        ctx.tools = dict(self._fixed)
        for source in self._sources:
            ctx.tools.update(source.tools())
