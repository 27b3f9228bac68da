"""The stacks of one config, compiled. `build/stacks.py` makes them, and nothing changes them afterwards."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from middleware import Stack
from middleware.guardrails import Guardrail
from middleware.layer import Middleware, Next
from middleware.layers import Budget, Metrics, RateLimit, Timeout
from middleware.layers.early_refusal import EarlyRefusal


class NamedStack(NamedTuple):
    """A stack as `scallion explain` shows it."""

    layer_names: list[str]
    stack: Stack


class ModelLayers(NamedTuple):
    """The layers around model calls."""

    outer: Sequence[Middleware]
    """The org's, outside the `team` marker."""
    by_team: Mapping[str, Sequence[Middleware]]
    inner: Sequence[Middleware]
    """The org's, inside the `team` marker."""

    def of_team(self, team: str) -> list[Middleware]:
        """All the layers of a team's stack, outermost first."""
        return [*self.outer, *self.by_team.get(team, ()), *self.inner]


@dataclass(frozen=True, kw_only=True)
class Stacks:
    """One config's compiled chains, and those of its layers that the gateway also uses outside them."""

    chains: Mapping[str, Next]
    """Each team's chain for model calls."""
    stacks: Mapping[str, NamedStack]
    """The shared stack under "", and that of each team that adds layers."""
    model_layers: ModelLayers
    tool_layers: Sequence[Middleware]
    """The org's layers around every tool call, apart from its guardrails."""

    org_guardrails: Sequence[Guardrail]
    team_guardrails: Mapping[str, Sequence[Guardrail]]
    rate_limit: RateLimit
    budget: Budget
    metrics: Metrics | None
    """None if the org's stack doesn't list it."""
    timeout: Timeout
    """The org's, or else one with the defaults. It is for calls to providers that pass through no chain."""
    teams_that_keep_requests: set[str]
    """The teams with a layer that may read a request after its reply has begun."""
    early_refusals: Mapping[str, EarlyRefusal]
    """For each team whose calls nothing can answer or change on their way to admission."""

    def model_guardrails(self, team: str) -> list[Guardrail]:
        """The guardrails in a team's chain, outermost first."""
        return guardrails_among(self.model_layers.of_team(team))


def guardrails_among(layers: Iterable[Middleware]) -> list[Guardrail]:
    return [layer for layer in layers if isinstance(layer, Guardrail)]
