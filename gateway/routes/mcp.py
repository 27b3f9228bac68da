"""Serves both of MCP's generations through the official SDK, with no session, so any replica can answer."""

import asyncio
import contextvars
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from importlib.metadata import version
from typing import Any, Self

import mcp
import mcp_types as types
from aiohttp import web
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from multidict import CIMultiDict

from gateway.http.body import read_body
from gateway.proxy.call import ProxiedCall
from gateway.tools.schemas import checker_of
from middleware import Reply, ToolCall
from middleware.agents.layers.tool_gate import ToolGate
from middleware.agents.layers.tool_run import describe_failure, for_its_reader
from middleware.agents.runner import Runner
from middleware.context import ToolCallState
from middleware.errors import Failure
from middleware.governance.approvals import identity_of
from middleware.messages import ToolUse
from middleware.tools import NotRun, Pause, Tool, ToolError, ToolSource, is_content, text_of_result

_NOT_FOR_THE_SDK = (b"authorization", b"x-api-key", b"content-length", b"content-encoding")
_META = "scallion/"


class _Exchange:
    """One HTTP request. The SDK may run its handlers in a task of its own."""

    def __init__(self, call: ProxiedCall) -> None:
        self.call = call
        self.task: asyncio.Task[types.CallToolResult] | None = None
        self.over = False
        self.context = contextvars.copy_context()


class McpEndpoint:
    def __init__(self, teams: Mapping[str, ToolSource], runner: Runner, max_body: int) -> None:
        self._teams, self._runner, self._max_body = teams, runner, max_body
        self._gate = gate = ToolGate(runner.oversight)
        self.stack = runner.tool_stack(gate)
        self._chain = self.stack.run(gate)
        server: Server[Any] = Server(
            "scallion", version=version("scallion"), on_list_tools=self._list, on_call_tool=self._call
        )
        self._manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=max_body
        )

    async def __aenter__(self) -> Self:
        """The SDK's task group would wrap whatever is raised inside it, so it has a task of its own."""
        self._stopping, running = asyncio.Event(), asyncio.Event()

        async def run() -> None:
            async with AsyncExitStack() as opened:
                opened.callback(running.set)
                await opened.enter_async_context(self._manager.run())
                running.set()
                await self._stopping.wait()

        self._task = asyncio.create_task(run())
        await running.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        await self._task

    async def handle(self, request: web.BaseRequest, call: ProxiedCall) -> Reply:
        if request.method != "POST":
            return Reply(status=405, headers=CIMultiDict({"allow": "POST"}))
        unread = [{"type": "http.request", "body": await read_body(request, self._max_body)}]
        reply, exchange = Reply(status=500), _Exchange(call)
        headers = [
            (name.lower(), value)
            for name, value in request.raw_headers
            if name.lower() not in _NOT_FOR_THE_SDK
        ]
        scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b"", "headers": headers}

        async def receive() -> Any:
            return unread.pop() if unread else await asyncio.Future()  # a hang-up cancels the handler

        async def send(message: Any) -> None:
            reply.status = message.get("status", reply.status)
            reply.headers.extend(
                (name.decode(), value.decode()) for name, value in message.get("headers", ())
            )
            reply.body += message.get("body", b"")

        try:
            await self._manager.handle_request(scope | {"exchange": exchange}, receive, send)
        finally:
            exchange.over = True
            if exchange.task is not None and exchange.task.cancel():
                await asyncio.wait((exchange.task,))
        return reply

    def _tools_of(self, context: Any) -> Mapping[str, Tool]:
        source = self._teams.get(context.request.scope["exchange"].call.team)
        return source.tools() if source else {}

    async def _list(self, context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[*map(_listed, self._tools_of(context).values())])

    async def _call(self, context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        exchange: _Exchange = context.request.scope["exchange"]
        asker, tools = exchange.call, self._tools_of(context)
        tool = tools.get(params.name)
        arguments = ToolUse("", "", text_of_result(params.arguments or {})).parsed()
        call = ToolCall.of(
            asker.identity,
            session=asker.session,
            request_id=asker.request_id,
            run=ToolCallState(host=self._runner, tools=tools),
            tool=params.name,
            arguments=arguments or {},
            idempotent=tool is not None and tool.idempotent,
            cacheable=tool is not None and tool.cacheable,
            id=asker.request_id,
            idempotency_key=asker.request_id,
        )
        if tool is None or arguments is None or exchange.over:
            self._runner.count_unrun(call)
            cause = (
                "The arguments are nested too deeply."
                if tool
                else f"Your team has no tool `{params.name[:100]}`."
            )
            raise mcp.MCPError(types.INVALID_PARAMS, cause)
        # The SDK cancels again at every await, which would keep layers from unwinding.
        exchange.task = asyncio.create_task(self._run(call, tool, asker), context=exchange.context)
        await asyncio.wait((exchange.task,))
        if exchange.task.cancelled():
            raise mcp.MCPError(types.INTERNAL_ERROR, "The call was cancelled.")
        return exchange.task.result()

    async def _run(self, call: ToolCall, tool: Tool, asker: ProxiedCall) -> types.CallToolResult:
        asker.tool_outcome = tool.name, "cancelled"
        try:
            if self._gate.may_hold(call):
                call.run.approval_key = identity_of(call.team, call.key, call.tool, call.arguments)
                await self._runner.recall_approvals(call)
            result = _result(call, tool, await self._chain(call))
            if call.run.altered:
                _require_its_schema(tool, result)
        except Pause as pause:
            error, text = {"code": "approval_pending", "approval": pause.pending.id}, _how_to_go_on(pause)
        except Exception as failure:
            error, text = _fields_of(failure), for_its_reader(call, tool, describe_failure(call, failure))
        else:
            asker.tool_outcome = tool.name, "ok"
            return result
        asker.tool_outcome = tool.name, error["code"]
        return types.CallToolResult(
            content=[types.TextContent(text=text)], is_error=True, _meta={f"{_META}error": error}
        )


def _listed(tool: Tool) -> types.Tool:
    own = {
        "description": tool.description,
        **({"annotations": {"idempotentHint": True}} if tool.idempotent else {}),
    }
    # `execution` would promise tasks, which are not passed on.
    given = {name: value for name, value in tool.listing.items() if name != "execution"}
    return types.Tool.model_validate((given or own) | {"name": tool.name, "inputSchema": tool.parameters})


def _result(call: ToolCall, tool: Tool, returned: Any) -> types.CallToolResult:
    if is_content(call, returned):
        note = [{"type": "text", "text": call.run.note}] if call.run.note else []
        with suppress(ValueError):  # an approver or a layer may have made anything of it
            return types.CallToolResult.model_validate(returned | {"content": [*returned["content"], *note]})
    return types.CallToolResult(
        content=[types.TextContent(text=for_its_reader(call, tool, text_of_result(returned)))]
    )


def _require_its_schema(tool: Tool, result: types.CallToolResult) -> None:
    """A client raises on a result that doesn't fit, and its model would never read it."""
    if (schema := tool.listing.get("outputSchema")) is not None:
        try:
            # As a member, since it need not be an object; with an id, so that its own `$ref`s hold.
            check = checker_of({"properties": {"result": {"$id": "urn:output"} | schema}})
            check({"result": result.structured_content})
        except ValueError:
            text = "\n".join(each.text for each in result.content if each.type == "text")
            raise ToolError(
                f"The tool ran, and its result was changed so that it doesn't fit its schema: {text}"
            ) from None


def _how_to_go_on(pause: Pause) -> str:
    state = "Not run yet." if pause.point == "tool_call" else "The tool ran, and its result is held."
    return (
        f"{state} {pause.reason} The approval's id is {pause.pending.id}. "
        "Once a person has approved it, make exactly the same call again."
    )


def _fields_of(error: Exception) -> dict[str, Any]:
    if not isinstance(error, Failure):
        return {"code": "internal_error"}
    fields = {"limit": getattr(error, "limit", None), "retry_after": error.retry_after}
    code = "invalid_request" if isinstance(error, NotRun) else error.code
    return {"code": code} | {name: value for name, value in fields.items() if value is not None}
