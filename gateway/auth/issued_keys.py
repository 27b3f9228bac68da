"""Keys that were issued, and budgets that were topped up, at run time. Each process keeps a copy."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from gateway.config import schema
from gateway.config.checks import check_scope, has_layer
from gateway.config.convert import Converter
from gateway.config.document import SyntaxFault, parse
from gateway.config.errors import ConfigError, ConfigErrors
from gateway.config.rules import rules_in
from middleware import Refusal
from middleware.governance.audit import Audit
from middleware.limits.counter_set import CounterSet
from middleware.limits.periods import day_of
from middleware.limits.rules import Limit, budgets, rate_limits
from middleware.store.oversight import OversightStore

MAX_ENTRIES = 20_000
"""Of each kind."""

log = logging.getLogger("scallion.store")


class KeyEntry(Struct, frozen=True, kw_only=True, tag="key"):
    """A stored format."""

    format: Literal[1] = 1
    id: str
    team: str
    name: str
    sha256: str
    terms: dict[str, Any]
    """Its `limits`, `budget` and `models`, as in a config."""
    created: datetime
    by: str
    expires: datetime | None = None

    @property
    def place(self) -> str:
        return f"key {self.team}/{self.name}"


class Grant(Struct, frozen=True, kw_only=True, tag="grant"):
    """A stored format."""

    format: Literal[1] = 1
    id: str
    amount: int
    """Tokens or nano-dollars."""
    budgets: dict[str, date]
    """By one of its `grant_names`, each one's first day after the period."""

    @property
    def place(self) -> str:
        return f"grant {self.id}"


class IssuedKey(NamedTuple):
    entry: KeyEntry
    models: list[str] | None
    limits: list[Limit]
    """Made once, so that their counters last."""

    def clash_with(self, config: schema.Config) -> str:
        """Why this config can't admit it, if so."""
        if (team := config.teams.get(self.entry.team)) is not None and self.entry.name in team.keys:
            return "has the name of a key of the config"
        for field, layer in (("limits", "rate_limit"), ("budget", "budget")):
            if self.entry.terms.get(field) and not has_layer(config.stack, layer):
                return f"has `{field}`, which would not be applied without `{layer}` in `stack`"
        return ""


_decode = msgspec.json.Decoder(KeyEntry | Grant).decode


class IssuedKeys:
    def __init__(self, store: OversightStore, ledger: CounterSet, audit: Audit) -> None:
        self._store, self._ledger, self._audit = store, ledger, audit
        self._version = ""
        self._stored: dict[str, bytes] = {}
        self._reading = asyncio.Lock()
        self.keys: dict[str, IssuedKey] = {}
        """By id."""
        self.grants: list[Grant] = []
        self.on_change: Callable[[], None] = lambda: None

    @property
    def is_known(self) -> bool:
        return bool(self._version)

    async def catch_up(self) -> None:
        """Raises `StoreError`."""
        async with self._reading:
            if (changed := await self._store.register(self._version)) is None:
                return
            keys, self.grants = await asyncio.to_thread(self._read, changed[1])
            gone = [limit for name, key in self.keys.items() if name not in keys for limit in key.limits]
            (self._version, self._stored), self.keys = changed, keys
            granted: dict[tuple[str, int], int] = defaultdict(int)
            for grant in self.grants:
                for name, until in grant.budgets.items():
                    granted[name, day_of(until)] += grant.amount
            self._ledger.grant(granted)
            self.on_change()
            self._ledger.retire(gone)

    async def write(
        self, place: str, entry: KeyEntry | Grant | None, action: str = "", **fields: Any
    ) -> None:
        """With its line in the audit log, unless the entry has changed since `catch_up`."""
        await self._audit.flush()
        lines = [self._audit.line(action, **fields)] if action else []
        old, new = self._stored.get(place, b""), msgspec.json.encode(entry) if entry else b""
        if not await self._store.enter(place, old, new, lines):
            raise Refusal(
                "Someone else has just changed this. Look, and try again.", code="conflict", status=409
            )
        await self.catch_up()

    def _read(self, stored: dict[str, bytes]) -> tuple[dict[str, IssuedKey], list[Grant]]:
        keys, grants = {}, []
        for data in stored.values():
            try:
                if isinstance(entry := _decode(data), Grant):
                    grants.append(entry)
                elif (known := self.keys.get(entry.id)) is not None:
                    keys[entry.id] = known._replace(entry=entry)
                else:
                    keys[entry.id] = _issued(entry)
            except (ValueError, ConfigError):
                log.error(
                    "an issued key or a grant is of a format that this release can't read, and is left out"
                )
        return keys, grants


def key_section(terms: dict[str, Any], config: schema.Config | None = None) -> schema.Key:
    """Raises `ConfigError`. With a config, it must also fit that."""
    converter = Converter(errors := ConfigErrors(Path("key")), {})
    try:
        section: schema.Key = converter.convert(parse(msgspec.json.encode(terms))[0], schema.Key, ())
    except SyntaxFault as fault:
        errors.add((), fault.cause)
    errors.raise_any()
    if config is not None:
        check_scope(section, (), config, errors)
        errors.raise_any()
    return section


def _issued(entry: KeyEntry) -> IssuedKey:
    section, owner = key_section(entry.terms) if entry.terms else schema.Key(), (entry.team, entry.name)
    limits = [limit for rule in rules_in(section.limits, *owner) for limit in rate_limits(rule)]
    limits += [limit for rule in rules_in(section.budget, *owner) for limit in budgets(rule)]
    return IssuedKey(entry, section.models, limits)
