"""Estimates a prompt's size in tokens, before any provider has counted it.

Text counts by its bytes. Images and files count by an allowance, and encrypted blobs not at all. The
decoder skips the text and calls back only where it meets one of those. No two calls share a tally.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from gateway.dialects.common.fields import ABSENT
from middleware.context import tokens_in
from middleware.request import Request, without_surrogates
from middleware.usage import MEDIA_TOKENS

_WORTH_SKIMMING = 32 * 1024
_NULL = msgspec.Raw(b"null")
_LIST = bytearray(b"[")
"""A list or null sorts after it, and a string before. A bytearray compares with raw JSON, without a copy."""

Defer = Callable[[Any], None]
"""Takes a decoded struct whose `content` was left as raw JSON, to be looked at only if it is a list."""


class Media:
    """Marks a field that holds an image, a sound or a file."""


class Source:
    """Marks a field that holds media, unless it says that it is text."""


class Opaque:
    """Marks a field that holds an encrypted blob, unless it has spaces."""


class PromptPart(msgspec.Struct, gc=False):
    """A message, content block or input item of any dialect."""

    content: "str | float | bool | PromptPart | list[str | float | bool | PromptPart | None] | None" = None
    output: "str | float | bool | PromptPart | list[str | float | bool | PromptPart | None] | None" = None
    image_url: Media = ABSENT
    video_url: Media = ABSENT
    input_audio: Media = ABSENT
    file: Media = ABSENT
    file_data: Media = ABSENT
    file_id: Media = ABSENT
    file_url: Media = ABSENT
    source: Source = ABSENT
    signature: Opaque = ABSENT
    encrypted_content: Opaque = ABSENT
    data: Opaque = ABSENT
    result: Opaque = ABSENT


class Estimator:
    """Estimates the prompts of one dialect. Any number of calls and threads may share one.

    `field` holds the prompt, and `shape` returns the type to decode it as, such as `list[PromptPart]`.
    It must be a module's own function and no lambda, since a large body is read in another process.
    """

    def __init__(self, field: str, shape: Callable[[Defer], Any]) -> None:
        self._field = field
        self._shape = shape
        # A tally's decoders are too dear to make for each call, so a call borrows one that no other is
        # using, and gives it back empty. The borrowing is written out in each method, for speed.
        self._idle: list[_Tally] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Estimator, (self._field, self._shape)

    def read(self, body: bytes) -> tuple[Request, int | None]:
        """Returns the request and, for a large body, its estimate."""
        if len(body) <= _WORTH_SKIMMING:
            return Request(body), None
        skimmed = self.skim(body)
        if skimmed is not None:
            return skimmed
        request = Request(body)
        return request, self.estimate(request)

    def skim(self, body: bytes) -> tuple[Request, int] | None:
        """Validates and estimates in one pass. Returns None for a body that is out of the ordinary."""
        try:
            tally = self._idle.pop()
        except IndexError:
            tally = _Tally(self._shape)
        try:
            request = Request.skimmed(body, {self._field: tally.decoder})
            return None if request is None else (request, tally.tokens(body))
        finally:
            tally.reset()
            self._idle.append(tally)

    def estimate(self, request: Request) -> int:
        """Returns the tokens in a request that has been read already."""
        try:
            tally = self._idle.pop()
        except IndexError:
            tally = _Tally(self._shape)
        prompt = request.raw(self._field)
        if prompt is not None:
            try:
                tally.decoder.decode(prompt)
            except msgspec.DecodeError:
                tally.reset()
                # After a shape that no dialect has, the rest counts as text.
                with suppress(msgspec.DecodeError, RecursionError):
                    tally.decoder.decode(without_surrogates(prompt))
            except RecursionError:
                pass
        tokens = tally.tokens(request.body)
        tally.reset()
        self._idle.append(tally)
        return tokens


class _Tally:
    """A decoder, and its count of what is not text in the one body that it is reading."""

    def __init__(self, shape: Callable[[Defer], Any]) -> None:
        self._not_text = 0
        self._media = 0
        self._deferred: list[Any] = []
        self._parts = msgspec.json.Decoder(list[str | PromptPart], dec_hook=self._add)
        self.decoder = msgspec.json.Decoder(shape(self._deferred.append), dec_hook=self._add)

    def reset(self) -> None:
        self._not_text = 0
        self._media = 0
        self._deferred.clear()

    def tokens(self, body: bytes) -> int:
        for message in self._deferred:
            if _LIST <= message.content and message.content != _NULL:  # noqa: SIM300
                with suppress(msgspec.DecodeError, RecursionError):
                    self._parts.decode(message.content)
        return tokens_in(len(body) - self._not_text) + self._media * MEDIA_TOKENS

    def _add(self, marker: type, value: Any) -> object:
        if marker is Opaque:
            if isinstance(value, str) and " " not in value:
                self._not_text += len(value)
        elif value and (marker is Media or _is_media_source(value)):
            # Only strings, whose bytes in the body are at least their length: the rest can't go negative.
            fields = value.values() if isinstance(value, dict) else (value,)
            self._not_text += sum(len(field) for field in fields if isinstance(field, str))
            self._media += 1
        return marker()


def _is_media_source(source: Any) -> bool:
    return isinstance(source, dict) and source.get("type") in ("base64", "url", "file")
