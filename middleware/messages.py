"""A conversation in no provider's format. These are stored in sessions, so they are a stored format.

What a provider sent beyond the neutral fields is kept in `extra` or `source`. It goes back only in the
dialect that it came in, which is how signed reasoning survives from one step to the next.
"""

from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct

from middleware.request import without_surrogates

IMAGE_TOKENS = 1_600
_MAX_DEPTH = 100
"""Of a call's arguments, which are later encoded, copied and validated by recursion."""


class _Part(Struct, frozen=True, omit_defaults=True):
    pass


class Text(_Part, frozen=True, tag="text"):
    text: str
    extra: dict[str, Any] | None = None


class Image(_Part, frozen=True, tag="image"):
    url: str
    """It may be a `data:` URL."""
    detail: str = ""


class Reasoning(_Part, frozen=True, tag="reasoning"):
    text: str
    source: dict[str, Any]


class ToolUse(_Part, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: str
    """As the model wrote them, which may not be JSON."""
    extra: dict[str, Any] | None = None

    def parsed(self) -> dict[str, Any] | None:
        """None unless they are one JSON object."""
        try:
            data = without_surrogates(self.arguments.encode()) if "\\u" in self.arguments else self.arguments
            arguments = msgspec.json.decode(data.strip() or "{}", type=dict[str, Any])
        except (ValueError, RecursionError):
            return None
        return None if len(data) > _MAX_DEPTH and _too_deep(arguments) else arguments


class ToolResult(_Part, frozen=True, tag="tool_result"):
    id: str
    content: str
    is_error: bool = False

    @property
    def marked(self) -> str:
        """For a dialect that has no flag for an error."""
        return f"Error: {self.content}" if self.is_error else self.content


class Opaque(_Part, frozen=True, tag="opaque"):
    source: dict[str, Any]


Part = Text | Image | Reasoning | ToolUse | ToolResult | Opaque


class Message(Struct, frozen=True, omit_defaults=True, dict=True):
    """A `tool` message has the results of all the calls of the message before it, in their order."""

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...] = ()
    dialect: str = ""
    finish: Literal["", "max_tokens", "refusal", "unfinished"] = ""
    """Why a model's reply ended, unless it was just done. It is `unfinished` if it asks to go on."""

    @classmethod
    def user(cls, text: str) -> "Message":
        return cls("user", (Text(text),))

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def calls(self) -> list[ToolUse]:
        return [part for part in self.parts if type(part) is ToolUse]

    @cached_property
    def size(self) -> int:
        """Roughly, in bytes of text."""
        size = 16
        for part in self.parts:
            if isinstance(part, Text | Reasoning):
                size += len(part.text.encode())
            elif isinstance(part, Image):
                size += 4 * IMAGE_TOKENS
            else:
                size += len(msgspec.json.encode(part))
        return size

    @cached_property
    def encodings(self) -> dict[str, bytes]:
        """By dialect, so that a step encodes only what is new."""
        return {}


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        inner = (each for outer in level for each in (outer.values() if type(outer) is dict else outer))
        if not (level := [each for each in inner if type(each) in (dict, list)]):
            return False
    return True


def plain(text: str) -> str:
    """Without the lone surrogates that no encoder takes."""
    return text if type(text) is str and text.isascii() else text.encode(errors="replace").decode()
