"""How a call fails. A message is shown to the caller, so it never holds a secret."""

from middleware.reply import Reply

_STATUS_OF_CODE = {
    "invalid_request": 400,
    "guardrail_blocked": 400,
    "invalid_api_key": 401,
    "model_not_found": 404,
    "not_found": 404,
    "request_timeout": 408,
    "request_too_large": 413,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "store_unavailable": 503,
    "overloaded": 503,
}


class Failure(Exception):
    """An end that the caller is told about."""

    final = False
    """Whether the caller is told not to try again."""

    def __init__(self, message: str, *, code: str, status: int, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.status = status
        self.retry_after = retry_after


class Refusal(Failure):
    """A layer decided against the call. The status follows from a known code, and is otherwise 403."""

    def __init__(
        self,
        message: str,
        *,
        code: str = "not_allowed",
        status: int | None = None,
        retry_after: float | None = None,
        limit: str | None = None,
    ) -> None:
        status = status or _STATUS_OF_CODE.get(code, 403)
        super().__init__(message, code=code, status=status, retry_after=retry_after)
        self.limit = limit


class Unserved(Refusal):
    """From a terminal that found nowhere to send a call. It takes nothing from the caller's limits."""


def invalid(message: str) -> Refusal:
    return Refusal(message, code="invalid_request")


class UpstreamError(Failure):
    """What the terminal called has failed. `reply` is its own error, when that is passed on."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 502,
        retryable: bool = True,
        retry_after: float | None = None,
        reply: Reply | None = None,
    ) -> None:
        super().__init__(message, code="upstream_error", status=status, retry_after=retry_after)
        self.retryable = retryable
        self.reply = reply


class DeadlineMissed(UpstreamError):
    def __init__(self, message: str) -> None:
        super().__init__(message, status=504)


class StackError(ValueError):
    """These layers can't run together, or not in this order."""
