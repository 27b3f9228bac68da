"""`/mcp`: each team's tools as one MCP server. The SDK is imported only if a team has tools."""

from typing import TYPE_CHECKING

from gateway.config import Loaded
from gateway.tools.toolbox import NEEDS_THE_EXTRA, Toolbox
from middleware.agents.runner import Runner

if TYPE_CHECKING:
    from gateway.routes.mcp import McpEndpoint


def mcp_endpoint(loaded: Loaded, toolbox: Toolbox, runner: Runner) -> "McpEndpoint | None":
    teams = {name: toolbox.matching(team.tools) for name, team in loaded.config.teams.items() if team.tools}
    if not teams:
        return None
    try:
        from gateway.routes.mcp import McpEndpoint
    except ImportError:
        loaded.errors.add(("teams", next(iter(teams)), "tools"), NEEDS_THE_EXTRA)
        return None
    return McpEndpoint(teams, runner, loaded.config.max_body)
