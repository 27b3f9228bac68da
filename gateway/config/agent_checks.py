"""What must hold between a config's agents, its tools and its teams."""

from msgspec.structs import asdict

from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from gateway.config.schema import Agent, Config, LayerEntry, Section, Tool, is_url
from gateway.config.values import parse_http_url
from middleware.patterns import matches, overlap
from middleware.tools import is_tool_name

_KINDS = ("http", "python", "mcp", "agent")
_ONLY_FOR = {
    "parameters": ("http",),
    "headers": ("http", "mcp"),
    "env": ("mcp",),
    "description": ("http", "python", "agent"),
}
_BUILT_IN = {
    "turn": ("guardrail", "retry", "timeout", "lint"),
    "step": ("guardrail", "lint"),
    "model": ("cache", "guardrail", "retry", "timeout", "tracing", "lint"),
    "tool": ("cache", "guardrail", "retry", "timeout", "lint"),
}
_OF_LAYERS = {"memory": ("remember", "forget"), "questions": ("ask_user",)}


def check_agents(config: Config, errors: ConfigErrors) -> None:
    for name, tool in config.tools.items():
        _check_tool(tool, ("tools", name), config, errors)
    _check_layers(config.tool_stack, "tool", ("tool_stack",), errors)
    for name, agent in config.agents.items():
        _check_agent(agent, ("agents", name), config, errors)
    for name, team in config.teams.items():
        _check_tool_patterns(team.tools, ("teams", name), config, errors)
        for index, pattern in enumerate(team.agents):
            if not any(matches(pattern, agent) for agent in config.agents):
                missing = f"`{errors.shown(pattern)}` matches no entry of `agents`"
                errors.add(("teams", name, "agents", index), missing + suggest(pattern, config.agents))


def _check_tool(tool: Tool, place: ConfigPath, config: Config, errors: ConfigErrors) -> None:
    if (kind := _the_one(tool, _KINDS, place, errors)) is None:
        return
    for key, kinds in _ONLY_FOR.items():
        if getattr(tool, key) and kind not in kinds:
            errors.add((*place, key), f"is only for a tool with {' or '.join(f'`{each}`' for each in kinds)}")
    if tool.agent is not None and tool.agent not in config.agents:
        errors.add((*place, "agent"), "no agent has this name" + suggest(tool.agent, config.agents))
    for key in ("idempotent", "cacheable") if kind != "mcp" else ():
        if set(getattr(tool, key)) - {"*", ""}:
            errors.add((*place, key), "expected true or false")
    if tool.mcp is not None:
        first = tool.mcp[0] if tool.mcp else ""
        try:
            if not first or (is_url(first) and parse_http_url(first) and len(tool.mcp) > 1):
                raise ValueError("expected a URL, or a command as a list")
        except ValueError as error:
            errors.add((*place, "mcp"), str(error))
        if first and (unused := "env" if is_url(first) else "headers") and getattr(tool, unused):
            errors.add(
                (*place, unused),
                f"is only for a server {'with a command' if unused == 'env' else 'at a URL'}",
            )


def _check_agent(agent: Agent, place: ConfigPath, config: Config, errors: ConfigErrors) -> None:
    models = {
        ("model",): agent.model,
        ("compaction", "model"): agent.compaction.model,
        ("summarize", "model"): agent.summarize.model,
    }
    for where, model in models.items():
        if model is not None and ("*" in model or not any(matches(entry, model) for entry in config.models)):
            missing = f"`{errors.shown(model)}` is no model of `models`"
            errors.add((*place, *where), missing + suggest(model, config.models))
    _check_tool_patterns(agent.tools, place, config, errors)
    for key, names in _OF_LAYERS.items():
        for name in names if getattr(agent, key) else ():
            if name in config.tools and any(matches(pattern, name) for pattern in agent.tools):
                errors.add((*place, key), f"brings a tool `{name}`, and the agent has one of that name")
    if any(asdict(agent.instructions).values()):
        _the_one(agent.instructions, ("text", "file", "python"), (*place, "instructions"), errors)
    if agent.retrieval is not None:
        _the_one(agent.retrieval, ("folder", "python"), (*place, "retrieval"), errors)
    for name in agent.settings.keys() & {"model", "stream", "messages", "input", "system", "instructions"}:
        errors.add((*place, "settings", name), "the gateway sets this field itself")
    for scope, entries in asdict(agent.stack).items():
        _check_layers(entries, scope, (*place, "stack", scope), errors)


def tool_names(config: Config) -> list[str]:
    """An MCP server's are a pattern."""
    return [f"{name}__*" if tool.mcp else name for name, tool in config.tools.items()]


def _check_tool_patterns(
    patterns: list[str], place: ConfigPath, config: Config, errors: ConfigErrors
) -> None:
    known = tool_names(config) if patterns else []
    for index, pattern in enumerate(patterns):
        if pattern in config.tools or any(overlap(pattern, name) for name in known):
            continue
        if pattern not in config.agents:
            missing = f"`{errors.shown(pattern)}` matches no entry of `tools` or `agents`"
            errors.add((*place, "tools", index), missing + suggest(pattern, [*known, *config.agents]))
        elif not is_tool_name(pattern):
            errors.add(
                (*place, "tools", index), "this agent's name can't be a tool's; give it an entry in `tools`"
            )


def _check_layers(entries: list[LayerEntry], scope: str, place: ConfigPath, errors: ConfigErrors) -> None:
    for index, entry in enumerate(entries):
        if scope == "tool" and entry.name in ("metrics", "rate_limit"):
            errors.warn(
                (*place, index), "needs no listing here: the org's `stack` brings it to every tool call"
            )
        elif ":" not in entry.name and entry.name not in _BUILT_IN[scope]:
            fitting = ", ".join(_BUILT_IN[scope])
            errors.add(
                (*place, index),
                f"`{entry.name}` can't run here; of the built-in layers, these can: {fitting}",
            )


def _the_one(section: Section, keys: tuple[str, ...], place: ConfigPath, errors: ConfigErrors) -> str | None:
    if len(given := [key for key in keys if getattr(section, key) is not None]) == 1:
        return given[0]
    errors.add(place, f"needs exactly one of: {', '.join(keys)}")
    return None
