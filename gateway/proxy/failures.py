"""What the caller is told when a provider answers with an error."""

import math
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec
from multidict import CIMultiDict

from gateway.dialects.messages import ERROR_TYPES
from gateway.providers.provider import Provider
from middleware import Reply, UpstreamError

_ABOUT_CREDENTIALS = re.compile(rb"(?i)api.?key|credential|authenticat|security token")
# At the start of a message, where no text of the caller's can be quoted. Gemini's, Anthropic's and OpenAI's.
_is_about_our_account = re.compile(
    rb'"message": ?"(?:API key (?:not valid|expired)|Your credit balance)'
).search
_is_too_large_for_a_quota = re.compile(rb'"message": ?"Request too large').search
_is_about_the_request = re.compile(r"^(?:invalid|unsupported)_|image|policy|content_filter").search
_STATUS_OF_ERROR = {kind: status for status, kind in ERROR_TYPES.items()} | {
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "context_length_exceeded": 400,
    "invalid_prompt": 400,
    "invalid_api_key": 401,
}


class StreamError(UpstreamError):
    """The provider's own error, after output had begun."""

    def __init__(self, provider: Provider, error: dict[str, Any], delivered: bool) -> None:
        message = str(error.get("message") or f"The provider `{provider.name}` failed in mid-stream.")
        super().__init__(provider.scrub(message.encode()).decode(), retryable=False)
        self.stands_for = _status_of(error)
        self.delivered = delivered
        """Whether the caller already has it, in a form on which every client raises."""
        if isinstance(code := error.get("code"), str) and re.fullmatch(r"[a-z_]{1,64}", code):
            self.code = code


def is_the_targets_fault(error: BaseException | None) -> bool:
    """As opposed to the request's, which any other target would refuse too."""
    if not isinstance(error, UpstreamError):
        return False
    status = error.stands_for if isinstance(error, StreamError) else error.status
    if status == 400 and error.reply is not None:
        return _is_about_our_account(error.reply.body) is not None
    return status >= 500 or status in (402, 408, 429)


def tells_of_its_health(error: BaseException) -> bool:
    reply = getattr(error, "reply", None)
    return is_the_targets_fault(error) and not (reply and _is_too_large_for_a_quota(reply.body))


def error_reply(provider: Provider, status: int, headers: CIMultiDict[str], body: bytes) -> UpstreamError:
    name = f"The provider `{provider.name}`"
    # Passed on, these would tell the caller that its own key is wrong. Other 403s are about the request.
    if status in (401, 407) or (status == 403 and (not body or _ABOUT_CREDENTIALS.search(body))):
        return UpstreamError(f"{name} refused the gateway's credential (HTTP {status}).", retryable=False)
    if status < 400:
        # A client would follow it, and take its key along.
        return UpstreamError(
            f"{name} answered with a redirect (HTTP {status}); check its base_url.", retryable=False
        )
    retryable = status in (408, 429) or (status >= 500 and status != 501)
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    for header, value in list(headers.items()):
        if provider.scrub(raw := value.encode(errors="surrogateescape")) != raw:
            headers.popall(header, None)
    return UpstreamError(
        f"{name} answered HTTP {status}.",
        status=status,
        retryable=retryable and b'"insufficient_quota"' not in body,
        retry_after=_wait_hint(headers),
        reply=Reply(status=status, headers=headers, body=provider.scrub(body)),
    )


def opening_error(provider: Provider, headers: CIMultiDict[str], error: dict[str, Any]) -> UpstreamError:
    """A 200 whose first event is an error becomes the HTTP error that it stands for."""
    headers["content-type"] = "application/json"
    body = {"type": "error", "error": error | {"code": error.get("code") or "upstream_error"}}
    return error_reply(provider, _status_of(error), headers, msgspec.json.encode(body))


def _status_of(error: dict[str, Any]) -> int:
    if isinstance(code := error.get("code"), int) and 400 <= code < 600:
        return code
    known = _STATUS_OF_ERROR.get(str(code)) or _STATUS_OF_ERROR.get(str(error.get("type")))
    return known or (400 if _is_about_the_request(str(code)) else 502)


def _wait_hint(headers: CIMultiDict[str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            if math.isfinite(seconds := float(headers.get(name, "")) / per_second):
                return max(seconds, 0)
        except ValueError:
            continue
    try:
        return max(parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
