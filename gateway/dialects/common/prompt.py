"""`Prompt`: a request in no dialect. A `RequestReader` makes one, and a `RequestWriter` takes one.

Its messages are those of `middleware.messages`, which sessions store, so a client's history and a hosted
agent's are written by the same code.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.dialects.common.json_values import PARAGRAPH, Json
from gateway.dialects.common.toolset import Toolset
from middleware.messages import Document, Message


class SystemMessage(NamedTuple):
    """A system or developer message. It has at least one text, and none is empty."""

    texts: tuple[str, ...]
    cache_marks: tuple[Json | None, ...] = ()
    """The client's `cache_control` for each text. It is empty if none has one."""

    @property
    def text(self) -> str:
        return PARAGRAPH.join(self.texts)


class Hint(NamedTuple):
    """A setting that can be left out without changing what a request means."""

    given_as: str
    """The client's name for it."""
    value: Any


@dataclass(kw_only=True)
class Prompt:
    """What a request asks for. A reader fills it in as it reads."""

    system: list[SystemMessage] = field(default_factory=list)
    """The system messages that come before all others."""
    history: list[Message | SystemMessage] = field(default_factory=list)
    """The other messages, in their order. A later system message stands where the client put it."""
    from_session: bool = False
    """Whether it is a hosted agent's, whose messages are sent as they are: see `encode_messages`."""
    allows_prefill: bool = False
    """Whether a last message of the assistant's is the start of the reply, for the model to continue."""

    tools: Toolset = field(default_factory=Toolset)
    tool_choice: str = ""
    """`auto`, `none` or `required`."""
    forced_tool: str = ""
    """The one tool that is required."""
    parallel_calls: bool | None = None

    output_format: Json | None = None
    """In the shape of Responses' `text.format`."""
    effort: str = ""
    shows_reasoning: bool = False
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    stop_given_as: str = "stop"
    hints: dict[str, Hint] = field(default_factory=dict)
    """By chat's name for each. Those that the writer doesn't take are dropped."""

    cache_mark: Json | None = None
    """The client's `cache_control` at the top of the request.

    If it has one anywhere, `hints` has `cache_control`, for a writer that sends the marks to take.
    """
    tool_cache_marks: dict[str, Json] = field(default_factory=dict)
    """The client's `cache_control` on tools, by the names that the model sees."""


def system_text(messages: list[SystemMessage]) -> str:
    """Joins system messages, for a dialect that takes one text."""
    return PARAGRAPH.join([message.text for message in messages])


def left_out(what: str) -> str:
    """Returns the line that stands for something that can't be sent, so that the model knows of the gap."""
    return f"[Left out, since this model can't be given it: {what}.]"


def document_left_out(document: Document) -> str:
    """Returns the line that stands for a document."""
    details = ", ".join(filter(None, (document.name, document.media_type, document.url)))
    return left_out(f"a file ({details})" if details else "a file")
