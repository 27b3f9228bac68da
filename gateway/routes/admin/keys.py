"""Issues, lists, dates and revokes keys. A secret is shown once, and only its hash is kept."""

import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from gateway.auth.issued_keys import MAX_ENTRIES, IssuedKeys, KeyEntry, key_section
from gateway.config import ConfigError
from gateway.config.checks import digest
from gateway.config.schema import Config
from gateway.config.values import parse_name
from gateway.http.parameters import require_known
from middleware import Refusal, Request
from middleware.clock import SECOND, Clock
from middleware.errors import invalid
from middleware.units import parse_positive_duration

_TERMS = ("limits", "budget", "models")
_EPOCH_SECONDS_FROM = 10**9


class KeyRoutes:
    def __init__(self, config: Config, register: IssuedKeys, clock: Clock) -> None:
        self._config, self._register, self._clock = config, register, clock

    async def listing(self, team: str | None) -> dict[str, Any]:
        await self._register.catch_up()
        entries = [key.entry for key in self._register.keys.values() if team in (None, key.entry.team)]
        return {"keys": [*map(self._view, sorted(entries, key=lambda each: each.place))]}

    async def issue(self, body: Request, by: str) -> dict[str, Any]:
        require_known(body, "team", "name", *_TERMS, "expires")
        if (team := body.get("team", "", str)) not in self._config.teams:
            raise invalid("The field `team` must name a team of the config.")
        try:
            name = parse_name(body.get("name", "", str))
            key_section(
                terms := {each: body.get(each) for each in _TERMS if body.get(each) is not None}, self._config
            )
        except ValueError as error:
            raise invalid(f"The field `name` is not valid: {error}.") from None
        except ConfigError as error:
            raise invalid(re.sub(r"(?m)^key:\d+:\d+: ", "", str(error)).replace("\n", "; ")) from None
        secret = f"sk-{secrets.token_hex(24)}"
        entry = KeyEntry(
            id=f"key_{secrets.token_hex(8)}",
            team=team,
            name=name,
            sha256=digest(secret).hex(),
            terms=terms,
            created=self._now(),
            by=by,
            expires=self._expiry(body),
        )
        await self._register.catch_up()
        keys = self._register.keys.values()
        if name in self._config.teams[team].keys or any(key.entry.place == entry.place for key in keys):
            message = "The team has a key of this name. Revoke that, or choose another."
            raise Refusal(message, code="conflict", status=409)
        if len(keys) >= MAX_ENTRIES:
            raise invalid(f"{MAX_ENTRIES:,} keys are issued, which is the most. Revoke some.")
        await self._write(entry, entry, "issued", by)
        return self._view(entry) | {"secret": secret}

    async def change(self, key_id: str, body: Request, by: str) -> dict[str, Any]:
        require_known(body, "expires")
        if "expires" not in body:
            raise invalid("The field `expires` is required; null means never.")
        entry = replace(await self._find(key_id), expires=self._expiry(body))
        await self._write(entry, entry, "changed", by)
        return self._view(entry)

    async def revoke(self, key_id: str, by: str) -> dict[str, Any]:
        await self._write(await self._find(key_id), None, "revoked", by)
        return {"id": key_id, "revoked": True}

    async def _find(self, key_id: str) -> KeyEntry:
        await self._register.catch_up()
        if (key := self._register.keys.get(key_id)) is None:
            raise Refusal("No issued key has this id. A config's keys are changed there.", code="not_found")
        return key.entry

    async def _write(self, about: KeyEntry, new: KeyEntry | None, did: str, by: str) -> None:
        until = f", until {new.expires:%Y-%m-%dT%H:%M:%SZ}" if new and new.expires else ""
        names = {"by": by, "team": about.team, "key": about.name, "reason": about.id + until}
        await self._register.write(about.place, new, f"key.{did}", **names)

    def _view(self, entry: KeyEntry) -> dict[str, Any]:
        expired = entry.expires is not None and entry.expires <= self._now()
        key = self._register.keys.get(entry.id)
        admitted = entry.team in self._config.teams and not (key and key.clash_with(self._config))
        status = "expired" if expired else "active" if admitted else "disabled"
        shown = {name: getattr(entry, name) for name in ("id", "team", "name", "created", "by", "expires")}
        return shown | {"status": status, **entry.terms}

    def _expiry(self, body: Request) -> datetime | None:
        if (given := body.get("expires", None, str | float)) is None:
            return None
        moment = None
        with suppress(ValueError, OverflowError, OSError):
            if isinstance(given, str) and re.match(r"\d{4}-", given):
                moment = datetime.fromisoformat(given)
                moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
            elif (not isinstance(given, str) or given.isdecimal()) and float(given) >= _EPOCH_SECONDS_FROM:
                moment = datetime.fromtimestamp(float(given), UTC)
            else:
                moment = self._now() + timedelta(seconds=parse_positive_duration(given))
        if moment is None or moment <= self._now():
            raise invalid("The field `expires` is a duration such as 30d, or a date or time in the future.")
        return moment

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.wall() * 1000 // SECOND / 1000, UTC)
