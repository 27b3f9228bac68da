"""What the demo has in place of a model."""

import asyncio
import random
import secrets

import msgspec
from aiohttp import web

from gateway.dialects import CHAT, MESSAGES, RESPONSES
from middleware import Request, Usage
from middleware.context import tokens_in

_SAYS = "Hello from Scallion's demo model. I am not an AI: I always say this, and the gateway meters it."
_DIALECTS = {dialect.path: dialect for dialect in (CHAT, RESPONSES, MESSAGES)}
_FLAKY = "/flaky"
"""A base path under which some calls fail."""


async def answer(http_request: web.BaseRequest) -> web.StreamResponse:
    request, path = Request(await http_request.content.read()), http_request.path.removeprefix(_FLAKY)
    usage, reply_id = Usage(tokens_in(len(request.body)), tokens_in(len(_SAYS))), secrets.token_hex(12)
    if path != http_request.path and random.random() < 0.2:
        return _json({"error": {"message": "This demo provider fails now and then."}}, 503)
    if path.endswith("_tokens"):
        return _json({"input_tokens": usage.input_tokens})
    if (dialect := _DIALECTS.get(path)) is None:
        return _json({"error": {"message": "The demo model keeps nothing.", "code": "not_found"}}, 404)
    if not request.get("stream"):
        whole = dialect.say(_SAYS, request.get("model"), reply_id, usage)
        if dialect is CHAT and b'"name":"refund"' in request.body and b'"tool_call_id"' not in request.body:
            arguments = msgspec.json.encode(
                {"order": f"A-{random.randrange(1000, 9999)}", "usd": 120}
            ).decode()
            call = {
                "id": reply_id,
                "type": "function",
                "function": {"name": "refund", "arguments": arguments},
            }
            whole["choices"][0]["message"] = {"role": "assistant", "tool_calls": [call]}
        return _json(whole)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(http_request)
    for event in dialect.say_in_events(_SAYS, request, reply_id, usage):
        await asyncio.sleep(0.02)
        await response.write(event)
    return response


def refund(order: str, usd: float) -> str:
    """Pretends to refund an order."""
    return f"Order {order} would have been refunded ${usd:g}."


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(value), content_type="application/json")
