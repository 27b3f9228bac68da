"""An HTTP client of a running gateway, for the commands that call one.

It never follows a redirect, so a key goes only to the URL that it was meant for. Every failure to get an
answer is a `CommandError` that names that URL.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from gateway.cli.command import CommandError
from gateway.config import ConfigError
from gateway.config.values import Address, parse_base_url, parse_secret

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Client:
    """Sends requests to one listener, with one key."""

    def __init__(self, *, url: str, key: str, key_variable: str) -> None:
        """Raises `ConfigError` for a bad URL or key. It blames a bad key on the variable `key_variable`."""
        try:
            parse_base_url(url)
        except ValueError:
            raise ConfigError("--url: expected a URL such as http://127.0.0.1:8080") from None
        try:
            secret = parse_secret(key)
        except ValueError as error:
            raise ConfigError(f"{key_variable}: {error}") from None
        self._headers = {"authorization": f"Bearer {secret}"}
        self._url = url.strip().rstrip("/").removesuffix("/v1")

    @asynccontextmanager
    async def request(self, method: str, path: str, **options: Any) -> AsyncIterator["ClientResponse"]:
        """Yields the response if its status is 200. `options` are aiohttp's, such as `params` and `json`."""
        import aiohttp  # It is slow to load, and `--help`, `init` and `schema` have no use for it.

        timeout = aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
        url = self._url + path
        try:
            async with aiohttp.request(
                method, url, headers=self._headers, timeout=timeout, allow_redirects=False, **options
            ) as response:
                if response.status != 200:
                    raise CommandError(f"{self._url} answered: {await _error_message(response)}")
                yield response
        except aiohttp.ClientConnectorError as error:
            raise CommandError(f"can't reach {self._url}: {_cause(error)}; is the gateway running?") from None
        except (aiohttp.ClientError, TimeoutError):
            raise CommandError(f"{self._url} broke off its answer; its log may have the cause") from None

    async def request_json(self, method: str, path: str, **options: Any) -> Any:
        """Makes a request as `request` does, and returns its decoded answer."""
        async with self.request(method, path, **options) as response:
            return await response.json()

    async def paginate(self, path: str, field: str, **filters: Any) -> AsyncIterator[dict[str, Any]]:
        """Yields the items in `field` of each page of a list. A filter whose value is empty is left out."""
        query = {name: value for name, value in filters.items() if value}
        while True:
            page = await self.request_json("GET", path, params=query)
            for item in page[field]:
                yield item
            if not page["next"]:
                return
            query["after"] = page["next"]


def url_of(address: Address) -> str:
    """Returns the URL at which this machine reaches a listener of the config."""
    if not address.port:
        raise ConfigError("the config leaves the port to chance: give --url")
    host = _LOOPBACK_FOR_WILDCARD.get(address.host, address.host)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{address.port}"


async def _error_message(response: "ClientResponse") -> Any:
    """Returns the message in an error of the gateway's, or the status if something else has answered."""
    try:
        return msgspec.json.decode(await response.read())["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return f"HTTP {response.status}"


def _cause(error: OSError) -> str:
    # A resolver's error has a negative number, which `os.strerror` doesn't know.
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or ""
