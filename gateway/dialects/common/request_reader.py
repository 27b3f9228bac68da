"""`RequestReader`: reads a dialect's request into a `Prompt`, for translation and for `agent/NAME`.

A reader keeps the messages as the client gave them, and reports to its `Losses` all that it leaves out.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal

from gateway.dialects.common import reasoning_envelope
from gateway.dialects.common.json_values import PARAGRAPH, Json, require_text
from gateway.dialects.common.losses import Losses
from gateway.dialects.common.prompt import Hint, Prompt, SystemMessage
from gateway.dialects.common.request_writer import RequestWriter
from middleware import Request
from middleware.messages import Image, Message, Part, Reasoning, Text, ToolResult

Role = Literal["user", "assistant", "tool"]
NOT_DIALOGUE = ("tool_use", "tool_result", "thinking", "redacted_thinking", "refusal")
"""The types of content that `dialogue_only` skips. Some chat servers use Messages' types too."""


class RequestReader(ABC):
    """Reads one request.

    Reasoning in the history is kept only if it came from the dialect of `destination`, the writer that
    the prompt is for. With `dialogue_only`, tool calls, their results and reasoning are not even looked at.
    """

    def __init__(
        self, losses: Losses, *, destination: type[RequestWriter] | None = None, dialogue_only: bool = False
    ) -> None:
        self._losses = losses
        self._destination = destination
        self._dialect_of_reasoning = destination.dialect if destination else ""
        self._dialogue_only = dialogue_only
        self._prompt = Prompt()

    @abstractmethod
    def read(self, body: Json) -> Prompt:
        """Raises one of `SHAPE_ERRORS` for a body of another shape, and whatever its `Losses` raises."""

    @staticmethod
    @abstractmethod
    def end_user(request: Request) -> str:
        """Returns the end user that a request claims to be for, if any."""

    def _add_hint(self, name: str, value: Any, given_as: str = "") -> None:
        if value is not None:
            self._prompt.hints[name] = Hint(given_as or name, value)

    def _add_system(self, texts: Iterable[str]) -> None:
        message = SystemMessage(tuple(map(require_text, filter(None, texts))))
        if not message.texts:
            return
        if self._prompt.history:
            self._prompt.history.append(message)
        else:
            self._prompt.system.append(message)

    def _add_message(self, role: Role, parts: list[Part]) -> None:
        if parts:
            self._prompt.history.append(Message(role, tuple(parts), self._dialect_of_reasoning))

    def _reasoning(self, text: str, envelope: Any, given_as: str) -> list[Part]:
        """Returns the reasoning as its provider gave it, or drops it if it is going elsewhere."""
        signature = reasoning_envelope.unwrap(envelope)
        if signature is not None and self._destination is not None:
            source = self._destination.restore_reasoning(signature, text)
            if source is not None:
                return [Reasoning(text, source)]
        self._losses.drop(given_as)
        return []

    def _refuse_fields(self, item: Json, names: Iterable[str]) -> None:
        for name in names:
            if item.get(name):
                self._losses.refuse(name)

    def _refuse_role(self, role: Any) -> None:
        self._losses.refuse(role, "a message with the role ")


def tool_result(call_id: Any, content: list[Part], is_error: bool = False) -> list[Part]:
    """Returns a result with the texts of `content`, followed by its images."""
    text = PARAGRAPH.join([part.text for part in content if isinstance(part, Text)])
    images = [part for part in content if isinstance(part, Image)]
    return [ToolResult(require_text(call_id), text, is_error), *images]
