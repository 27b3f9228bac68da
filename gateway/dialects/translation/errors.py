"""Reads a provider's error, whatever its shape, and puts it in the shape and words that a client knows."""

import re
from typing import Any

from gateway.dialects.common.conversation import ConversationDialect
from gateway.dialects.common.dialect import Dialect
from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode, encode
from gateway.dialects.profiles.replies import is_account_code, says_too_long
from middleware.errors import PROMPT_TOO_LONG, Failure

_MAX_MESSAGE = 4_000
_MAX_BODY = 2**20
"""A larger error is not decoded."""
_is_code = re.compile(r"[a-z_]{1,64}").fullmatch
# By these words Claude Code knows to compact, as Codex does by the code.
_TOO_LONG_WORDS = "prompt is too long"
_is_in_anthropics_words = re.compile(rf"(?i){_TOO_LONG_WORDS}|`max_tokens` exceed context limit").search


def error_in(body: bytes) -> Json:
    """Returns the object that describes the error in a body. It is empty if there is none."""
    if len(body) > _MAX_BODY:
        return {}
    try:
        whole: Any = decode(b'{"body":%b}' % body)["body"]
        if isinstance(whole, list):  # As Gemini sends it.
            whole = whole[0]
        error = whole.get("error") or whole.get("detail") or whole
    except SHAPE_ERRORS:
        return {"message": body[:_MAX_MESSAGE].decode(errors="replace").strip()}
    return error if isinstance(error, dict) else {"message": error}


def is_too_long(error: Json, status: int) -> bool:
    """Whether an error says that the prompt doesn't fit the model. Some servers call that their own fault."""
    if status not in (400, 413, 422, 500, 502):
        return False
    # OpenRouter has its provider's own words in `metadata`.
    said = [str(error.get(name))[:_MAX_MESSAGE] for name in ("code", "type", "message", "metadata")]
    return says_too_long(" ".join(said)) is not None


def needs_rewording(error: Json, status: int, client: Dialect | None) -> bool:
    """Whether an error is about the prompt's length, and a client would not know it as it stands."""
    if not isinstance(client, ConversationDialect) or not is_too_long(error, status):
        return False
    if client.name == "messages":
        return status != 400 or not _is_in_anthropics_words(str(error.get("message")))
    return status != 400 or error.get("code") != PROMPT_TOO_LONG


def mark_too_long(failure: Failure) -> None:
    """Gives a failure the status, the code and the words by which clients know that a prompt is too long."""
    failure.status = 400
    failure.code = PROMPT_TOO_LONG
    if _TOO_LONG_WORDS not in failure.message:
        failure.message = f"{_TOO_LONG_WORDS}: {failure.message}"


def too_long_body(error: Json, client: Dialect) -> bytes:
    """Returns the client's own error for a prompt that is too long, with the provider's other fields."""
    failure = Failure(str(error.get("message", ""))[:_MAX_MESSAGE], code="", status=400)
    mark_too_long(failure)
    body = client.error_body(failure, "")
    body["error"] = error | body["error"]
    return encode(body)


def translated_error(body: bytes, status: int, client: Dialect, request_id: str) -> bytes:
    """Returns the body of a provider's HTTP error in the client's dialect."""
    error = error_in(body)
    said = error.get("message") or body[:_MAX_MESSAGE].decode(errors="replace").strip()
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter's own words name no cause.
        said = f"{said}: {metadata['raw']}"
    message = str(said)[:_MAX_MESSAGE] or f"The provider answered HTTP {status}."
    failure = Failure(message, code=code_of(error), status=status)
    if is_too_long(error, status):
        mark_too_long(failure)
    return encode(client.error_body(failure, request_id))


def code_of(error: Json) -> str:
    """Returns the code to pass on for a provider's error."""
    code = str(error.get("code"))
    for name in (code, str(error.get("type"))):
        if is_account_code(name):  # Failover reads the error once it has been translated.
            return name
    return code if _is_code(code) else "upstream_error"
