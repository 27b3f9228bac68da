"""`ReplyReader`: reads a dialect's reply into a `ModelReply`, for translation and for hosted agents.

It alone decides how a reply ended. One that failed, or whose stream stopped short, raises `Unreadable`;
one that was cut off or refused has a `finish` that says so. Neither passes for a normal end.
"""

from abc import ABC, abstractmethod
from typing import Any

from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode
from gateway.dialects.common.reply import Misshapen, ModelReply, Unreadable
from gateway.dialects.profiles.replies import ending_of
from middleware.messages import Message, Part


class ReplyReader(ABC):
    """Reads one reply: `read_event` for each event or `read_whole` once, then `finish` or `message`."""

    dialect: str

    def __init__(self, reply: ModelReply, choices: int = 1) -> None:
        """Of a reply to a request for several `choices`, only the first is read."""
        self._reply = reply
        self._choices = choices
        self._failed = False
        self._complete = False
        """Whether the provider has said that the reply is over."""

    def read_event(self, data: bytes) -> None:
        """Reads the data of one event. Raises `Unreadable`."""
        try:
            self._event(decode(data))
        except SHAPE_ERRORS:
            raise Misshapen from None

    def read_whole(self, body: bytes) -> None:
        """Reads an unstreamed reply. Raises `Unreadable`."""
        try:
            self._whole(decode(body))
        except SHAPE_ERRORS:
            raise Misshapen from None
        self._complete = True

    def raise_if_failed(self) -> None:
        """Reading doesn't raise for a reported failure, so that a caller can wait for the usage after it."""
        if self._failed:
            raise Unreadable("ended its reply with an error")

    def finish(self) -> None:
        """The provider has no more to send. Raises `Unreadable` if the reply failed or is not whole."""
        self.raise_if_failed()
        if not self._complete:
            raise Unreadable("ended its stream before the reply was complete")

    def message(self) -> Message:
        """Finishes, and returns the reply as a session stores it."""
        self.finish()
        try:
            parts = tuple(self._parts())
        except SHAPE_ERRORS:
            raise Misshapen from None
        finish = "refusal" if self._reply.text_of("refusal") else self._reply.finish
        return Message("assistant", parts, self.dialect, finish)

    @abstractmethod
    def _event(self, event: Json) -> None:
        """Adds one event to `self._reply`, and gives any finish reason to `_read_reason`."""

    @abstractmethod
    def _whole(self, body: Json) -> None:
        """Adds all of an unstreamed reply to `self._reply`, and gives its finish reason to `_read_reason`."""

    @abstractmethod
    def _parts(self) -> list[Part]:
        """Returns what has been read, with all that the provider wants back in the next request."""

    def _read_reason(self, reason: Any) -> None:
        """Takes the provider's reason for ending, if it gave one. An unknown one is a normal end."""
        if not reason:
            return
        self._complete = True
        ending = ending_of(reason)
        if ending == "failure":
            self._failed = True
        elif ending:
            self._reply.finish = ending

    def _read_summary(self, body: Json) -> None:
        """Takes the model's name, any error, and the count of reasoning. The meter reads other usage."""
        model = body.get("model")
        if model and isinstance(model, str):
            self._reply.model = model
        if body.get("error"):
            self._failed = True
        usage = body.get("usage")
        if not isinstance(usage, dict):
            return
        details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        if isinstance(details, dict):
            count = details.get("reasoning_tokens") or details.get("thinking_tokens")
            if isinstance(count, int):
                self._reply.reasoning_tokens = count
