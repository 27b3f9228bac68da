"""Checks the entries of `agents`, and the patterns by which teams are given agents."""

from gateway.config.checks.tools import check_exactly_one
from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from gateway.config.model_names import check_model_name
from gateway.config.schema import Agent, Config
from gateway.dialects import CONVERSATION_DIALECTS
from gateway.dialects.registry import SYSTEM_FIELDS
from middleware.patterns import matches

BUILT_IN_TOOLS = {"questions": ("ask_user",), "memory": ("remember", "forget")}
"""The tools that an agent gets by switching on each of these keys."""
_RESERVED_SETTINGS = {
    "model",
    "stream",
    *(dialect.history_field for dialect in CONVERSATION_DIALECTS.values()),
    *SYSTEM_FIELDS,
}


def check_agents(config: Config, errors: ConfigErrors) -> None:
    for name, agent in config.agents.items():
        path = ("agents", name)
        _check_models(agent, path, config, errors)
        _check_built_in_tools(agent, path, config, errors)
        _check_sources(agent, path, errors)
        for setting in agent.settings:
            if setting in _RESERVED_SETTINGS:
                errors.add((*path, "settings", setting), "the gateway sets this field itself")
    for name, team in config.teams.items():
        _check_agent_patterns(team.agents, ("teams", name, "agents"), config, errors)


def _check_models(agent: Agent, path: ConfigPath, config: Config, errors: ConfigErrors) -> None:
    check_model_name(agent.model, (*path, "model"), config.models, errors)
    if agent.compaction.model is not None:
        check_model_name(agent.compaction.model, (*path, "compaction", "model"), config.models, errors)
    if agent.summarize.model is not None:
        check_model_name(agent.summarize.model, (*path, "summarize", "model"), config.models, errors)


def _check_built_in_tools(agent: Agent, path: ConfigPath, config: Config, errors: ConfigErrors) -> None:
    """A built-in tool must not have the name of another of the agent's tools."""
    for key, names in BUILT_IN_TOOLS.items():
        if not getattr(agent, key):
            continue
        for name in names:
            if name in config.tools and any(matches(pattern, name) for pattern in agent.tools):
                errors.add((*path, key), f"brings a tool `{name}`, and the agent has one of that name")


def _check_sources(agent: Agent, path: ConfigPath, errors: ConfigErrors) -> None:
    """The instructions and the retrieval each come from one source."""
    instructions = agent.instructions
    if instructions.text or instructions.file or instructions.python:
        check_exactly_one(instructions, ("text", "file", "python"), (*path, "instructions"), errors)
    if agent.retrieval is not None:
        check_exactly_one(agent.retrieval, ("folder", "python"), (*path, "retrieval"), errors)


def _check_agent_patterns(
    patterns: list[str], path: ConfigPath, config: Config, errors: ConfigErrors
) -> None:
    for index, pattern in enumerate(patterns):
        if not any(matches(pattern, agent) for agent in config.agents):
            cause = f"`{errors.shown(pattern)}` matches no entry of `agents`"
            errors.add((*path, index), cause + suggest(pattern, config.agents))
