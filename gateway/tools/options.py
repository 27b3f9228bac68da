"""The settings of a `Tool` that come from its entry in the config, whatever its source."""

from typing import Any

from gateway.config import schema
from gateway.config.fields import given_values
from middleware.patterns import matches_any

_BOUNDS = ("timeout", "concurrency", "max_output")


def tool_options(section: schema.Tool, name: str) -> dict[str, Any]:
    """Returns keyword arguments for `Tool`. For an MCP server's tool, `name` is the server's own for it."""
    return {
        **given_values(section, _BOUNDS),
        "idempotent": matches_any(section.idempotent, name),
        "cacheable": matches_any(section.cacheable, name),
    }
