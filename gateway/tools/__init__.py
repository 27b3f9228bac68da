"""Where the tools of a config come from: functions, HTTP endpoints, MCP servers and agents."""
