"""A prompt's size in tokens before any provider has counted it.

Text counts by its bytes. Images and files count by an allowance, and encrypted blobs not at all. The
decoder calls back only where it meets one of those, so a prompt of plain text runs no Python here.
"""

from typing import Any

import msgspec

from middleware.context import tokens_in
from middleware.request import without_surrogates

MEDIA_TOKENS = 1_600
_MAX_ITEMS = 200_000
"""With more, looking for media would take too much memory, and the whole body counts as text."""


class _Media:
    pass


class _Source:
    """Media, unless it says that it is text."""


class _Opaque:
    pass


_ABSENT: Any = None


class _Part(msgspec.Struct, gc=False):
    """A message, content block or input item of any dialect."""

    content: "str | float | bool | _Part | list[str | float | bool | _Part | None] | None" = None
    output: "str | float | bool | _Part | list[str | float | bool | _Part | None] | None" = None
    reasoning_details: "list[_Part] | None" = None
    image_url: _Media = _ABSENT
    video_url: _Media = _ABSENT
    input_audio: _Media = _ABSENT
    file: _Media = _ABSENT
    file_data: _Media = _ABSENT
    file_id: _Media = _ABSENT
    file_url: _Media = _ABSENT
    source: _Source = _ABSENT
    signature: _Opaque = _ABSENT
    encrypted_content: _Opaque = _ABSENT
    data: _Opaque = _ABSENT
    result: _Opaque = _ABSENT


class _Prompt(msgspec.Struct, gc=False):
    messages: list[_Part] | None = None
    input: str | list[_Part] | None = None


class _Estimator:
    def __init__(self) -> None:
        self._decoder = msgspec.json.Decoder(_Prompt, dec_hook=self._found)
        self._not_text = self._media = 0

    def __call__(self, body: bytes) -> int:
        self._not_text = self._media = 0
        if len(body) < 3 * _MAX_ITEMS or body.count(b",") < _MAX_ITEMS:
            # After a shape that no dialect has, the rest counts as text.
            try:
                try:
                    self._decoder.decode(body)
                except msgspec.DecodeError:
                    self._not_text = self._media = 0
                    self._decoder.decode(without_surrogates(body))
            except (msgspec.DecodeError, RecursionError):
                pass
        return tokens_in(len(body) - self._not_text) + self._media * MEDIA_TOKENS

    def _found(self, kind: type, value: Any) -> object:
        if kind is _Opaque:
            if isinstance(value, str) and " " not in value:
                self._not_text += len(value)
        elif value and (kind is _Media or _is_media_source(value)):
            self._not_text += len(msgspec.json.encode(value))
            self._media += 1
        return kind()


def _is_media_source(source: Any) -> bool:
    return isinstance(source, dict) and source.get("type") in ("base64", "url", "file")


estimate_input_tokens = _Estimator()
