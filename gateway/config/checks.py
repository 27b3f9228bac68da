"""What must hold between the parts of a config."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from gateway.config.agent_checks import check_agents
from gateway.config.faults import Faults, Place, suggest
from gateway.config.oversight_checks import check_oversight
from gateway.config.routing_checks import check_routing
from gateway.config.schema import AdminKey, Config, Key, LayerEntry, RuleSection, Scope
from middleware.patterns import overlap

_ONCE_FOR_THE_ORG = ("metrics", "otel", "team", "rate_limit", "budget")
_MAX_WORKERS = 256
_NOT_AMOUNTS = ("name", "models", "per", "shadow", "enforce")


def check(config: Config, faults: Faults) -> None:
    for section in ("providers", "models", "teams"):
        if not getattr(config, section):
            faults.add((section,), "is empty; add at least one")
    if config.workers > _MAX_WORKERS:
        faults.add(("workers",), f"must be at most {_MAX_WORKERS}")
    elif config.workers > 1 and isinstance(config.store.ledger, Path) and not faults.has_any(("store",)):
        cause = "each worker would count the embedded store's limits by itself"
        faults.add(("workers",), f"more than 1 needs Redis or Valkey as the `store`: {cause}")
    elif config.workers > 1 and isinstance(config.store.sessions, Path):
        faults.add(
            ("store", "sessions"), "a file has one owner, so with more than one worker this needs Redis"
        )
    if config.listen == config.admin.listen and config.listen.port:
        faults.add(("admin", "listen"), "is the same as `listen`; give it a port of its own")
    check_routing(config, faults)
    _check_keys(config, faults)
    _check_stacks(config, faults)
    for place, _, _, scope in scopes(config):
        check_scope(scope, place, config, faults)
    check_agents(config, faults)
    check_oversight(config, faults)


def scopes(config: Config) -> Iterator[tuple[Place, str, str, Scope]]:
    """The org, each team and each key: its place, its team's name and its key's name."""
    yield ("org",), "", "", config.org
    for team_name, team in config.teams.items():
        yield ("teams", team_name), team_name, "", team
        for key_name, key in team.keys.items():
            yield ("teams", team_name, "keys", key_name), team_name, key_name, key


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode("utf-8", "surrogateescape")).digest()


def digests(key: Key | AdminKey) -> list[bytes]:
    return [*map(digest, key.secret), *key.sha256]


def amounts(rule: RuleSection) -> dict[str, Any]:
    return {name: value for name, value in asdict(rule).items() if name not in _NOT_AMOUNTS and value}


def _check_keys(config: Config, faults: Faults) -> None:
    owners = {digest(config.admin.key): "admin.key"} if config.admin.key else {}
    keys: dict[Place, Key | AdminKey] = {
        ("admin", "keys", name): key for name, key in config.admin.keys.items()
    }
    keys |= {place: scope for place, _, _, scope in scopes(config) if isinstance(scope, Key)}
    for place, key in keys.items():
        if not (hashes := digests(key)):
            faults.add(place, "needs a `secret` or a `sha256`")
        for each in set(hashes):
            if each in owners:
                faults.add(place, f"has the same secret as {owners[each]}; each key needs its own")
            owners[each] = ".".join(faults.shown(str(step)) for step in place)


def _check_stacks(config: Config, faults: Faults) -> None:
    seen: set[str] = set()
    for index, entry in enumerate(config.stack):
        if entry.name in seen and entry.name in _ONCE_FOR_THE_ORG:
            faults.add(("stack", index), f"`{entry.name}` is listed twice")
        seen.add(entry.name)
        if entry.name == "otel" and entry.options.sample > 1:
            faults.add(("stack", index, "otel", "sample"), "is a part of the traces, from 0 to 100%")
        _check_cache(entry, ("stack", index), config, faults)
    for name, team in config.teams.items():
        if team.stack and "team" not in seen:
            faults.add(
                ("teams", name, "stack"), "would never run: add the `team` marker to the org's `stack`"
            )
        for index, entry in enumerate(team.stack):
            if entry.name in _ONCE_FOR_THE_ORG:
                faults.add(("teams", name, "stack", index), f"`{entry.name}` belongs in the org's `stack`")
            _check_cache(entry, ("teams", name, "stack", index), config, faults)


def _check_cache(entry: LayerEntry, place: Place, config: Config, faults: Faults) -> None:
    if entry.name == "cache":
        if entry.options.models == []:
            faults.add((*place, "cache", "models"), "is empty; leave it out to cover every model")
        _check_patterns(entry.options.models, (*place, "cache", "models"), config, faults)


def check_scope(scope: Scope, place: Place, config: Config, faults: Faults) -> None:
    _check_patterns(getattr(scope, "models", None), (*place, "models"), config, faults)
    for field, layer, rules in (
        ("limits", "rate_limit", scope.limits),
        ("budget", "budget", scope.budget),
    ):
        if rules and not has_layer(config.stack, layer):
            faults.add((*place, field), f"would not be applied: add `{layer}` to `stack`")
        for index, rule in enumerate(rules):
            here = (*place, field, index)
            here = here if here in faults.positions else here[:-1]
            if not amounts(rule):
                faults.add(here, "limits nothing; give it an amount, or remove it")
            if rule.models == []:
                faults.add((*here, "models"), "is empty; leave it out to cover every model")
            _check_patterns(rule.models, (*here, "models"), config, faults)


def has_layer(stack: list[LayerEntry], name: str) -> bool:
    return any(entry.name == name for entry in stack)


def _check_patterns(patterns: list[str] | None, place: Place, config: Config, faults: Faults) -> None:
    for index, pattern in enumerate(patterns or ()):
        if pattern not in config.models and not any(overlap(pattern, name) for name in config.models):
            missing = f"`{faults.shown(pattern)}` matches no entry of `models`"
            faults.add((*place, index), missing + suggest(pattern, config.models))
