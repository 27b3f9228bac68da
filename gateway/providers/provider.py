"""A configured provider with one of its keys: where it is, and how a request to it begins."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from multidict import CIMultiDict

from gateway.config import schema
from gateway.config.presets import preset_of
from gateway.config.rules import rules_in
from gateway.transport.headers import NOT_FROM_CLIENTS, Outbound, header_lines
from gateway.transport.pool import Pool
from middleware.limits.rules import rate_limits

_REFUSE_MAX_TOKENS = ("api.openai.com", ".azure.com")


class Provider:
    def __init__(self, name: str, section: schema.Provider, pool: Pool, key: str, secrets: list[str]) -> None:
        url, self.preset = section.base_url, preset_of(section)
        self.name = self.holder = name
        """`holder` is whose account has the objects that are made with this key. It is stored."""
        if len(section.api_key) > 1:
            self.holder = f"{name}#{hashlib.sha256(f'holder {key}'.encode()).hexdigest()[:8]}"
        self.url = url.geturl()
        self.dialects: Sequence[str] = section.dialects
        self.pool = pool
        self.drop = (*self.preset.drop, *section.drop)
        newer = str(url.hostname).endswith(_REFUSE_MAX_TOKENS) or self.preset.dialects[:1] == ("responses",)
        self.max_tokens_field = section.max_tokens_field or (
            "max_completion_tokens" if newer else "max_tokens"
        )
        self._query = url.query
        self._secrets = secrets
        self._not_from_clients = NOT_FROM_CLIENTS.union(section.headers)
        self._has_own_headers = bool(section.headers)
        self._starts: dict[str, tuple[str, str]] = {}
        """By dialect: the path, and our own header lines."""
        for dialect in section.dialects:
            path, own = url.path.rstrip("/"), {"host": url.netloc, "accept-encoding": "identity"}
            if dialect == "messages" and self.preset.claude_path:
                path = path.removesuffix(self.preset.path) + self.preset.claude_path
            if key and dialect == "messages" and not self.preset.bearer_for_messages:
                own["x-api-key"] = key
            elif key:
                own["authorization"] = f"Bearer {key}"
            self._starts[dialect] = path, header_lines(CIMultiDict(own | section.headers))

    def dialects_for(self, model: str) -> Sequence[str]:
        if not self.preset.claude_path:
            return self.dialects
        fitting = [each for each in self.dialects if (each == "messages") == ("claude" in model)]
        return fitting or self.dialects

    def client_lines(self, headers: CIMultiDict[str], received: Outbound | None) -> str:
        if received is not None and not self._has_own_headers and headers == received.headers:
            return received.lines
        return header_lines(headers, self._not_from_clients)

    def head(self, method: str, path: str, query: str, dialect: str, client_lines: str, size: int) -> bytes:
        if self._query:
            query = f"{self._query}&{query}" if query else self._query
        length = f"content-length: {size}\r\n" if method == "POST" else ""
        stem, own_lines = self._starts[dialect]
        return (
            f"{method} {stem}{path}{'?' if query else ''}{query} HTTP/1.1\r\n"
            f"{own_lines}{client_lines}{length}\r\n"
        ).encode("utf-8", "surrogateescape")

    def scrub(self, data: bytes) -> bytes:
        """An error may quote the request that it answers, credentials and all."""
        for secret in self._secrets:
            data = data.replace(secret.encode(), b"[redacted]")
        return data


class ProviderEntry:
    """All of its keys share its connections and its quotas."""

    def __init__(self, name: str, section: schema.Provider, folder: Path, secrets: list[str]) -> None:
        self.pool = Pool(section.base_url, section.proxy, section.ca_file and folder / section.ca_file)
        keys = list(dict.fromkeys(filter(None, section.api_key))) or [""]
        self.accounts = [Provider(name, section, self.pool, key, secrets) for key in keys]
        self.quotas = [limit for rule in rules_in(section.limits) for limit in rate_limits(rule, name)]
