"""Walks the places where a config lists layers. No other module needs to know where the stacks are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from gateway.config.errors import ConfigPath
from gateway.config.layers import LAYERS, LayerEntry
from gateway.config.layers.spec import LayerScope, LayerSpec
from gateway.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class Listing:
    """One layer, at one place in the config."""

    name: str
    options: Any
    scope: LayerScope
    path: ConfigPath
    options_path: ConfigPath

    @property
    def spec(self) -> LayerSpec[Any] | None:
        """The layer's entry in the registry, or None for a layer of the user's own."""
        return LAYERS.get(self.name)


def has_layer(stack: Sequence[LayerEntry], name: str) -> bool:
    return any(entry.name == name for entry in stack)


def org_stack(config: Config) -> list[Listing]:
    return _listings(config.stack, LayerScope.ORG, ("stack",))


def team_stack(config: Config, team: str) -> list[Listing]:
    return _listings(config.teams[team].stack, LayerScope.TEAM, ("teams", team, "stack"))


def tool_stack(config: Config) -> list[Listing]:
    """The org's layers around every tool call."""
    return _listings(config.tool_stack, LayerScope.TOOL, ("tool_stack",))


def agent_stacks(config: Config, agent: str) -> dict[str, list[Listing]]:
    """An agent's own layers, by the name of their scope."""
    stacks = {}
    for scope, entries in asdict(config.agents[agent].stack).items():
        stacks[scope] = _listings(entries, LayerScope(scope), ("agents", agent, "stack", scope))
    return stacks


def agent_guardrails(config: Config, agent: str) -> list[Listing]:
    """An agent's `guardrails`, which are written as their options alone."""
    listings = []
    for index, options in enumerate(config.agents[agent].guardrails):
        path = ("agents", agent, "guardrails", index)
        listings.append(
            Listing(name="guardrail", options=options, scope=LayerScope.TURN, path=path, options_path=path)
        )
    return listings


def all_listings(config: Config) -> Iterator[Listing]:
    yield from org_stack(config)
    yield from tool_stack(config)
    for team in config.teams:
        yield from team_stack(config, team)
    for agent in config.agents:
        yield from agent_guardrails(config, agent)
        for stack in agent_stacks(config, agent).values():
            yield from stack


def _listings(entries: Sequence[LayerEntry], scope: LayerScope, stack_path: ConfigPath) -> list[Listing]:
    return [
        Listing(
            name=entry.name,
            options=entry.options,
            scope=scope,
            path=(*stack_path, index),
            options_path=(*stack_path, index, entry.name),
        )
        for index, entry in enumerate(entries)
    ]
