"""Refuses what the real providers refuse. It imports nothing of the gateway, so that each checks the other.

assert violation("messages", "claude-opus-5-5", seen.json, seen.headers) is None
provider.otherwise = strictly(answer())
"""

from aiohttp import web

from tests.support.strict import claude, gpt
from tests.support.strict.shapes import Refused
from tests.support.strict.thinking import signed_thinking

__all__ = ["signed_thinking", "strictly", "violation"]


def violation(dialect, model, body, headers=None, *, own_signatures=False):
    """The message of the 400 that the provider would answer, or None.

    `dialect` is "messages" for Anthropic, "responses" or "chat" for OpenAI, or "template" for a chat server
    whose template takes a system message only at the start. Without `headers`, no beta is asked for.
    With `own_signatures`, Claude takes only the thinking that `signed_thinking` made.
    """
    if headers is not None:
        headers = {name.lower(): value for name, value in headers.items()}
    try:
        if dialect == "messages":
            claude.check(model, body, headers, own_signatures=own_signatures)
        elif dialect == "template":
            gpt.check_template(body)
        else:
            {"chat": gpt.check_chat, "responses": gpt.check_responses}[dialect](model, body)
    except Refused as refused:
        return str(refused)
    return None


def strictly(action, *, template=False, own_signatures=False, refused=None):
    """A `Provider`'s action that answers 400 where a real one would, and notes why in the list `refused`."""

    async def checked(request, seen):
        body = seen.json
        dialect = "template" if template else seen.dialect
        message = violation(dialect, body["model"], body, seen.headers, own_signatures=own_signatures)
        if message is None:
            return await action(request, seen)
        if refused is not None:
            refused.append(message)
        error = {"type": "invalid_request_error", "message": message}
        if dialect == "messages":
            return web.json_response({"type": "error", "error": error, "request_id": "req_1"}, status=400)
        return web.json_response({"error": error | {"param": None, "code": None}}, status=400)

    return checked
