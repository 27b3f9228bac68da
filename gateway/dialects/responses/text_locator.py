"""Finds the texts in a Responses stream's events, for guardrails."""

from typing import Any

from gateway.dialects.common.text_locator import (
    ARGUMENT_FIELDS,
    KnownFieldsLocator,
    Walker,
    as_object,
    name_in,
)
from middleware.guardrails.text_locator import Texts, Walk

_ARGUMENT_SUFFIXES = tuple(ARGUMENT_FIELDS)
_PART_INDEXES = ("content_index", "summary_index", "command_index")


class ResponsesTextLocator(KnownFieldsLocator):
    """Adds the walk of Responses' events to the shared walk of whole bodies."""

    def stream(self) -> Walk:
        return _Stream().walk


class _Stream:
    """The walk of one stream. An event's type is a subject and a step, as in `response.output_text.delta`."""

    def __init__(self) -> None:
        self._tools: dict[Any, str] = {}

    def walk(self, texts: Texts, event: Any) -> None:
        walker = Walker(texts, self._tools)
        index = str(event.get("output_index"))
        event_type = str(event.get("type"))
        subject, _, step = event_type.rpartition(".")
        texts.failed = event_type in ("error", "response.failed") or bool(event.get("error"))
        texts.repeated = bool(event.get("logprobs")) or subject.startswith("response.audio")
        walker.walk(as_object(event.get("response")).get("output"), "assistant")

        item = as_object(event.get("item"))
        if item:
            item_type = str(item.get("type"))
            self._tools[index] = name_in(item) or item_type.removesuffix("_call")
            # A call that is only announced has no arguments to check yet.
            if step == "done" or not item_type.endswith("_call") or any(map(item.get, ARGUMENT_FIELDS)):
                walker.walk(item, "assistant")

        kind = "text"
        tool = ""
        if "reasoning" in subject:
            kind = "reasoning"
        elif subject.endswith(_ARGUMENT_SUFFIXES):
            kind = "tool_call"
            tool = self._tools.get(index, "")
        if step == "delta" and subject != "response.audio":
            part = [str(event.get(name)) for name in _PART_INDEXES]
            walker.walk(event.get("delta"), "assistant", kind, tool, (index, subject, *part))
        elif step != "delta" and not texts.failed:
            rest = {name: node for name, node in event.items() if name not in ("response", "item", "type")}
            walker.walk(rest, "assistant", kind, tool)

        if step == "done" and subject != "response.audio":
            texts.closed.append((index,))
        elif event_type in ("response.completed", "response.incomplete"):
            texts.closed.append(())
