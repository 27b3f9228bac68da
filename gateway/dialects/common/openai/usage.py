"""OpenAI's usage object, read and written. Chat and Responses differ only in the fields' names."""

from typing import Annotated

import msgspec

from gateway.dialects.common.json_values import Json
from gateway.dialects.common.meter import MAX_COUNT
from middleware import Usage

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)] | None


class _CacheWrites(msgspec.Struct, gc=False):
    ttl_12h_tokens: int | None = 0


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = 0
    cache_write_tokens: int | None = 0
    cache_write_tokens_details: _CacheWrites | None = None
    audio_tokens: int | None = 0
    reasoning_tokens: int | None = 0


_MaybeDetails = _Details | tuple[()] | None
"""Some servers write an empty object as `[]`."""


class Counts(msgspec.Struct, gc=False):
    """A usage object under chat's names or Responses'. Both count the cache within the prompt."""

    prompt_tokens: _Count = None
    prompt_tokens_details: _MaybeDetails = None
    completion_tokens: _Count = None
    completion_tokens_details: _MaybeDetails = None
    input_tokens: _Count = None
    input_tokens_details: _MaybeDetails = None
    output_tokens: _Count = None
    output_tokens_details: _MaybeDetails = None
    total_tokens: _Count = None

    def usage(self, web_searches: int = 0) -> Usage | None:
        """Returns counts that don't overlap, or None if nothing at all was counted."""
        fresh = self.prompt_tokens or self.input_tokens or 0
        output = self.completion_tokens or self.output_tokens or 0
        if not fresh and not output:
            return None
        uncounted = (self.total_tokens or 0) - fresh - output

        read = 0
        written = 0
        long_written = 0
        audio_input = 0
        details = self.prompt_tokens_details or self.input_tokens_details
        if details:
            if details.cached_tokens:
                read = _share(details.cached_tokens, fresh)
                fresh -= read
            if details.cache_write_tokens:
                written = _share(details.cache_write_tokens, fresh)
                fresh -= written
                if details.cache_write_tokens_details:
                    long_written = _share(details.cache_write_tokens_details.ttl_12h_tokens, written)
            if details.audio_tokens:
                audio_input = _share(details.audio_tokens, fresh)

        audio_output = 0
        reasoning = 0
        details = self.completion_tokens_details or self.output_tokens_details
        if details:
            audio_output = _share(details.audio_tokens, output)
            reasoning = details.reasoning_tokens or 0
        # Some servers count reasoning in the total, and not in the output.
        if uncounted > 0 and (uncounted == reasoning or not (read or written)):
            output += uncounted
        return Usage(fresh, output, read, written, long_written, audio_input, audio_output, web_searches)


def usage_object(usage: Usage, reasoning_tokens: int, *, prompt: str, output: str) -> Json:
    """Writes usage for a client. `prompt` and `output` are its dialect's words for the two sides."""
    cache = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        f"{prompt}_tokens": usage.prompt_tokens,
        f"{prompt}_tokens_details": cache,
        f"{output}_tokens": usage.output_tokens,
        f"{output}_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


def _share(count: int | None, whole: int) -> int:
    """Holds a count that is a part of `whole` between 0 and `whole`."""
    return min(count, whole) if count and count > 0 else 0
