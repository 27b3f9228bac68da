"""`scallion demo`: the real gateway in front of a stand-in for a model, both on loopback."""

import asyncio
import io
import socket
from pathlib import Path
from typing import Any, BinaryIO

from aiohttp import web

from gateway.cli.demo import stand_in, traffic
from gateway.config.load import loads
from gateway.runtime import process
from gateway.runtime.gateway import Gateway

_MADE_UP = (b'"team":"research"', b'"team":"support"', b'"team":"billing"')

_CONFIG = """
listen: 127.0.0.1:{port}
admin: {{listen: "127.0.0.1:{admin_port}", key: demo-admin-key}}
drain: 2s
drain_delay: 0s
providers:
  demo: {{base_url: "http://127.0.0.1:{model_port}", dialects: [chat, responses, messages]}}
  flaky: {{base_url: "http://127.0.0.1:{model_port}/flaky", dialects: [chat]}}
models:
  demo: &demo
    targets: [{{provider: demo}}]
    price: {{input: 3, output: 15}}
  demo-small: {{targets: [{{provider: flaky}}, {{provider: demo}}], price: {{input: 1, output: 5}}}}
  demo-large: {{targets: [{{provider: demo}}], price: {{input: 10, output: 50}}}}
  "*": *demo
tools:
  refund: {{python: "gateway.cli.demo.stand_in:refund"}}
policy:
  - {{tool: refund, arguments: {{usd: {{gt: 50}}}}, effect: require_approval, reason: More than $50}}
agents:
  refunds: {{model: demo, tools: [refund]}}
org:
  limits: {{requests: 6000/min, tokens: 20M/min, concurrency: 100}}
  budget: {{usd: 1500/month}}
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
  research:
    budget: {{usd: 650/month}}
    keys: {{agents: {{secret: demo-research-key}}}}
  support:
    agents: [refunds]
    budget: {{usd: 250/month}}
    keys: {{agents: {{secret: demo-support-key}}}}
  billing:
    limits: {{requests: 6/min}}
    budget: {{usd: 100/month}}
    keys: {{agents: {{secret: demo-billing-key}}}}
"""

_TOUR = """\
Scallion's demo is at {url}, and its admin listener at {admin_url}.
The model is a stand-in that always says the same, under any name. Nothing is saved. Ctrl-C stops it.

The console is at {admin_url}/ and its key is demo-admin-key.{about_traffic}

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

The access log of your own calls follows.
"""


class _OwnCallsOnly(io.RawIOBase):
    def __init__(self, output: BinaryIO) -> None:
        self._output = output

    def write(self, data: Any) -> int:
        for line in bytes(data).splitlines(keepends=True):
            if not any(team in line for team in _MADE_UP):
                self._output.write(line)
        return len(data)


async def run(port: int | None, admin_port: int | None, with_traffic: bool, log_to: BinaryIO) -> None:
    model = web.ServerRunner(web.Server(stand_in.answer, handler_cancellation=True, access_log=None))
    chores: list[asyncio.Task[None]] = []

    async def make_traffic() -> None:
        await traffic.invent_a_past(gateway.services.stores.ledger)
        await traffic.keep_calling(gateway.url)

    def on_ready() -> None:
        about = "\nThree made-up teams keep calling, and their past days' spend is invented." * with_traffic
        print(_TOUR.format(url=gateway.url, admin_url=gateway.admin_url, about_traffic=about), flush=True)
        if with_traffic:
            chores.append(asyncio.create_task(make_traffic()))

    await model.setup()
    try:
        await web.TCPSite(model, "127.0.0.1", 0).start()
        config = _CONFIG.format(
            port=_if_free(8080) if port is None else port,
            admin_port=_if_free(8081) if admin_port is None else admin_port,
            model_port=model.addresses[0][1],
        )
        log: Any = _OwnCallsOnly(log_to)
        gateway = Gateway(loads(config.encode(), Path("demo"), {}), log_to=log, keep_spend=False)
        await process.serve(gateway, on_ready)
    finally:
        for chore in chores:
            chore.cancel()
        await asyncio.gather(*chores, return_exceptions=True)
        await model.cleanup()


def _if_free(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port
