"""An MCP server that lists its tools two to a page: on stdio, or given a port over Streamable HTTP."""

import os
import sys

import anyio
import mcp_types as types
import uvicorn
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [
    types.Tool(name=name, input_schema={"type": "object"}) for name in ("fail", "die", "env", "odd.name")
]
TOOLS.append(types.Tool(name="echo", description="Says it back.", input_schema=TEXT))
CARD = types.Tool(
    name="card",
    title="A card",
    description="Draws a card.",
    input_schema=TEXT,
    output_schema=TEXT,
    annotations=types.ToolAnnotations(read_only_hint=True),
    _meta={"made/up": 1},
)
TOOLS += [CARD] * ("WITH_CARD" in os.environ)


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    if "ENDLESS" in os.environ:
        page = [types.Tool(name=f"t{start + n}", input_schema=TEXT) for n in range(300)]
        return types.ListToolsResult(tools=page, next_cursor=str(start + 300))
    return types.ListToolsResult(
        tools=TOOLS[start : start + 2], next_cursor=str(start + 2) if start < 3 else None
    )


async def call_tool(context, params):
    if params.name == "die":
        os._exit(1)
    if params.name == "card":
        picture = types.ImageContent(data="AKIA" + "A" * 20, mime_type="image/png")
        content = [types.TextContent(text=params.arguments["text"]), picture]
        return types.CallToolResult(content=content, structured_content=params.arguments)
    seen = " ".join(name for name in ("GIVEN", "NOT_FOR_TOOLS") if name in os.environ)
    text = {"fail": "It broke.", "env": seen}.get(params.name) or params.arguments["text"]
    return types.CallToolResult(
        content=[types.TextContent(type="text", text=text)], is_error=params.name == "fail"
    )


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def on_stdio():
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


if sys.argv[1:]:
    uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
else:
    anyio.run(on_stdio)
