"""A provider's error, in the shape that a client of another dialect reads."""

import re
from contextlib import suppress
from typing import Any

from gateway.dialects.base import Dialect
from gateway.dialects.conversation.base import decode, encode
from middleware.errors import Failure

_LONGEST_MESSAGE = 4_000
_is_code = re.compile(r"[a-z_]{1,64}").fullmatch
_TOO_LONG_CODE, _TOO_LONG_WORDS = "context_length_exceeded", "prompt is too long"
"""By these Codex and Claude Code know to compact."""
_is_too_long = re.compile(
    rf"(?i){_TOO_LONG_CODE}|{_TOO_LONG_WORDS}|maximum context length|exceeds the (?:available )?context"
).search


def translated_error(body: bytes, status: int, client: Dialect, request_id: str) -> bytes:
    error: Any = {}
    with suppress(ValueError, RecursionError, LookupError, AttributeError):
        whole = decode(b'{"body":%b}' % body)["body"]
        whole = whole[0] if isinstance(whole, list) else whole  # as Gemini sends it
        error = whole.get("error") or whole
    error = error if isinstance(error, dict) else {"message": error}
    said = error.get("message") or body.decode(errors="replace").strip()
    message = str(said)[:_LONGEST_MESSAGE] or f"The provider answered HTTP {status}."
    code = code if _is_code(code := str(error.get("code"))) else "upstream_error"
    return encode(client.error_body(in_common_terms(Failure(message, code=code, status=status)), request_id))


def in_common_terms(failure: Failure) -> Failure:
    if failure.status == 400 and _is_too_long(f"{failure.code} {failure.message}"):
        failure.code = _TOO_LONG_CODE
        if _TOO_LONG_WORDS not in failure.message:
            failure.message = f"{_TOO_LONG_WORDS}: {failure.message}"
    return failure
