"""What must hold between the parts of a config."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from gateway.config.agent_checks import check_agents
from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from gateway.config.oversight_checks import check_oversight
from gateway.config.routing_checks import check_routing
from gateway.config.schema import AdminKey, Config, Key, LayerEntry, RuleSection, Scope
from middleware.patterns import overlap

_ONCE_FOR_THE_ORG = ("metrics", "otel", "team", "rate_limit", "budget")
_MAX_WORKERS = 256
_NOT_AMOUNTS = ("name", "models", "per", "shadow", "enforce")


def check(config: Config, errors: ConfigErrors) -> None:
    for section in ("providers", "models", "teams"):
        if not getattr(config, section):
            errors.add((section,), "is empty; add at least one")
    if config.workers > _MAX_WORKERS:
        errors.add(("workers",), f"must be at most {_MAX_WORKERS}")
    elif config.workers > 1 and isinstance(config.store.ledger, Path) and not errors.has_any(("store",)):
        cause = "each worker would count the embedded store's limits by itself"
        errors.add(("workers",), f"more than 1 needs Redis or Valkey as the `store`: {cause}")
    elif config.workers > 1 and isinstance(config.store.sessions, Path):
        errors.add(
            ("store", "sessions"), "a file has one owner, so with more than one worker this needs Redis"
        )
    if config.listen == config.admin.listen and config.listen.port:
        errors.add(("admin", "listen"), "is the same as `listen`; give it a port of its own")
    check_routing(config, errors)
    _check_keys(config, errors)
    _check_stacks(config, errors)
    for place, _, _, scope in scopes(config):
        check_scope(scope, place, config, errors)
    check_agents(config, errors)
    check_oversight(config, errors)


def scopes(config: Config) -> Iterator[tuple[ConfigPath, str, str, Scope]]:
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


def _check_keys(config: Config, errors: ConfigErrors) -> None:
    owners = {digest(config.admin.key): "admin.key"} if config.admin.key else {}
    keys: dict[ConfigPath, Key | AdminKey] = {
        ("admin", "keys", name): key for name, key in config.admin.keys.items()
    }
    keys |= {place: scope for place, _, _, scope in scopes(config) if isinstance(scope, Key)}
    for place, key in keys.items():
        if not (hashes := digests(key)):
            errors.add(place, "needs a `secret` or a `sha256`")
        for each in set(hashes):
            if each in owners:
                errors.add(place, f"has the same secret as {owners[each]}; each key needs its own")
            owners[each] = ".".join(errors.shown(str(step)) for step in place)


def _check_stacks(config: Config, errors: ConfigErrors) -> None:
    seen: set[str] = set()
    for index, entry in enumerate(config.stack):
        if entry.name in seen and entry.name in _ONCE_FOR_THE_ORG:
            errors.add(("stack", index), f"`{entry.name}` is listed twice")
        seen.add(entry.name)
        if entry.name == "otel" and entry.options.sample > 1:
            errors.add(("stack", index, "otel", "sample"), "is a part of the traces, from 0 to 100%")
        _check_cache(entry, ("stack", index), config, errors)
    for name, team in config.teams.items():
        if team.stack and "team" not in seen:
            errors.add(
                ("teams", name, "stack"), "would never run: add the `team` marker to the org's `stack`"
            )
        for index, entry in enumerate(team.stack):
            if entry.name in _ONCE_FOR_THE_ORG:
                errors.add(("teams", name, "stack", index), f"`{entry.name}` belongs in the org's `stack`")
            _check_cache(entry, ("teams", name, "stack", index), config, errors)


def _check_cache(entry: LayerEntry, place: ConfigPath, config: Config, errors: ConfigErrors) -> None:
    if entry.name == "cache":
        if entry.options.models == []:
            errors.add((*place, "cache", "models"), "is empty; leave it out to cover every model")
        _check_patterns(entry.options.models, (*place, "cache", "models"), config, errors)


def check_scope(scope: Scope, place: ConfigPath, config: Config, errors: ConfigErrors) -> None:
    _check_patterns(getattr(scope, "models", None), (*place, "models"), config, errors)
    for field, layer, rules in (
        ("limits", "rate_limit", scope.limits),
        ("budget", "budget", scope.budget),
    ):
        if rules and not has_layer(config.stack, layer):
            errors.add((*place, field), f"would not be applied: add `{layer}` to `stack`")
        for index, rule in enumerate(rules):
            here = (*place, field, index)
            here = here if here in errors.positions else here[:-1]
            if not amounts(rule):
                errors.add(here, "limits nothing; give it an amount, or remove it")
            if rule.models == []:
                errors.add((*here, "models"), "is empty; leave it out to cover every model")
            _check_patterns(rule.models, (*here, "models"), config, errors)


def has_layer(stack: list[LayerEntry], name: str) -> bool:
    return any(entry.name == name for entry in stack)


def _check_patterns(
    patterns: list[str] | None, place: ConfigPath, config: Config, errors: ConfigErrors
) -> None:
    for index, pattern in enumerate(patterns or ()):
        if pattern not in config.models and not any(overlap(pattern, name) for name in config.models):
            missing = f"`{errors.shown(pattern)}` matches no entry of `models`"
            errors.add((*place, index), missing + suggest(pattern, config.models))
