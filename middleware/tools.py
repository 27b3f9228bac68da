"""A tool: what the model is told of it, how it is run, within which bounds, and how a call of it fails.

One `Tool` serves every turn and every caller, so it holds nothing about any one call.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import msgspec

from middleware.errors import UpstreamError
from middleware.events import Pending
from middleware.fair_slots import FairSlots
from middleware.layer import Next
from middleware.reply import Answer
from middleware.units import parse_positive_count, parse_positive_duration

is_tool_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
"""Matches the names that all providers take."""
DEFAULT_CONCURRENCY = 4_096


class ToolError(UpstreamError):
    """Raise it in a tool to give the model this message as an error result. It is never retried.

    The turn goes on, so say what the model can do next: `ToolError("No such order. Ask for its id.")`.
    """

    def __init__(self, message: object) -> None:
        super().__init__(str(message) or "The tool failed.", retryable=False)


class NotRun(ToolError):
    """The tool is unknown, or the arguments don't fit it."""


class Unanswered(UpstreamError):
    """The call may have been received, and its outcome is unknown."""


class Pause(Exception):
    """Raised where a call can't have its result until a person has answered or decided.

    For an approval, `point` is where the call waits and `reason` is why.
    """

    def __init__(self, pending: Pending, point: str = "", reason: str = "") -> None:
        self.pending = pending
        self.point = point
        self.reason = reason


class SlowCheck(ABC):
    """A tool's `check` that is written in Python, and can be pickled to check large arguments elsewhere."""

    cost_per_byte = 16
    """As `offload` counts."""

    @abstractmethod
    def __call__(self, arguments: dict[str, Any]) -> None:
        """Raises `ValueError` for arguments that don't fit."""


class Tool:
    """Something that a model can call. To make one of a Python function, use `middleware.agents.tool`.

    Args:
        name: What the model calls it.
        description: What the model is told that it does.
        parameters: The JSON Schema of its arguments.
        run: The async terminal of a call. It is given the `ToolCall`, and returns the result.
        check: Raises a `ValueError` for arguments that break the schema.
        idempotent: Whether a call may safely run twice.
        cacheable: Whether a cache may answer a call.
        timeout: How long one run may take.
        concurrency: How many calls may run at once. The others wait, and teams take turns.
        max_output: How many characters of a result the model is shown.
    """

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        run: Next,
        check: Callable[[dict[str, Any]], object],
        *,
        idempotent: bool = False,
        cacheable: bool = False,
        timeout: str | float = "60s",
        concurrency: int = DEFAULT_CONCURRENCY,
        max_output: int = 50_000,
        listing: Mapping[str, Any] | None = None,
    ) -> None:
        if not is_tool_name(name):
            raise ValueError("a tool's name is up to 64 ASCII letters, digits, _ and -")
        self.name = name
        self.description = description
        self.parameters = dict(parameters)
        self.run = run
        self.check = check
        self.idempotent = idempotent
        self.cacheable = cacheable
        self.timeout = parse_positive_duration(timeout)
        self.slots = FairSlots(parse_positive_count(concurrency))
        self.max_output = parse_positive_count(max_output)
        self.listing: Mapping[str, Any] = listing or {}
        """What the tool's MCP server lists for it, if it comes from one."""
        self.size = len(name) + len(description) + len(msgspec.json.encode(self.parameters))
        """Roughly how many bytes the tool adds to a prompt."""
        self.encodings: dict[str, bytes] = {}
        """A cache of the tool's definition as JSON, by dialect."""

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


@runtime_checkable
class ToolSource(Protocol):
    """A set of tools that can change, such as an MCP server's."""

    def tools(self) -> Mapping[str, Tool]:
        """Returns the tools by name: the same object for as long as nothing has changed."""


def text_of_result(result: Any) -> str:
    """Returns what a tool returned as text: a text as it is, data as JSON, and the rest as its `repr`."""
    if isinstance(result, str):
        return result
    if isinstance(result, Answer):
        return result.text
    try:
        if isinstance(result, bytes):
            return result.decode()
        return msgspec.json.encode(result, enc_hook=_encode_other_type).decode()
    except (TypeError, ValueError, OverflowError, RecursionError):
        return repr(result)


def _encode_other_type(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # a pydantic model
        return value.model_dump(mode="json")
    return str(value)
