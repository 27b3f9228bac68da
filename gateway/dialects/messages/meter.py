"""Meters a reply in Messages. It runs for every event, so its steps are inline."""

from typing import Any

import msgspec

from gateway.dialects.common.meter import MAX_COUNT, NOTHING, Kind, UsageMeter, decode, text_size
from middleware import Usage

_STEPS_OUTSIDE_THE_TOTALS = ("compaction", "advisor_message")


class _Block(msgspec.Struct, gc=False):
    """A content block, or a delta of one or of the message."""

    text: msgspec.Raw = NOTHING
    thinking: msgspec.Raw = NOTHING
    partial_json: msgspec.Raw = NOTHING
    input: msgspec.Raw = NOTHING
    container: Any = None

    def size(self) -> int:
        return text_size(self.text or self.thinking or self.partial_json or self.input)


class _Message(msgspec.Struct, gc=False):
    id: Any = None
    content: list[_Block] | None = None
    container: Any = None
    usage: Any = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: _Block | None = None
    message: msgspec.Raw = NOTHING
    usage: Any = None
    error: Any = None


_message = msgspec.json.Decoder(_Message)
_event = msgspec.json.Decoder(_Event)


class MessagesMeter(UsageMeter):
    """Adds up the usage that a message's first and last events report."""

    def __init__(self, in_thread: bool) -> None:
        """The provider keeps a message that is `in_thread`, so its id is noted."""
        self._in_thread = in_thread
        self._counts: dict[str, Any] = {}

    def event(self, name: bytes, data: bytes) -> Kind:
        event = decode(_event, data)
        kind = event.type or name.decode(errors="replace")
        if kind == "content_block_delta":
            if event.delta is not None:
                self.text_bytes += event.delta.size()
        elif kind == "message_start":
            self._read_message(bytes(event.message))
        elif kind == "message_delta":
            self._read_usage(event.usage)
            self.final = self._counts_output(event.usage)
            if event.delta is not None:
                self._keep_container(event.delta.container)
        elif kind == "message_stop":
            return Kind.LAST
        elif kind == "ping":
            return Kind.FILLER
        elif kind == "error" or event.error:
            self.error_is_framed = name == b"error"
            return self._failed(event.error or {})
        return Kind.CONTENT

    def whole(self, body: bytes) -> None:
        message = self._read_message(body)
        self.final = self._counts_output(message.usage)
        if message.error and not message.content:
            self._failed(message.error)
        elif not self.final:
            self.text_bytes = sum(block.size() for block in message.content or ())

    def _read_message(self, data: bytes) -> _Message:
        message = decode(_message, data)
        self._read_usage(message.usage)
        self._keep_container(message.container)
        if self._in_thread:
            self._keep(message.id)
        return message

    def _read_usage(self, reported: Any) -> None:
        if type(reported) is not dict:
            return
        # Counts are cumulative: a field that is present overwrites, and the others stand.
        for name, value in reported.items():
            if value is not None:
                self._counts[name] = value
        usage = _usage_in(self._counts)
        steps = self._counts.get("iterations")
        if type(steps) is list:
            for step in steps:
                if type(step) is dict and step.get("type") in _STEPS_OUTSIDE_THE_TOTALS:
                    usage += _usage_in(step)
        if usage.prompt_tokens or usage.output_tokens:
            self.usage = usage
            self.tier = "fast" if self._counts.get("speed") == "fast" else ""

    def _counts_output(self, reported: Any) -> bool:
        return self.usage is not None and type(reported) is dict and reported.get("output_tokens") is not None

    def _keep_container(self, container: Any) -> None:
        if type(container) is dict:
            self._keep(container.get("id"))


def _usage_in(counts: dict[str, Any]) -> Usage:
    written = _count(counts, "cache_creation_input_tokens")
    return Usage(
        _count(counts, "input_tokens"),
        _count(counts, "output_tokens"),
        _count(counts, "cache_read_input_tokens"),
        written,
        min(_count(counts.get("cache_creation"), "ephemeral_1h_input_tokens"), written),
        web_searches=_count(counts.get("server_tool_use"), "web_search_requests"),
    )


def _count(counts: Any, name: str) -> int:
    """Returns one count, or 0 if it is missing or makes no sense."""
    value = counts.get(name) if type(counts) is dict else None
    if isinstance(value, int | float) and 0 <= value <= MAX_COUNT:
        return int(value)
    return 0
