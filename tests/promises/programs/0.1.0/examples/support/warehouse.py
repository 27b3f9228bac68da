"""An MCP server, on standard input and output."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("warehouse", log_level="WARNING")


@server.tool()
def stock(item: str) -> int:
    """How many of an item are in the warehouse."""
    return {"kettle": 14, "teapot": 0}.get(item, 0)


if __name__ == "__main__":
    server.run()
