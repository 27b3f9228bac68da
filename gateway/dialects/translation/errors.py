"""Puts a provider's error in the shape, and the words, that a client of another dialect knows."""

import re
from typing import Any

from gateway.dialects.common.dialect import Dialect
from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode, encode
from middleware.errors import Failure

_MAX_MESSAGE = 4_000
_is_code = re.compile(r"[a-z_]{1,64}").fullmatch
# By these two, Codex and Claude Code know to compact.
_TOO_LONG_CODE = "context_length_exceeded"
_TOO_LONG_WORDS = "prompt is too long"
_is_too_long = re.compile(
    rf"(?i){_TOO_LONG_CODE}|{_TOO_LONG_WORDS}|maximum context length|exceeds the (?:available )?context"
).search


def translated_error(body: bytes, status: int, client: Dialect, request_id: str) -> bytes:
    """Returns the body of a provider's HTTP error, whatever its shape, in the client's dialect."""
    error = _error_in(body)
    said = error.get("message") or body.decode(errors="replace").strip()
    message = str(said)[:_MAX_MESSAGE] or f"The provider answered HTTP {status}."
    code = str(error.get("code"))
    failure = Failure(message, code=code if _is_code(code) else "upstream_error", status=status)
    mark_if_too_long(failure)
    return encode(client.error_body(failure, request_id))


def mark_if_too_long(failure: Failure) -> None:
    """Gives a failure that is about the prompt's length the code and the words that clients look for."""
    if failure.status == 400 and _is_too_long(f"{failure.code} {failure.message}"):
        failure.code = _TOO_LONG_CODE
        if _TOO_LONG_WORDS not in failure.message:
            failure.message = f"{_TOO_LONG_WORDS}: {failure.message}"


def _error_in(body: bytes) -> Json:
    try:
        whole: Any = decode(b'{"body":%b}' % body)["body"]
        if isinstance(whole, list):  # As Gemini sends it.
            whole = whole[0]
        error = whole.get("error") or whole
    except SHAPE_ERRORS:
        return {}
    return error if isinstance(error, dict) else {"message": error}
