"""Keys that were issued, and budgets that were topped up, at run time.

The store has the truth, and each process keeps a copy that `catch_up` brings up to date. A write succeeds
only if its entry is still as this copy has it, and its line of the audit log is written with it.
"""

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
from gateway.config.checks.limits import check_scope
from gateway.config.convert import Converter
from gateway.config.document import YamlError, parse
from gateway.config.errors import ConfigError, ConfigErrors
from gateway.config.listings import has_layer
from gateway.config.rules import rules_in
from middleware import Refusal
from middleware.governance.audit import Audit
from middleware.limits.counter_set import CounterSet
from middleware.limits.periods import day_of
from middleware.limits.rules import Limit, budgets, rate_limits
from middleware.store.oversight import OversightStore

MAX_ENTRIES = 20_000
"""The most keys, and the most grants."""

log = logging.getLogger("scallion.store")


class KeyEntry(Struct, frozen=True, kw_only=True, tag="key"):
    """An issued key. This is a stored format."""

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
    def stored_name(self) -> str:
        return f"key {self.team}/{self.name}"


class Grant(Struct, frozen=True, kw_only=True, tag="grant"):
    """A top-up of some budgets. This is a stored format."""

    format: Literal[1] = 1
    id: str
    amount: int
    """Tokens or nano-dollars."""
    budgets: dict[str, date]
    """For each budget, named by one of its `grant_names`, the first day after the period that is raised."""

    @property
    def stored_name(self) -> str:
        return f"grant {self.id}"


class IssuedKey(NamedTuple):
    """A key's entry, with its terms parsed."""

    entry: KeyEntry
    models: list[str] | None
    limits: list[Limit]
    """These are made once, so that their counters last."""

    def clash_with(self, config: schema.Config) -> str:
        """Why this config can't admit the key. It is empty if it can."""
        team = config.teams.get(self.entry.team)
        if team is not None and self.entry.name in team.keys:
            return "has the name of a key of the config"
        for field, layer in (("limits", "rate_limit"), ("budget", "budget")):
            if self.entry.terms.get(field) and not has_layer(config.stack, layer):
                return f"has `{field}`, which would not be applied without `{layer}` in `stack`"
        return ""

    def is_admitted_by(self, config: schema.Config) -> bool:
        return self.entry.team in config.teams and not self.clash_with(config)


_decode_entry = msgspec.json.Decoder(KeyEntry | Grant).decode


class IssuedKeys:
    """This process's copy of the issued keys and the grants."""

    def __init__(self, store: OversightStore, counters: CounterSet, audit: Audit) -> None:
        self._store = store
        self._counters = counters
        self._audit = audit
        self._version = ""
        self._stored: dict[str, bytes] = {}
        self._reading = asyncio.Lock()
        self._subscribers: list[Callable[[], None]] = []
        self.keys: dict[str, IssuedKey] = {}
        """By id."""
        self.grants: list[Grant] = []

    @property
    def is_known(self) -> bool:
        """Whether the store has been read. Until then, a key that is unknown may yet be a good one."""
        return bool(self._version)

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._subscribers.append(on_change)

    async def catch_up(self) -> None:
        """Reads the store, if it has changed, and tells the subscribers. Raises `StoreError`."""
        async with self._reading:
            changed = await self._store.read_issued(self._version)
            if changed is None:
                return
            version, stored = changed
            keys, grants = await asyncio.to_thread(self._parse, stored)
            limits_of_revoked = []
            for key_id, key in self.keys.items():
                if key_id not in keys:
                    limits_of_revoked += key.limits

            self._version = version
            self._stored = stored
            self.keys = keys
            self.grants = grants
            self._counters.grant(_granted_amounts(grants))
            for on_change in self._subscribers:
                on_change()
            self._counters.retire(limits_of_revoked)

    async def write(
        self, stored_name: str, entry: KeyEntry | Grant | None, action: str = "", **fields: Any
    ) -> None:
        """Stores an entry, or removes it if that is None. `action` and `fields` are for the audit log."""
        await self._audit.flush()
        audit_lines = [self._audit.line(action, **fields)] if action else []
        old = self._stored.get(stored_name, b"")
        new = b"" if entry is None else msgspec.json.encode(entry)
        if not await self._store.swap_issued(stored_name, old, new, audit_lines):
            raise Refusal(
                "Someone else has just changed this. Look, and try again.", code="conflict", status=409
            )
        await self.catch_up()

    def _parse(self, stored: dict[str, bytes]) -> tuple[dict[str, IssuedKey], list[Grant]]:
        keys = {}
        grants = []
        for data in stored.values():
            try:
                entry = _decode_entry(data)
                if isinstance(entry, Grant):
                    grants.append(entry)
                elif entry.id in self.keys:
                    keys[entry.id] = self.keys[entry.id]._replace(entry=entry)
                else:
                    keys[entry.id] = _issued_key(entry)
            except (ValueError, ConfigError):
                log.error(
                    "an issued key or a grant is of a format that this release can't read, and is left out"
                )
        return keys, grants


def key_section(terms: dict[str, Any], config: schema.Config | None = None) -> schema.Key:
    """Parses a key's terms as a config's would be. Raises `ConfigError`, also if they don't fit `config`."""
    errors = ConfigErrors(Path("key"))
    try:
        root, _ = parse(msgspec.json.encode(terms))
        section: schema.Key = Converter(errors, {}).convert(root, schema.Key, ())
    except YamlError as error:
        errors.add((), error.cause)
    errors.raise_any()
    if config is not None:
        check_scope(section, (), config, errors)
        errors.raise_any()
    return section


def _issued_key(entry: KeyEntry) -> IssuedKey:
    section = key_section(entry.terms) if entry.terms else schema.Key()
    limits: list[Limit] = []
    for rule in rules_in(section.limits, entry.team, entry.name):
        limits += rate_limits(rule)
    for rule in rules_in(section.budget, entry.team, entry.name):
        limits += budgets(rule)
    return IssuedKey(entry, section.models, limits)


def _granted_amounts(grants: list[Grant]) -> dict[tuple[str, int], int]:
    """The sums, by a budget's name and the first day after its period."""
    amounts: dict[tuple[str, int], int] = defaultdict(int)
    for grant in grants:
        for name, until in grant.budgets.items():
            amounts[name, day_of(until)] += grant.amount
    return amounts
