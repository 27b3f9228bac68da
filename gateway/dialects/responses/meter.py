"""Meters a reply in Responses. It runs for every event, so its steps are inline."""

from typing import Any

import msgspec

from gateway.dialects.common.meter import NOTHING, Kind, UsageMeter, decode, text_size
from gateway.dialects.common.openai.usage import Counts


class _Item(msgspec.Struct, gc=False):
    type: Any = None
    id: Any = None
    container_id: Any = None
    content: msgspec.Raw = NOTHING
    arguments: msgspec.Raw = NOTHING

    def size(self) -> int:
        return text_size(self.content) + text_size(self.arguments)


class _Response(msgspec.Struct, gc=False):
    id: Any = None
    output: list[_Item] | None = None
    usage: Counts | None = None
    error: Any = None
    service_tier: str | None = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: msgspec.Raw = NOTHING
    response: msgspec.Raw = NOTHING
    item: _Item | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_response = msgspec.json.Decoder(_Response)
_event = msgspec.json.Decoder(_Event)


class ResponsesMeter(UsageMeter):
    """Finds the usage in the last event, and notes the ids of all that the provider keeps."""

    stored = True
    """Whether the provider keeps the response and its items."""
    _text_before_item = 0

    def event(self, name: bytes, data: bytes) -> Kind:
        if data == b"[DONE]":
            return Kind.FILLER
        event = decode(_event, data)
        if event.type.endswith(".delta"):
            if event.type != "response.audio.delta":
                self.text_bytes += text_size(event.delta)
            return Kind.CONTENT
        if event.item:
            self._keep_item(event.item)
            if event.type == "response.output_item.done":
                if self.text_bytes == self._text_before_item:  # It came without deltas.
                    self.text_bytes += event.item.size()
                self._text_before_item = self.text_bytes
        error = event.error
        if event.response and bytes(event.response) != b"null":
            response = self._read_response(bytes(event.response))
            error = error or response.error
        if event.type in ("response.completed", "response.incomplete"):
            return Kind.LAST
        if event.error or event.type in ("error", "response.failed") or name == b"error":
            # Codex heeds only `response.failed`, and the openai SDK only a top-level `error`.
            self.error_is_framed = event.type == "response.failed" and bool(event.error)
            return self._failed(error or {"code": event.code, "message": event.message})
        return Kind.FILLER if event.type in ("keepalive", "ping") else Kind.CONTENT

    def whole(self, body: bytes) -> None:
        response = self._read_response(body)
        if response.error and not response.output:
            self._failed(response.error)
        elif not self.final:
            self.text_bytes = sum(item.size() for item in response.output or ())

    def _read_response(self, data: bytes) -> _Response:
        response = decode(_response, data)
        if self.stored:
            self._keep(response.id)
        searches = 0
        for item in response.output or ():
            self._keep_item(item)
            if item.type == "web_search_call":
                searches += 1
        if response.usage:
            usage = response.usage.usage(searches)
            if usage:
                self.usage = usage
                self.tier = response.service_tier or ""
                self.final = response.usage.output_tokens is not None
        return response

    def _keep_item(self, item: _Item) -> None:
        self._keep(item.container_id)
        if self.stored or (self.keeps_reasoning and item.type == "reasoning"):
            self._keep(item.id)
