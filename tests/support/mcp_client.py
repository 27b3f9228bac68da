"""The official MCP client on `/mcp`, and a config that offers it tools."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from tests.support import toys
from tests.support.agents import hosting
from tests.support.gateway import KEY

SHOP = {
    "python": None,
    "mcp": [sys.executable, str(Path(toys.__file__).with_name("mcp_server.py"))],
    "env": {"WITH_CARD": "1"},
}


def offering(tools, team=None):
    return hosting(tools, team={"tools": ["*"], **(team or {})})


@asynccontextmanager
async def connected(gateway, mode="auto", key=KEY, **options):
    async with (
        httpx2.AsyncClient(headers={"authorization": f"Bearer {key}"}, trust_env=False, **options) as http,
        mcp.Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


def text_of(result):
    return "Error: " * result.is_error + "".join(each.text for each in result.content if each.type == "text")


async def called(gateway, name, arguments, key=KEY):
    async with connected(gateway, key=key) as client:
        return await client.call_tool(name, arguments)
