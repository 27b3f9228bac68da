from middleware.agents.function_tools import tool
from middleware.context import ToolCall, Turn
from middleware.events import Pending
from middleware.layer import Layer
from middleware.tools import Pause


class Question(Layer):
    """Lets the model ask the user. The turn pauses as stored data, so it needs a session of its own."""

    name = "question"

    def __init__(self) -> None:
        self._tool = tool(ask_user, idempotent=True)

    def before(self, ctx: Turn) -> None:
        if ctx.can_pause:
            ctx.tools[self._tool.name] = self._tool


async def ask_user(question: str, call: ToolCall, options: tuple[str, ...] = ()) -> str:
    """Asks the user something that you can't go on without, and waits for the answer.

    Args:
        options: Likely answers, if there are only a few.
    """
    assert call.turn is not None
    if (answer := call.turn.run.answers.get(call.idempotency_key)) is None:
        raise Pause(Pending(call.idempotency_key, "question", call.tool, call.arguments))
    return answer
