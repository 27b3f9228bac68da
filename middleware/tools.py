"""A tool: what the model is told of it, how it is run, and within which bounds."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import msgspec

from middleware.errors import UpstreamError
from middleware.units import parse_positive_count, parse_positive_duration

if TYPE_CHECKING:
    from middleware.context import ToolCall

is_tool_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
"""What all the providers take."""
DEFAULT_CONCURRENCY = 4_096


class ToolError(UpstreamError):
    """Raise it in a tool to give the model this message as an error result. It is never retried."""

    def __init__(self, message: object) -> None:
        super().__init__(str(message) or "The tool failed.", retryable=False)


class NotRun(ToolError):
    """The tool is unknown, or the arguments don't fit it."""


class Unanswered(UpstreamError):
    """The call may have been received, and its outcome is unknown."""


class Pause(Exception):
    """The call can't have its result until a person has spoken."""

    def __init__(self, kind: Literal["question", "approval"]) -> None:
        self.kind = kind


class Tool:
    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        run: Callable[["ToolCall"], Awaitable[Any]],
        check: Callable[[dict[str, Any]], object],
        *,
        idempotent: bool = False,
        cacheable: bool = False,
        timeout: str | float = "60s",
        concurrency: int = DEFAULT_CONCURRENCY,
        max_output: int = 50_000,
    ) -> None:
        """`check` raises a `ValueError` for arguments that break the schema."""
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
        self.slots = asyncio.Semaphore(parse_positive_count(concurrency))
        self.max_output = parse_positive_count(max_output)
        self.size = len(name) + len(description) + len(msgspec.json.encode(self.parameters))
        self.encodings: dict[str, bytes] = {}
        """Its description, by dialect."""

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


@runtime_checkable
class ToolSource(Protocol):
    def tools(self) -> Mapping[str, Tool]:
        """The same object for as long as nothing has changed."""
