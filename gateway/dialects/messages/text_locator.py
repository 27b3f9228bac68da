"""Finds the texts in a Messages stream's events, for guardrails."""

from typing import Any

from gateway.dialects.common.text_locator import NOT_TEXT, KnownFieldsLocator, Walker, as_object, name_in
from middleware.guardrails.text_locator import Texts, Walk

_KIND_OF_DELTA = {"partial_json": "tool_call", "thinking": "reasoning"}


class MessagesTextLocator(KnownFieldsLocator):
    """Adds the walk of Messages' events to the shared walk of whole bodies."""

    def stream(self) -> Walk:
        return _Stream().walk


class _Stream:
    """The walk of one stream. A channel is a block's index and the name of a field."""

    def __init__(self) -> None:
        self._tools: dict[Any, str] = {}

    def walk(self, texts: Texts, event: Any) -> None:
        walker = Walker(texts, self._tools)
        event_type = event.get("type")
        index = str(event.get("index"))
        texts.failed = event_type == "error" or bool(event.get("error"))
        walker.walk(as_object(event.get("message")).get("content"), "assistant")

        block = as_object(event.get("content_block"))
        if str(block.get("type")).endswith("tool_use") and not block.get("input"):
            texts.add(None, "assistant", "tool_call", name_in(block), (index, "partial_json"))
        elif block.get("type") in ("text", "thinking"):
            walker.walk(block, "assistant", channel=(index,))
        else:
            walker.walk(block, "assistant")

        if event_type == "content_block_delta":
            for name, node in as_object(event.get("delta")).items():
                if name not in NOT_TEXT:
                    channel = (index, name) if isinstance(node, str) else None
                    walker.walk(node, "assistant", _KIND_OF_DELTA.get(name, "text"), "", channel)
        elif event_type == "content_block_stop":
            texts.closed.append((index,))
