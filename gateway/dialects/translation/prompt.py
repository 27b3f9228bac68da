"""A request in no dialect, and the account of what its translation leaves out."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gateway.dialects.conversation.base import Json
from gateway.dialects.translation import reasoning_envelope as seals
from gateway.dialects.translation.toolset import Toolset
from middleware.errors import Refusal
from middleware.messages import Message, Part, Reasoning, Text

PARAGRAPH = "\n\n"
_MOST_NAMED = 40
_is_fit_for_a_header = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch

Role = Literal["user", "assistant", "tool"]


class TranslationTarget(NamedTuple):
    """What a translation must know of where it goes."""

    dialect: str
    model: str
    output_ceiling: int
    ceiling_is_known: bool = False
    max_tokens_field: str = "max_tokens"
    drop: Collection[str] = ()
    call_fields: Json | None = None
    """What its provider demands of each call in a chat history."""


class Untranslatable(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(message, code="invalid_request")


@dataclass
class Prompt:
    target: TranslationTarget
    system: list[str] = field(default_factory=list)
    history: list[Message | str] = field(default_factory=list)
    """A text is a system message in mid-conversation."""
    tools: Toolset = field(default_factory=Toolset)
    choice: str = ""
    """`auto`, `none` or `required`."""
    chosen: str = ""
    """The one tool that is required."""
    parallel: bool | None = None
    format: Json | None = None
    """As Responses' `text.format`."""
    effort: str = ""
    shows_reasoning: bool = False
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    stop_given_as: str = "stop"
    hints: dict[str, tuple[str, Any]] = field(default_factory=dict)
    """By chat's name for each: the client's name, and the value. Those that no writer takes are dropped."""
    dropped: dict[str, None] = field(default_factory=dict)
    _role: Role = "user"
    _parts: list[Part] = field(default_factory=list)
    _asides: list[str] = field(default_factory=list)

    def drop(self, name: str) -> None:
        if len(self.dropped) < _MOST_NAMED:
            self.dropped[name if _is_fit_for_a_header(name) else "other"] = None

    def drop_others(self, item: Json, known: Collection[str], stem: str = "") -> None:
        for name, value in item.items():
            if name not in known and is_set(value):
                self.drop(stem + name)

    def refuse(self, name: Any, what: str = "") -> None:
        """Unless the provider's entry says to drop it."""
        name = str(name)[:64]
        undated = re.sub(r"_[0-9]{8}$", "", name)  # Anthropic's tools have a version
        if name not in self.target.drop and undated not in self.target.drop:
            raise Untranslatable(
                f"This model is reached through the {self.target.dialect} dialect, and {what}`{name}` can't "
                "be translated into it without changing the request's meaning."
            )
        self.drop(name)

    def hint(self, name: str, value: Any, given_as: str = "") -> None:
        if value is not None:
            self.hints[name] = given_as or name, value

    def take(self, *names: str) -> Json:
        return {name: self.hints.pop(name)[1] for name in names if name in self.hints}

    def instruct(self, texts: Iterable[str]) -> None:
        if text := PARAGRAPH.join(filter(None, texts)):
            (self._asides if self._parts or self.history else self.system).append(text)

    def say(self, role: Role, parts: list[Part]) -> None:
        """One step of the model's, or its results, may come as several items, and must go on as one."""
        if parts:
            if role == "user" or role != self._role:
                self._end_message(before_results=role == "tool")
            self._role = role
            self._parts += parts

    def finish(self) -> None:
        self._end_message(before_results=False)
        if self.choice == "required" and not self.tools.functions:
            self.refuse("tool_choice", "with no tool left, ")

    def _end_message(self, before_results: bool) -> None:
        if self._parts:
            self.history.append(Message(self._role, _with_texts_joined(self._parts), self.target.dialect))
            self._parts = []
        if not before_results:  # nothing may come between a call and its result
            self.history += self._asides
            self._asides = []

    def reasoning(self, text: str, seal: Any, given_as: str) -> list[Part]:
        """Only the dialect that it came from can take it back."""
        if (source := seals.source_of(seal, text, self.target.dialect)) is None:
            self.drop(given_as)
            return []
        return [Reasoning(text, source)]

    @property
    def ends_with_a_reply(self) -> bool:
        return self._role == "assistant" and not self._asides

    def messages(self) -> list[Message]:
        return [each for each in self.history if isinstance(each, Message)]


def is_set(value: Any) -> bool:
    return bool(value) or (value == 0 and value is not False)


def text_in(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def blocks_of(content: Any, kind: str = "text") -> list[Json]:
    return [{"type": kind, "text": content}] if isinstance(content, str) else content or []


def _with_texts_joined(parts: list[Part]) -> tuple[Part, ...]:
    """Many servers take only a string."""
    joined: list[Part] = []
    texts: list[str] = []
    for part in (*parts, None) if len(parts) > 1 else ():
        if isinstance(part, Text):
            texts.append(part.text)
            continue
        if any(texts):
            joined.append(Text(PARAGRAPH.join(filter(None, texts))))
        texts = []
        joined += [part] if part else []
    return tuple(joined or parts[:1])
