"""A tool: what the model is told of it, how it is run, and within which bounds."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import msgspec

from middleware.errors import UpstreamError
from middleware.events import Pending
from middleware.reply import Answer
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

    def __init__(self, pending: Pending, point: str = "", reason: str = "") -> None:
        """`point` and `reason` are an approval's."""
        self.pending, self.point, self.reason = pending, point, reason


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
        self.listing: Mapping[str, Any] = {}
        """What its MCP server says of it, if it has one."""

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


@runtime_checkable
class ToolSource(Protocol):
    def tools(self) -> Mapping[str, Tool]:
        """The same object for as long as nothing has changed."""


def text_of_result(result: Any) -> str:
    if isinstance(result, str | Answer):
        return result if isinstance(result, str) else result.text
    try:
        return (
            result.decode()
            if isinstance(result, bytes)
            else msgspec.json.encode(result, enc_hook=_plain).decode()
        )
    except (TypeError, ValueError, OverflowError, RecursionError):
        return repr(result)


def is_content(call: "ToolCall", result: Any) -> bool:
    """Whether it is an MCP server's result in its own form, as a call from outside gets it."""
    from_a_server = (
        call.turn is None and (tool := call.run.tools.get(call.tool)) is not None and bool(tool.listing)
    )
    return from_a_server and isinstance(result, dict) and isinstance(result.get("content"), list)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
