"""Where the tools of a config come from: functions, HTTP endpoints, MCP servers and agents.

`toolbox` holds them all by name. Limits, approvals and retries are not here, but in a tool call's layers.
"""
