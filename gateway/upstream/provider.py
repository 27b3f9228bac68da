"""A configured provider: where it is, and how a request to it begins."""

from pathlib import Path

from multidict import CIMultiDict

from gateway.config import schema
from gateway.upstream.headers import NOT_FROM_CLIENTS, Outbound, header_lines
from gateway.upstream.pool import Pool


class Provider:
    def __init__(self, name: str, section: schema.Provider, folder: Path, secrets: list[str]) -> None:
        url = section.base_url
        self.name = name
        self.url = url.geturl()
        self.dialects = section.dialects
        self.pool = Pool(url, section.proxy, section.ca_file and folder / section.ca_file)
        self._path, self._query = url.path.rstrip("/"), url.query
        self._secrets = secrets
        self._not_from_clients = NOT_FROM_CLIENTS.union(section.headers)
        self._has_own_headers = bool(section.headers)
        self._own_lines: dict[str, str] = {}
        for dialect in section.dialects:
            own = {"host": url.netloc, "accept-encoding": "identity"}
            if section.api_key and dialect == "messages":
                own["x-api-key"] = section.api_key
            elif section.api_key:
                own["authorization"] = f"Bearer {section.api_key}"
            self._own_lines[dialect] = header_lines(CIMultiDict(own | section.headers))

    def client_lines(self, headers: CIMultiDict[str], received: Outbound | None) -> str:
        if received is not None and not self._has_own_headers and headers == received.headers:
            return received.lines
        return header_lines(headers, self._not_from_clients)

    def head(self, method: str, path: str, query: str, dialect: str, client_lines: str, size: int) -> bytes:
        if self._query:
            query = f"{self._query}&{query}" if query else self._query
        length = f"content-length: {size}\r\n" if method == "POST" else ""
        return (
            f"{method} {self._path}{path}{'?' if query else ''}{query} HTTP/1.1\r\n"
            f"{self._own_lines[dialect]}{client_lines}{length}\r\n"
        ).encode("utf-8", "surrogateescape")

    def scrub(self, data: bytes) -> bytes:
        """An error may quote the request that it answers, credentials and all."""
        for secret in self._secrets:
            data = data.replace(secret.encode(), b"[redacted]")
        return data
