"""`scallion demo`: the real gateway in front of a stand-in for a model, both on loopback."""

import asyncio
import secrets
import socket
from pathlib import Path
from typing import BinaryIO

import msgspec
from aiohttp import web

from gateway import process
from gateway.app import Gateway
from gateway.config.load import loads
from gateway.dialects import CHAT, MESSAGES, RESPONSES
from middleware import Request, Usage
from middleware.context import tokens_in

_SAYS = "Hello from Scallion's demo model. I am not an AI: I always say this, and the gateway meters it."
_DIALECTS = {dialect.path: dialect for dialect in (CHAT, RESPONSES, MESSAGES)}

_CONFIG = """
listen: 127.0.0.1:{port}
admin: {{listen: "127.0.0.1:{admin_port}", key: demo-admin-key}}
drain: 2s
providers:
  demo: {{base_url: "http://127.0.0.1:{model_port}", dialects: [chat, responses, messages]}}
models:
  demo: &demo
    targets: [{{provider: demo}}]
    price: {{input: 3, output: 15}}
  "*": *demo
org:
  limits: {{requests: 6000/min, tokens: 20M/min, concurrency: 100}}
  budget: {{usd: 500/month}}
teams:
  search:
    limits: {{requests: 600/min}}
    budget: {{usd: 100/month}}
    keys:
      agents: {{secret: demo-search-key}}
      slow: {{secret: demo-slow-key, limits: {{requests: 3/min}}}}
  interns:
    budget: {{usd: 0.001/day}}
    keys:
      agents: {{secret: demo-interns-key}}
"""

_TOUR = """\
Scallion's demo is at {url}, and its admin listener at {admin_url}.
The model is a stand-in that always says the same, under any name. Nothing is saved. Ctrl-C stops it.

In another terminal:

  ask() {{ curl -s {url}/v1/chat/completions -H "Authorization: Bearer $1" \\
    -d '{{"model": "demo", "messages": [{{"role": "user", "content": "Hello"}}]}}'; echo; }}

  ask demo-search-key                                # a call
  for i in 1 2 3 4; do ask demo-slow-key; done       # 3 a minute: the fourth is refused
  for i in 1 2 3 4; do ask demo-interns-key; done    # $0.001 a day: the budget runs out

  curl -s {url}/v1/usage -H "Authorization: Bearer demo-search-key"
  curl -s {admin_url}/admin/usage -H "Authorization: Bearer demo-admin-key"
  curl -s {admin_url}/metrics | grep ^gateway_

Or point an agent at it:

  export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY=demo-search-key
  export ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY=demo-search-key

The access log follows.
"""


async def run(port: int | None, admin_port: int | None, log_to: BinaryIO) -> None:
    model = web.ServerRunner(web.Server(_answer, handler_cancellation=True, access_log=None))
    await model.setup()
    try:
        await web.TCPSite(model, "127.0.0.1", 0).start()
        config = _CONFIG.format(
            port=_if_free(8080) if port is None else port,
            admin_port=_if_free(8081) if admin_port is None else admin_port,
            model_port=model.addresses[0][1],
        )
        gateway = Gateway(loads(config.encode(), Path("demo"), {}), log_to=log_to, keep_spend=False)
        await process.serve(
            gateway, lambda: print(_TOUR.format(url=gateway.url, admin_url=gateway.admin_url), flush=True)
        )
    finally:
        await model.cleanup()


async def _answer(http_request: web.BaseRequest) -> web.StreamResponse:
    request = Request(await http_request.content.read())
    usage, reply_id = Usage(tokens_in(len(request.body)), tokens_in(len(_SAYS))), secrets.token_hex(12)
    if http_request.path.endswith("_tokens"):
        return _json({"input_tokens": usage.input_tokens})
    if (dialect := _DIALECTS.get(http_request.path)) is None:
        return _json({"error": {"message": "The demo model keeps nothing.", "code": "not_found"}}, 404)
    if not request.get("stream"):
        return _json(dialect.say(_SAYS, request.get("model"), reply_id, usage))
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(http_request)
    for event in dialect.say_in_events(_SAYS, request, reply_id, usage):
        await asyncio.sleep(0.02)
        await response.write(event)
    return response


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(value), content_type="application/json")


def _if_free(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port
