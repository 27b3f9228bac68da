"""What chat, Responses and embeddings have in common."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gateway.dialects import sse
from gateway.dialects.base import Dialect
from gateway.dialects.reading import count
from middleware import Usage
from middleware.clock import Clock
from middleware.errors import Failure
from middleware.rules import Limit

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


def read_usage(usage: Any, prompt_name: str, output_name: str, web_searches: int = 0) -> Usage | None:
    """These dialects count the cache within the prompt. None if they counted nothing at all."""
    prompt, output = count(usage, prompt_name), count(usage, output_name)
    if not prompt and not output:
        return None
    read = written = long_written = audio_input = audio_output = 0
    if (details := usage.get(prompt_name + "_details")) and type(details) is dict:
        if details.get("cached_tokens"):
            read = min(count(details, "cached_tokens"), prompt)
        if details.get("cache_write_tokens"):
            written = min(count(details, "cache_write_tokens"), prompt - read)
            long_written = min(count(details.get("cache_write_tokens_details"), "ttl_12h_tokens"), written)
        if details.get("audio_tokens"):
            audio_input = min(count(details, "audio_tokens"), prompt - read - written)
    if details := usage.get(output_name + "_details"):
        audio_output = min(count(details, "audio_tokens"), output)
    return Usage(
        prompt - read - written, output, read, written, long_written, audio_input, audio_output, web_searches
    )


@lru_cache(maxsize=1024)
def _go_duration(milliseconds: int) -> str:
    if milliseconds < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{milliseconds / 1000:g}s"
