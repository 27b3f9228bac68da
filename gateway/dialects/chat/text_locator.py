"""Finds the texts in a chat stream's chunks, for guardrails."""

from typing import Any

from gateway.dialects.chat.call_numbers import CallNumbers
from gateway.dialects.common.text_locator import (
    REASONING_FIELDS,
    KnownFieldsLocator,
    Walker,
    as_object,
    name_in,
    objects_in,
)
from middleware.guardrails.text_locator import Texts, Walk


class ChatTextLocator(KnownFieldsLocator):
    """Adds the walk of chunks to the shared walk of whole bodies."""

    def stream(self) -> Walk:
        return _Stream().walk


class _Stream:
    """The walk of one stream. A channel begins with its choice, and then says if it is reasoning."""

    def __init__(self) -> None:
        self._calls = CallNumbers()

    def walk(self, texts: Texts, chunk: Any) -> None:
        walker = Walker(texts)
        texts.failed = bool(chunk.get("error"))
        for choice in objects_in(chunk.get("choices")):
            index = str(choice.get("index") or 0)
            delta = as_object(choice.get("delta"))
            walker.walk({name: choice.get(name) for name in ("message", "text", "logprobs")}, "assistant")
            for name, node in delta.items():
                if name == "tool_calls":
                    for fragment in objects_in(node):
                        self._call(texts, index, fragment)
                elif name == "function_call":
                    if node:
                        self._call(texts, index, {"function": node})
                else:
                    walker.walk({name: node}, "assistant", channel=(index, name in REASONING_FIELDS))
            if choice.get("finish_reason"):
                texts.closed.append((index,))
            elif delta.get("content") or delta.get("tool_calls"):
                texts.closed.append((index, True))  # The reasoning is over.

    def _call(self, texts: Texts, choice: str, fragment: dict[str, Any]) -> None:
        body = as_object(fragment.get("function") or fragment.get("custom"))
        place = (choice, str(fragment.get("index")))
        number = self._calls.number_of(place, fragment.get("id"), body.get("name"))
        arguments = body.get("arguments", body.get("input"))
        texts.add(arguments, "assistant", "tool_call", name_in(body), (choice, "call", number))
