"""Who is calling. A key is looked up by its hash."""

from collections.abc import Sequence
from dataclasses import dataclass

from multidict import CIMultiDict, MultiMapping

from gateway.config.checks import digest
from gateway.transport.headers import NOT_FROM_CLIENTS, Outbound, drop
from middleware import Refusal
from middleware.layer import Next
from middleware.patterns import matches_any

_MAX_SESSION = 128
_SHORTEST_FINDABLE_SECRET = 8
"""A shorter one would be found in headers that have nothing to do with it."""


@dataclass(slots=True)
class Caller:
    team: str
    key: str
    allowed: Sequence[Sequence[str]]
    """The team's and the key's model patterns, where given. A model must match each list."""
    chain: Next
    agents: Sequence[str]
    expires: int = 0
    """On the wall clock, unless it never does."""

    def require_unexpired(self, now: int) -> None:
        if self.expires <= now:
            raise Refusal("This API key has expired or been revoked.", code="invalid_api_key")

    def may_use(self, model: str) -> bool:
        return not self.allowed or all(matches_any(patterns, model) for patterns in self.allowed)

    def require(self, model: str) -> None:
        if not self.may_use(model):
            raise Refusal(f"The key {self.team}/{self.key} may not use the model `{model[:256]}`.")


def bearer(headers: MultiMapping[str]) -> str:
    value = headers.get("authorization", "")
    return value[7:].strip() if value[:7].lower() == "bearer " else ""


def authenticate(headers: MultiMapping[str], callers: dict[bytes, Caller]) -> tuple[Caller, str]:
    """The caller and its secret. Claude Code can send both headers, with a stale value in one."""
    token = bearer(headers)
    if token and (caller := callers.get(digest(token))):
        return caller, token
    key = headers.get("x-api-key", "").strip()
    if key and (caller := callers.get(digest(key))):
        return caller, key
    if token or key:
        raise Refusal("The gateway doesn't know this API key.", code="invalid_api_key")
    raise Refusal("No API key was sent: use `Authorization: Bearer` or `x-api-key`.", code="invalid_api_key")


class CachedAuth:
    """What follows from a caller's headers. On one connection they seldom change, so the last is kept."""

    __slots__ = ("caller", "hashed", "headers", "outbound", "secret", "session")

    def __init__(self, caller: Caller, secret: str, headers: CIMultiDict[str]) -> None:
        self.caller = caller
        self.hashed = digest(secret)
        self.secret = secret
        self.headers = headers
        self.session = _session_of(headers, secret)
        drop(kept := headers.copy(), NOT_FROM_CLIENTS)
        if secret in "".join(kept.values()):
            kept = CIMultiDict([pair for pair in kept.items() if not _shows(secret, pair[1])])
        self.outbound = Outbound(kept)


def without_secret(query: str, secret: str) -> str:
    if secret not in query:
        return query
    return "&".join(part for part in query.split("&") if not _part_shows(secret, part))


def _part_shows(secret: str, part: str) -> bool:
    return _shows(secret, part) or _shows(secret, part.partition("=")[2])


def _session_of(headers: MultiMapping[str], secret: str) -> str:
    """Ours, Claude Code's or Codex's. One that isn't fit for a log is replaced by its hash."""
    get = headers.get
    session = get("x-gateway-session") or get("x-claude-code-session-id") or get("session-id") or ""
    if session and (len(session) > _MAX_SESSION or not session.isprintable() or _shows(secret, session)):
        return f"sha256:{digest('session ' + session).hex()[:32]}"
    return session


def _shows(secret: str, text: str) -> bool:
    return secret in text if len(secret) >= _SHORTEST_FINDABLE_SECRET else secret == text
