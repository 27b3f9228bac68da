"""A configured provider, and its accounts: one for each of its keys.

The accounts of a provider share its connections and its quotas. Each has its own credentials, its own
circuit breakers, and its own stored objects at the provider. Whatever is the same in every request's head
is written out once, here.
"""

from collections.abc import Sequence
from pathlib import Path

from multidict import CIMultiDict

from gateway.config import schema
from gateway.config.presets import Preset, preset_of
from gateway.config.rules import rules_in
from gateway.credentials.base import Credentials, Signer
from gateway.credentials.static_key import StaticKey
from gateway.dialects.registry import KEY_HEADERS
from gateway.endpoints import DIALECTS
from gateway.transport.headers import NOT_FROM_CLIENTS, Outbound, header_lines
from gateway.transport.pool import Pool
from middleware.limits.rules import Limit, rate_limits

_CLAUDE = "claude"


def credentials_of(section: schema.Provider) -> list[Credentials]:
    """Chooses how the gateway authenticates to a provider: one item for each account, and at least one."""
    keys = dict.fromkeys(key for key in section.api_key if key)
    if not keys:
        return [StaticKey("")]
    return [StaticKey(key) for key in keys]


def quotas_of(name: str, section: schema.Provider) -> list[Limit]:
    """Returns the rate limits that the config sets on a provider."""
    quotas: list[Limit] = []
    for rule in rules_in(section.limits):
        quotas.extend(rate_limits(rule, name))
    return quotas


def is_claudes_dialect(dialect: str) -> bool:
    """Whether a preset's `claude_path` applies to calls in this dialect."""
    return DIALECTS[dialect].model_family == _CLAUDE


class Provider:
    """One entry of the config's `providers`. Making it raises `OSError` if its `ca_file` can't be used."""

    def __init__(
        self,
        *,
        name: str,
        section: schema.Provider,
        folder: Path,
        quotas: Sequence[Limit],
        secrets: Sequence[str],
    ) -> None:
        """`folder` is the config's. `secrets` are redacted from the provider's errors."""
        ca_file = None if section.ca_file is None else folder / section.ca_file
        self.name = name
        self.url = section.base_url.geturl()
        self.dialects: Sequence[str] = section.dialects
        self.preset = preset_of(section)
        self.section = section
        self.quotas = quotas
        self.pool = Pool(section.base_url, section.proxy, ca_file)
        self.accounts = [
            ProviderAccount(
                name=name,
                account_id=account_id,
                section=section,
                pool=self.pool,
                credentials=credentials,
                secrets=secrets,
            )
            for account_id, credentials in _credentials_by_account_id(name, section).items()
        ]

    def dialects_for(self, model: str) -> Sequence[str]:
        """Returns the dialects in which the provider serves `model`, in the config's order."""
        if not self.preset.claude_path:
            return self.dialects
        # Such a provider serves Claude in Claude's own dialect alone, and no other model in that one.
        is_claude = _CLAUDE in model
        fitting = [dialect for dialect in self.dialects if is_claudes_dialect(dialect) == is_claude]
        return fitting or self.dialects


class ProviderAccount:
    """A provider with one of its credentials. It writes the heads of the requests that are made with them."""

    def __init__(
        self,
        *,
        name: str,
        account_id: str,
        section: schema.Provider,
        pool: Pool,
        credentials: Credentials,
        secrets: Sequence[str],
    ) -> None:
        url = section.base_url
        preset = preset_of(section)
        self.name = name
        """The provider's name, which all its accounts share."""
        self.id = account_id
        """Is stored with each object that the provider keeps for this account."""
        self.url = url.geturl()
        self.identity = (name, self.url, credentials.fingerprint, section.proxy, *section.headers.items())
        """Is equal in two configs if the provider can't tell their requests apart."""
        self.origin = f"{url.scheme}://{url.netloc}"
        self.dialects: Sequence[str] = section.dialects
        self.pool = pool
        self.signer = credentials if isinstance(credentials, Signer) else None
        """None if the credentials are static, and so already in every head."""
        self._query = url.query
        self._secrets = secrets
        self._not_from_clients = NOT_FROM_CLIENTS.union(KEY_HEADERS, section.headers)
        self._has_own_headers = bool(section.headers)
        self._base_paths = {dialect: _base_path(section, preset, dialect) for dialect in self.dialects}
        self._own_lines = {
            dialect: _own_lines(section, credentials, _key_header(preset, dialect))
            for dialect in self.dialects
        }

    def client_lines(self, headers: CIMultiDict[str], received: Outbound | None) -> str:
        """Returns the header lines that are passed on from the client.

        `received` holds the client's headers as they came, whose lines are reused if no layer changed them.
        """
        if received is not None and not self._has_own_headers and headers == received.headers:
            return received.lines
        return header_lines(headers, self._not_from_clients)

    def head(self, method: str, path: str, query: str, dialect: str, client_lines: str, size: int) -> bytes:
        """Returns a request's line and headers. `path` is under the base URL, and `size` is the body's."""
        if self._query:
            query = f"{self._query}&{query}" if query else self._query
        if query:
            path = f"{path}?{query}"
        length = f"content-length: {size}\r\n" if method == "POST" else ""
        return (
            f"{method} {self._base_paths[dialect]}{path} HTTP/1.1\r\n"
            f"{self._own_lines[dialect]}{client_lines}{length}\r\n"
        ).encode("utf-8", "surrogateescape")

    def scrub(self, data: bytes) -> bytes:
        """Redacts secrets, since an error may quote the request that it answers, credentials and all."""
        secrets = list(self._secrets)
        if self.signer is not None:
            secrets.extend(token for token in self.signer.secrets() if token)
        for secret in secrets:
            data = data.replace(secret.encode(), b"[redacted]")
        return data


def _credentials_by_account_id(name: str, section: schema.Provider) -> dict[str, Credentials]:
    """Stores hold these ids. A provider's only account has its name, so that a new key keeps its objects."""
    all_credentials = credentials_of(section)
    if len(all_credentials) == 1 and len(section.api_key) <= 1:
        return {name: all_credentials[0]}
    by_id = {f"{name}#{credentials.fingerprint}": credentials for credentials in all_credentials}
    if len(by_id) < len(all_credentials):
        raise ValueError("each of a provider's credentials needs a `fingerprint` of its own")
    return by_id


def _base_path(section: schema.Provider, preset: Preset, dialect: str) -> str:
    path = section.base_url.path.rstrip("/")
    if preset.claude_path and is_claudes_dialect(dialect):
        return path.removesuffix(preset.path) + preset.claude_path
    return path


def _key_header(preset: Preset, dialect: str) -> str:
    """Returns the header in which the provider takes an API key for calls in `dialect`."""
    own_header = DIALECTS[dialect].key_header
    if own_header and not preset.bearer_for_messages:
        return own_header
    return "authorization"


def _own_lines(section: schema.Provider, credentials: Credentials, key_header: str) -> str:
    """Returns the header lines that the gateway adds to every request."""
    headers = {
        "host": section.base_url.netloc,
        "accept-encoding": "identity",
        **credentials.static_headers(key_header),
        **section.headers,
    }
    return header_lines(CIMultiDict(headers))
