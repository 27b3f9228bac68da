"""Another agent as a tool. It starts afresh at each call, and spends its parent's budget."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace

from middleware.agents.function_tools import tool
from middleware.context import ToolCall, Turn
from middleware.events import Event, TurnResult
from middleware.sink import Sink, Tap
from middleware.tools import Tool, ToolError

_DEFAULT_TIMEOUT = "10m"


class _Agent(Protocol):
    """What this module needs of an `Agent`, whose own module imports this one."""

    name: str


def agent_tool(name: str, description: str, find: Callable[[], _Agent], **options: Any) -> Tool:
    """Makes a tool that hands a task to the agent that `find` returns. `options` are a tool's.

    `find` is called late because the agent may not be made yet: agents can call each other.
    """

    # The model reads this docstring.
    async def delegate(task: str, call: ToolCall) -> str:
        """Hands a task to another agent.

        Args:
            task: All that it needs to know, since it sees nothing of this conversation.
        """
        agent = find()
        if call.turn is not None:
            _require_room_to_delegate(call.turn)
        assert call.run.host is not None
        result = await call.run.host.run_sub_agent(agent, task, call)
        if result.status != "completed":
            raise _unfinished(agent.name, result)
        return result.output

    options.setdefault("timeout", _DEFAULT_TIMEOUT)
    return tool(delegate, name=name, description=description or None, **options)


def _require_room_to_delegate(parent: Turn) -> None:
    if parent.run.depth_left <= 0:
        raise ToolError("Not run: sub-agents may go no deeper. Do this yourself.")
    limit = parent.overspent()
    if limit:
        raise ToolError(f"Not run: the turn has reached its limit of {limit}.")


def _unfinished(agent_name: str, result: TurnResult) -> ToolError:
    cause = result.error.message if result.error else result.stop_reason
    message = f"The agent `{agent_name}` {result.status} before it was done ({cause})."
    if result.output:
        message += f" It last said: {result.output}"
    return ToolError(message)


class SubAgentEvents(Tap):
    """Passes a sub-agent's events to its parent's sink, with its name put first in their `agent` path."""

    def __init__(self, inner: Sink, agent_name: str) -> None:
        super().__init__(inner)
        self._agent_name = agent_name

    def write(self, event: Event) -> None:
        # A turn has exactly one result. A sub-agent's reaches its parent as a tool's.
        if isinstance(event, TurnResult):
            return
        path = f"{self._agent_name}/{event.agent}".rstrip("/")
        super().write(replace(event, agent=path))
