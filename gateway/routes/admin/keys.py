"""Issues, lists, dates and revokes keys. A secret is shown once, and only its hash is kept."""

import re
import secrets
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from gateway.auth.entries import KeyEntry, Revocation
from gateway.auth.issued_keys import MAX_KEYS, key_section
from gateway.config import ConfigError
from gateway.config.schema import Config
from gateway.config.secrets import digest
from gateway.config.values import parse_name
from gateway.http.client_sink import json_reply
from gateway.http.parameters import require_known
from gateway.http.router import Role, Route
from gateway.routes.admin.incoming import AdminRequest, AdminServices
from middleware.clock import SECOND, Clock
from middleware.errors import Refusal, invalid
from middleware.reply import Reply
from middleware.request import Request
from middleware.shares import has_room
from middleware.units import parse_positive_duration

_TERMS = ("limits", "budget", "models")
_EPOCH_SECONDS_FROM = 10**9
"""A smaller number is a duration."""


async def list_keys(request: AdminRequest) -> None:
    services = request.services
    await services.issued_keys.catch_up()
    team = request.query.get("team")
    by_name = {}
    async for keys in services.pacer.parts(services.issued_keys.keys.values()):
        by_name.update({key.entry.stored_name: key.entry for key in keys if team in (None, key.entry.team)})
    views = (_view(services, by_name[name]) for name in sorted(by_name))
    await request.send_list("keys", services.pacer.parts(views))


async def issue_key(request: AdminRequest) -> Reply:
    services = request.services
    body = await request.body()
    require_known(body, "team", "name", *_TERMS, "expires")
    team = body.get("team", "", str)
    if team not in services.config.teams:
        raise invalid("The field `team` must name a team of the config.")
    secret = f"sk-{secrets.token_hex(24)}"
    entry = KeyEntry(
        id=f"key_{secrets.token_hex(8)}",
        team=team,
        name=_name_in(body),
        sha256=digest(secret).hex(),
        terms=_terms_in(body, services.config),
        created=_now(services.clock),
        by=request.by,
        expires=_expiry_in(body, services.clock),
    )
    await services.issued_keys.catch_up()
    issued = services.issued_keys.keys.values()
    teams_names = [key.entry.name for key in issued if key.entry.team == team]
    if entry.name in teams_names or entry.name in services.config.teams[team].keys:
        message = "The team has a key of this name. Revoke that, or choose another."
        raise Refusal(message, code="conflict", status=409)
    if not has_room(own=len(teams_names), used=len(issued), size=MAX_KEYS):
        raise invalid(f"The team has {len(teams_names):,} issued keys, which is its share. Revoke some.")
    await _store(request, "key.issued", entry)
    return json_reply(_view(services, entry) | {"secret": secret}, headers={"cache-control": "no-store"})


async def change_key(request: AdminRequest) -> dict[str, Any]:
    body = await request.body()
    require_known(body, "expires")
    if "expires" not in body:
        raise invalid("The field `expires` is required; null means never.")
    entry = replace(await _find(request), expires=_expiry_in(body, request.services.clock))
    await _store(request, "key.changed", entry)
    return _view(request.services, entry)


async def revoke_key(request: AdminRequest) -> dict[str, Any]:
    entry = await _find(request)
    revocation = Revocation(id=entry.id, team=entry.team, name=entry.name, by=request.by)
    await request.services.issued_keys.register.revoke(
        entry, revocation, "key.revoked", by=request.by, team=entry.team, key=entry.name, reason=entry.id
    )
    return {"id": entry.id, "revoked": True}


async def _find(request: AdminRequest) -> KeyEntry:
    issued_keys = request.services.issued_keys
    await issued_keys.catch_up()
    key = issued_keys.keys.get(request.params["id"])
    if key is None:
        raise Refusal("No issued key has this id. A config's keys are changed there.", code="not_found")
    return key.entry


async def _store(request: AdminRequest, action: str, entry: KeyEntry) -> None:
    """Writes the entry, with its line in the audit log."""
    reason = entry.id
    if entry.expires is not None:
        reason += f", until {entry.expires:%Y-%m-%dT%H:%M:%SZ}"
    await request.services.issued_keys.register.put(
        entry, action, by=request.by, team=entry.team, key=entry.name, reason=reason
    )


def _view(services: AdminServices, entry: KeyEntry) -> dict[str, Any]:
    return {
        "id": entry.id,
        "team": entry.team,
        "name": entry.name,
        "created": entry.created,
        "by": entry.by,
        "expires": entry.expires,
        "status": _status_of(services, entry),
        **entry.terms,
    }


def _status_of(services: AdminServices, entry: KeyEntry) -> str:
    if entry.expires is not None and entry.expires <= _now(services.clock):
        return "expired"
    key = services.issued_keys.keys.get(entry.id)
    if key is not None and not key.is_admitted_by(services.config):
        return "disabled"
    return "active"


def _name_in(body: Request) -> str:
    try:
        return parse_name(body.get("name", "", str))
    except ValueError as error:
        raise invalid(f"The field `name` is not valid: {error}.") from None


def _terms_in(body: Request, config: Config) -> dict[str, Any]:
    terms = {name: body.get(name) for name in _TERMS if body.get(name) is not None}
    try:
        key_section(terms, config)
    except ConfigError as error:
        # Lines and columns would mean nothing to the caller, who sent no file.
        causes = re.sub(r"(?m)^key:\d+:\d+: ", "", str(error))
        raise invalid(causes.replace("\n", "; ")) from None
    return terms


def _expiry_in(body: Request, clock: Clock) -> datetime | None:
    given = body.get("expires", None, str | float)
    if given is None:
        return None
    now = _now(clock)
    try:
        moment = _parse_expiry(given, now)
    except (ValueError, OverflowError, OSError):
        moment = now
    if moment <= now:
        raise invalid("The field `expires` is a duration such as 30d, or a date or time in the future.")
    return moment


def _parse_expiry(given: str | float, now: datetime) -> datetime:
    """From a date or a time in ISO 8601, from seconds since the epoch, or from a duration."""
    if isinstance(given, str) and re.match(r"\d{4}-", given):
        moment = datetime.fromisoformat(given)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    is_number = not isinstance(given, str) or given.isdecimal()
    if is_number and float(given) >= _EPOCH_SECONDS_FROM:
        return datetime.fromtimestamp(float(given), UTC)
    return now + timedelta(seconds=parse_positive_duration(given))


def _now(clock: Clock) -> datetime:
    milliseconds = clock.wall() * 1000 // SECOND
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


ROUTES = [
    Route("GET", "/admin/keys", list_keys, Role.VIEWER),
    Route("POST", "/admin/keys", issue_key, Role.ADMIN),
    Route("PATCH", "/admin/keys/{id}", change_key, Role.ADMIN),
    Route("DELETE", "/admin/keys/{id}", revoke_key, Role.ADMIN),
]
