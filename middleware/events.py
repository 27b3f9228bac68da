"""What a turn streams, and how it ends. `agent` is empty, or for a sub-agent its path, as in `a/b`."""

from typing import Any, Literal

from msgspec import Struct

from middleware.usage import NANO, Usage

Status = Literal["completed", "paused", "stopped", "blocked", "cancelled", "failed"]


class Spent(Struct, frozen=True, gc=False):
    """By a turn so far: its steps, its summaries and its sub-agents."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    usd: float = 0

    @property
    def tokens(self) -> int:
        """As limits count them."""
        return self.input_tokens + self.cache_write_tokens + self.output_tokens

    def plus(self, usage: Usage, cost: int) -> "Spent":
        return Spent(
            self.requests + 1,
            self.input_tokens + usage.input_tokens,
            self.output_tokens + usage.output_tokens,
            self.cache_read_tokens + usage.cache_read_tokens,
            self.cache_write_tokens + usage.cache_write_tokens,
            (round(self.usd * NANO) + cost) / NANO,
        )


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    agent: str = ""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class StepEvent(Event, frozen=True, tag="step"):
    step: int
    session: str


class TextEvent(Event, frozen=True, tag="text"):
    text: str


class ReasoningEvent(Event, frozen=True, tag="reasoning"):
    text: str


class UsageEvent(Event, frozen=True, tag="usage"):
    usage: Spent


class ToolCallEvent(Event, frozen=True, tag="tool_call"):
    id: str
    tool: str
    arguments: Any


class ToolResultEvent(Event, frozen=True, tag="tool_result"):
    id: str
    tool: str
    content: str
    is_error: bool


class Pending(Struct, frozen=True):
    id: str
    kind: Literal["question", "approval"]
    tool: str
    arguments: dict[str, Any]


class TurnError(Struct, frozen=True, omit_defaults=True):
    code: str
    message: str
    limit: str | None = None
    retry_after: float | None = None


class TurnResult(Event, frozen=True, tag="result"):
    session: str
    status: Status
    output: str
    stop_reason: str
    usage: Spent
    pending: tuple[Pending, ...]
    error: TurnError | None = None
