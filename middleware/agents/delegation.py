"""Another agent as a tool. It starts afresh at each call, and spends its parent's budget."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from middleware.agents.function_tools import tool
from middleware.context import ToolCall
from middleware.events import Event, TurnResult
from middleware.sink import Sink, Tap
from middleware.tools import Tool, ToolError


def agent_tool(name: str, description: str, find: Callable[[], Any], **options: Any) -> Tool:
    """`find` gives the agent, which may not be made yet: agents can call each other."""

    async def delegate(task: str, call: ToolCall) -> str:
        """Hands a task to another agent.

        Args:
            task: All that it needs to know, since it sees nothing of this conversation.
        """
        parent, agent = call.turn, find()
        if parent is None:
            result: TurnResult = await call.run.host.run_for(call, agent, task)
        elif parent.run.depth_left <= 0:
            raise ToolError("Not run: sub-agents may go no deeper. Do this yourself.")
        elif reason := parent.overspent():
            raise ToolError(f"Not run: the turn has reached its limit of {reason}.")
        else:
            result = await parent.run.host.delegate(agent, task, parent, _Prefixed(parent.sink, agent.name))
        if result.status == "completed":
            return result.output
        cause = result.error.message if result.error else result.stop_reason
        said = f" It last said: {result.output}" if result.output else ""
        raise ToolError(f"The agent `{agent.name}` {result.status} before it was done ({cause}).{said}")

    return tool(delegate, **{"name": name, "description": description or None, "timeout": "10m", **options})


class _Prefixed(Tap):
    def __init__(self, inner: Sink, name: str) -> None:
        super().__init__(inner)
        self._name = name

    def write(self, event: Event) -> None:
        # A turn has exactly one result; a sub-agent's reaches its parent as a tool's.
        if not isinstance(event, TurnResult):
            super().write(replace(event, agent=f"{self._name}/{event.agent}".rstrip("/")))
