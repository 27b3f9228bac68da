"""A prompt's size in tokens before any provider has counted it.

Text counts by its bytes. Images and files count by an allowance, and encrypted blobs not at all. The
decoder skips the text and calls back only where it meets one of those.
"""

from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from gateway.dialects.fields import ABSENT
from middleware.context import tokens_in
from middleware.request import Request, without_surrogates

MEDIA_TOKENS = 1_600
_WORTH_SKIMMING = 32 * 1024
_not_a_string = bytearray(b"[").__le__
"""True of raw JSON that is a list or null. A bytearray compares with any buffer, without a copy."""
_NULL = msgspec.Raw(b"null")
_content = attrgetter("content")
_chat_messages: list[Any] = []


class _Media:
    pass


class _Source:
    """Media, unless it says that it is text."""


class _Opaque:
    pass


class _Part(msgspec.Struct, gc=False):
    """A message, content block or input item of any dialect."""

    content: "str | float | bool | _Part | list[str | float | bool | _Part | None] | None" = None
    output: "str | float | bool | _Part | list[str | float | bool | _Part | None] | None" = None
    image_url: _Media = ABSENT
    video_url: _Media = ABSENT
    input_audio: _Media = ABSENT
    file: _Media = ABSENT
    file_data: _Media = ABSENT
    file_id: _Media = ABSENT
    file_url: _Media = ABSENT
    source: _Source = ABSENT
    signature: _Opaque = ABSENT
    encrypted_content: _Opaque = ABSENT
    data: _Opaque = ABSENT
    result: _Opaque = ABSENT


class _ChatMessage(msgspec.Struct, gc=False):
    """Its content is nearly always a string, which costs half as much to skip as to decode."""

    content: msgspec.Raw = msgspec.Raw()
    reasoning_details: list[_Part] | None = None

    # Runs no Python for each message. `_Tally.tokens` looks them over.
    __post_init__ = _chat_messages.append  # type: ignore[misc]


class _Tally:
    """Of the one body that is being decoded: decoding never yields to another call."""

    not_text = 0
    media = 0

    def reset(self) -> None:
        self.not_text = self.media = 0
        _chat_messages.clear()

    def add(self, kind: type, value: Any) -> object:
        if kind is _Opaque:
            if isinstance(value, str) and " " not in value:
                self.not_text += len(value)
        elif value and (kind is _Media or _is_media_source(value)):
            # Only strings, whose bytes in the body are at least their length: the rest can't go negative.
            fields = value.values() if isinstance(value, dict) else (value,)
            self.not_text += sum(len(field) for field in fields if isinstance(field, str))
            self.media += 1
        return kind()

    def tokens(self, body: bytes) -> int:
        for content in filter(_not_a_string, map(_content, _chat_messages)):
            if content != _NULL:
                with suppress(msgspec.DecodeError, RecursionError):
                    _parts.decode(content)
        _chat_messages.clear()
        return tokens_in(len(body) - self.not_text) + self.media * MEDIA_TOKENS


_tally = _Tally()
_parts = msgspec.json.Decoder(list[str | _Part], dec_hook=_tally.add)


class Estimator:
    def __init__(self, field: str, shape: Any) -> None:
        self._field = field
        self._decoder = msgspec.json.Decoder(shape, dec_hook=_tally.add)

    def read(self, body: bytes) -> tuple[Request, int | None]:
        """The request and, where that saves a second pass over a large body, its estimate."""
        if len(body) > _WORTH_SKIMMING:
            _tally.reset()
            if (request := Request.skimmed(body, {self._field: self._decoder})) is not None:
                return request, _tally.tokens(body)
            _tally.reset()
        return Request(body), None

    def estimate(self, request: Request) -> int:
        _tally.reset()
        prompt = request.raw(self._field)
        if prompt is not None:
            # After a shape that no dialect has, the rest counts as text.
            try:
                try:
                    self._decoder.decode(prompt)
                except msgspec.DecodeError:
                    _tally.reset()
                    self._decoder.decode(without_surrogates(prompt))
            except (msgspec.DecodeError, RecursionError):
                pass
        return _tally.tokens(request.body)


def _is_media_source(source: Any) -> bool:
    return isinstance(source, dict) and source.get("type") in ("base64", "url", "file")


CHAT_PROMPT = Estimator("messages", list[_ChatMessage])
MESSAGES_PROMPT = Estimator("messages", list[_Part])
RESPONSES_PROMPT = Estimator("input", str | list[_Part])
PLAIN_TEXT = Estimator("", msgspec.Raw)
