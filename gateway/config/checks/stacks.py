"""Checks that each built-in layer is listed where it may be, and runs the layer's own checks.

The order of the layers is checked later, by `Stack`, once they have been built.
"""

from typing import Any

from gateway.config.errors import ConfigErrors, ConfigPath
from gateway.config.layers import LAYERS
from gateway.config.layers.spec import CheckContext, LayerScope, LayerSpec
from gateway.config.listings import Listing, all_listings, has_layer
from gateway.config.schema import Config


def check_stacks(config: Config, errors: ConfigErrors) -> None:
    seen: set[tuple[ConfigPath, str]] = set()
    for listing in all_listings(config):
        spec = listing.spec
        if spec is None:  # the user's own layer is checked when it is built
            continue
        if listing.scope not in spec.scopes:
            _report_wrong_scope(listing, spec, errors)
            continue
        stack_path = listing.path[:-1]
        if spec.once and (stack_path, listing.name) in seen:
            errors.add(listing.path, f"`{listing.name}` is listed twice")
        seen.add((stack_path, listing.name))
        context = CheckContext(
            scope=listing.scope, path=listing.options_path, errors=errors, models=config.models
        )
        spec.check(listing.options, context)
    _check_team_marker(config, errors)
    _check_shared_caches(config, errors)


def _report_wrong_scope(listing: Listing, spec: LayerSpec[Any], errors: ConfigErrors) -> None:
    if listing.scope is LayerScope.TOOL and spec.implied_around_tools:
        errors.warn(listing.path, "needs no listing here: the org's `stack` brings it to every tool call")
    elif spec.wrong_scope_error:
        errors.add(listing.path, spec.wrong_scope_error)
    elif listing.scope is LayerScope.TEAM and LayerScope.ORG in spec.scopes:
        errors.add(listing.path, f"`{listing.name}` belongs in the org's `stack`")
    else:
        allowed = ", ".join(name for name, other in LAYERS.items() if listing.scope in other.scopes)
        cause = f"`{listing.name}` can't run here; of the built-in layers, these can: {allowed}"
        errors.add(listing.path, cause)


def _check_team_marker(config: Config, errors: ConfigErrors) -> None:
    if has_layer(config.stack, "team"):
        return
    for name, team in config.teams.items():
        if team.stack:
            cause = "would never run: add the `team` marker to the org's `stack`"
            errors.add(("teams", name, "stack"), cause)


def _check_shared_caches(config: Config, errors: ConfigErrors) -> None:
    """A shared cache outside the teams' layers would serve one team a reply that its guardrail never saw."""
    if not any(has_layer(team.stack, "guardrail") for team in config.teams.values()):
        return
    for index, entry in enumerate(config.stack):
        if entry.name == "team":
            break
        if entry.name == "cache" and entry.options.shared:
            cause = "a shared cache would answer for a team's guardrail: list it after `team`"
            errors.add(("stack", index), cause)
