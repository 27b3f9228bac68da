"""What chat, Responses and embeddings have in common."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from gateway.dialects import sse
from gateway.dialects.base import Dialect
from gateway.dialects.meter import MAX_COUNT
from middleware import Usage
from middleware.clock import Clock
from middleware.errors import Failure
from middleware.limits.rules import Limit

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAIDialect(Dialect):
    request_id_header = "x-request-id"

    def error_body(self, failure: Failure, request_id: str) -> dict[str, Any]:
        if failure.code == "insufficient_quota":
            kind = failure.code
        else:
            kind = _ERROR_TYPES.get(
                failure.status, "invalid_request_error" if failure.status < 500 else "server_error"
            )
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}

    def error_event(self, failure: Failure, request_id: str) -> bytes:
        return sse.encode(self.error_body(failure, request_id), named=False)

    def limit_headers(self, limit: Limit, remaining: int, reset_ms: int, clock: Clock) -> str:
        if (unit := limit.unit) != "requests" and unit != "tokens":
            return ""
        return (
            f"x-ratelimit-limit-{unit}: {limit.amount}\r\n"
            f"x-ratelimit-remaining-{unit}: {remaining}\r\n"
            f"x-ratelimit-reset-{unit}: {_go_duration(reset_ms)}\r\n"
        )

    def model_entry(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": 0, "owned_by": "scallion"}

    def model_list(self, names: Sequence[str]) -> dict[str, Any]:
        return {"object": "list", "data": [self.model_entry(name) for name in names]}


Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)] | None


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

    prompt_tokens: Count = None
    prompt_tokens_details: _MaybeDetails = None
    completion_tokens: Count = None
    completion_tokens_details: _MaybeDetails = None
    input_tokens: Count = None
    input_tokens_details: _MaybeDetails = None
    output_tokens: Count = None
    output_tokens_details: _MaybeDetails = None
    total_tokens: Count = None

    def usage(self, web_searches: int = 0) -> Usage | None:
        """None if nothing at all was counted."""
        fresh = self.prompt_tokens or self.input_tokens or 0
        output = self.completion_tokens or self.output_tokens or 0
        if not fresh and not output:
            return None
        uncounted = (self.total_tokens or 0) - fresh - output
        read = written = long_written = audio_input = audio_output = reasoning = 0
        if details := self.prompt_tokens_details or self.input_tokens_details:
            if details.cached_tokens:
                fresh -= (read := _part(details.cached_tokens, fresh))
            if details.cache_write_tokens:
                fresh -= (written := _part(details.cache_write_tokens, fresh))
                if split := details.cache_write_tokens_details:
                    long_written = _part(split.ttl_12h_tokens, written)
            if details.audio_tokens:
                audio_input = _part(details.audio_tokens, fresh)
        if details := self.completion_tokens_details or self.output_tokens_details:
            audio_output, reasoning = _part(details.audio_tokens, output), details.reasoning_tokens or 0
        # Some servers count reasoning in the total, and not in the output.
        if uncounted > 0 and (uncounted == reasoning or not (read or written)):
            output += uncounted
        return Usage(fresh, output, read, written, long_written, audio_input, audio_output, web_searches)


def _part(count: int | None, whole: int) -> int:
    return min(count, whole) if count and count > 0 else 0


@lru_cache(maxsize=1024)
def _go_duration(milliseconds: int) -> str:
    if milliseconds < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{milliseconds / 1000:g}s"
