"""An MCP server's tools, through the official SDK. It is imported only if the config has such a server."""

import asyncio
import hashlib
import logging
import re
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import mcp
import msgspec
import pydantic
from mcp.client.streamable_http import streamable_http_client

from gateway.config import schema
from gateway.tools.schemas import checker_of
from middleware import ToolCall, UpstreamError
from middleware.messages import plain
from middleware.tools import Tool, ToolError, Unanswered, is_tool_name

MAX_TOOLS = 1_000
_CONNECT_SECONDS = 30
_RELIST_SECONDS = 30
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 30
_INTERNAL_ERROR = -32603
_MAX_EVENT = 16 * 2**20

log = logging.getLogger("scallion.tools")


class McpServer:
    """One task owns the connection, as the SDK requires, and makes it again when it is lost.

    The tools stay listed while it is down, so that a model is told why a call failed.
    """

    def __init__(
        self,
        name: str,
        section: schema.Tool,
        folder: Path,
        options: Callable[[str], dict[str, Any]],
        scrub: Callable[[str], str],
        on_change: Callable[[], None],
    ) -> None:
        self.tools: dict[str, Tool] = {}
        self.tried = asyncio.Event()
        self._name, self._section, self._folder = name, section, folder
        self._options, self._scrub, self._on_change = options, scrub, on_change
        self._client: mcp.Client | None = None
        self._by_handshake = False
        self._listed: dict[str, Any] = {}
        self._stirred = asyncio.Event()
        """To connect now, or to list the tools again."""
        self._attempt_ended = asyncio.Event()

    async def keep_connected(self) -> None:
        pause, failing = _SHORTEST_PAUSE, False
        while True:
            began = time.monotonic()
            try:
                await self._serve()
            except Exception as error:
                failing = failing and self._client is None
                # Some older servers hang or exit at the newer opening, instead of refusing it.
                self._by_handshake = self._client is None and not self._by_handshake
                if not failing:
                    log.error(
                        "the MCP server `%s` is down, and will be tried again: %s", self._name, _cause(error)
                    )
                failing = True
            finally:
                self._client = None
                self._end_attempt()
            pause = (
                _SHORTEST_PAUSE
                if time.monotonic() - began > _LONGEST_PAUSE
                else min(2 * pause, _LONGEST_PAUSE)
            )
            await asyncio.sleep(_SHORTEST_PAUSE)
            await self._until_stirred(pause)

    def hurry(self) -> None:
        if self._client is None:
            self._stirred.set()

    async def _serve(self) -> None:
        async with AsyncExitStack() as opened:
            async with asyncio.timeout(_CONNECT_SECONDS):
                client = await opened.enter_async_context(await self._new_client(opened))
                listed = await self._list(client)
            await self._adopt(listed)
            self._client = client
            self._end_attempt()
            while True:
                await self._until_stirred(_RELIST_SECONDS)
                if self._client is None:
                    return
                async with asyncio.timeout(_CONNECT_SECONDS):
                    listed = await self._list(client)
                await self._adopt(listed)

    async def _new_client(self, opened: AsyncExitStack) -> mcp.Client:
        first, *arguments = self._section.mcp or [""]
        server: Any
        if schema.is_url(first):
            http = httpx2.AsyncClient(
                headers=self._section.headers,
                timeout=httpx2.Timeout(None, connect=10),
                limits=httpx2.Limits(max_connections=None),
                trust_env=False,
            )
            await opened.enter_async_context(http)
            # One request's failure must not end the others that are in flight.
            server = streamable_http_client(
                first, http_client=http, max_sse_event_size=_MAX_EVENT, keep_open_on_network_error=True
            )
        else:
            server = mcp.StdioServerParameters(
                command=first, args=arguments, env=self._section.env, cwd=self._folder
            )
        return mcp.Client(
            server,
            mode="legacy" if self._by_handshake else "auto",
            cache=None,
            message_handler=self._on_message,
        )

    async def _on_message(self, message: Any) -> None:
        if getattr(message, "method", "") == "notifications/tools/list_changed":
            self._stirred.set()

    async def _list(self, client: mcp.Client) -> dict[str, Any]:
        listed: dict[str, Any] = {}
        cursor: str | None = None
        cursors: set[str | None] = set()
        while cursor not in cursors and len(listed) < MAX_TOOLS and len(cursors) < MAX_TOOLS:
            cursors.add(cursor)
            page = await client.list_tools(cursor=cursor)
            listed |= {tool.name: tool for tool in page.tools[: MAX_TOOLS - len(listed)]}
            cursor = page.next_cursor or None
        return listed

    async def _adopt(self, listed: dict[str, Any]) -> None:
        if listed == self._listed:
            return
        tools = {}
        for name, tool in sorted(listed.items()):
            await asyncio.sleep(0)  # checking a schema takes milliseconds, and calls are in flight
            ours = _name_for_models(f"{self._name}__{name}")
            try:
                unchanged = self._listed.get(name) == tool and self.tools.get(ours)
                tools[ours] = unchanged or self._tool(ours, tool)
            except ValueError as error:
                log.warning("the tool `%s` is left out: %s", ours, error)
        self._listed, self.tools = listed, tools
        self._on_change()

    def _tool(self, ours: str, tool: Any) -> Tool:
        parameters = {"type": "object", "properties": {}} | tool.input_schema
        run, check = partial(self._call, tool.name), checker_of(parameters)
        made = Tool(ours, plain(tool.description or ""), parameters, run, check, **self._options(tool.name))
        made.listing = _as_sent(tool)
        return made

    async def _call(self, name: str, call: ToolCall) -> Any:
        for _ in range(2):
            client = await self._connected()
            try:
                result = await client.call_tool(name, call.arguments)
            except mcp.SessionNotFoundError:  # it has restarted, and turned the call away unread
                self._drop(client)
                continue
            except mcp.ConnectionClosedError:
                self._stirred.set()  # listing its tools shows whether it is still there
                raise Unanswered(f"The MCP server `{self._name}` broke off its answer.") from None
            except mcp.MCPError as error:
                if error.code == _INTERNAL_ERROR:
                    raise UpstreamError(
                        f"The MCP server `{self._name}` failed: {self._scrub(str(error))}"
                    ) from None
                raise ToolError(f"The MCP server `{self._name}` refused: {self._scrub(str(error))}") from None
            if result.is_error:
                raise ToolError(self._scrub(_text(result)) or "The tool failed.")
            return _text(result) if call.turn else _as_sent(result, "content", "structured_content")
        raise UpstreamError(f"Not run: the MCP server `{self._name}` keeps forgetting its session.")

    async def _connected(self) -> mcp.Client:
        # An attempt that was under way may have begun before the server was back.
        for _ in range(2):
            if self._client is None:
                self._stirred.set()
                await self._attempt_ended.wait()
        if self._client is None:
            raise UpstreamError(f"Not run: the MCP server `{self._name}` is down.")
        return self._client

    def _drop(self, client: mcp.Client) -> None:
        if self._client is client:
            self._client = None
            self._stirred.set()

    def _end_attempt(self) -> None:
        self.tried.set()
        self._attempt_ended.set()
        self._attempt_ended = asyncio.Event()

    async def _until_stirred(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stirred.wait()
        self._stirred.clear()


def _name_for_models(name: str) -> str:
    """MCP allows dots, slashes and longer names than providers do."""
    if is_tool_name(name):
        return name
    mark = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:57]}_{mark}"


def _as_sent(model: pydantic.BaseModel, *only: str) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, include=set(only) or None)


def _text(result: Any) -> str:
    parts = []
    for block in result.content:
        text = getattr(block, "text", None) or getattr(getattr(block, "resource", None), "text", None)
        if block.type == "resource_link":
            text = f"[A link: {block.uri}]"
        parts.append(text or "" if text or block.type == "text" else f"[Left out: {block.type} content.]")
    if not parts and result.structured_content is not None:
        return msgspec.json.encode(result.structured_content).decode()
    return "\n".join(parts)


def _cause(error: BaseException) -> str:
    """Only its kind, since the SDK's messages can have the URL."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"it did not answer in {_CONNECT_SECONDS} s"
    if isinstance(error, pydantic.ValidationError):
        return f"its answer is not valid at {'.'.join(map(str, error.errors()[0]['loc']))}"
    if isinstance(error, FileNotFoundError):
        return "its command was not found"
    return getattr(error, "strerror", None) or type(error.__cause__ or error).__name__
