"""The errors, headers and model lists that OpenAI's clients expect."""

from collections.abc import Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from gateway.dialects.common import sse
from gateway.dialects.common.dialect import Dialect
from middleware.clock import Clock
from middleware.errors import Failure
from middleware.limits.rules import Limit

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAIDialect(Dialect):
    """The base of every dialect in OpenAI's style."""

    request_id_header = "x-request-id"
    header_prefixes = ("openai-", "x-openai-", "x-codex-", "x-ratelimit-")
    beta_headers = ("openai-beta",)
    account_headers = ("openai-organization", "openai-project")
    error_statuses = MappingProxyType(
        {
            "rate_limit_exceeded": 429,
            "insufficient_quota": 429,
            "context_length_exceeded": 400,
            "invalid_prompt": 400,
            "invalid_api_key": 401,
        }
    )

    def error_body(self, failure: Failure, request_id: str) -> dict[str, Any]:
        kind = _error_type(failure)
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}

    def error_event(self, failure: Failure, request_id: str) -> bytes:
        return sse.encode(self.error_body(failure, request_id), named=False)

    def limit_headers(self, limit: Limit, remaining: int, reset_ms: int, clock: Clock) -> str:
        unit = limit.unit
        if unit != "requests" and unit != "tokens":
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


def _error_type(failure: Failure) -> str:
    if failure.code == "insufficient_quota":
        return failure.code
    if failure.status >= 500:
        return "server_error"
    return _ERROR_TYPES.get(failure.status, "invalid_request_error")


@lru_cache(maxsize=1024)
def _go_duration(milliseconds: int) -> str:
    """Writes a duration as Go does, such as `1m30.5s`."""
    if milliseconds < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    hours, minutes = divmod(minutes, 60)
    seconds = f"{milliseconds / 1000:g}s"
    if hours:
        return f"{hours}h{minutes}m{seconds}"
    if minutes:
        return f"{minutes}m{seconds}"
    return seconds
