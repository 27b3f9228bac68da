"""What the commands that are clients of a running gateway share."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from gateway.config import ConfigError
from gateway.config.load import load_admin
from gateway.config.values import Address, parse_base_url, parse_secret

ADMIN_KEY_VARIABLE = "SCALLION_ADMIN_KEY"
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class CommandError(Exception):
    pass


class Client:
    def __init__(self, url: str, key: str, key_variable: str) -> None:
        try:
            parse_base_url(url)
        except ValueError:
            raise ConfigError("--url: expected a URL such as http://127.0.0.1:8080") from None
        try:
            self._headers = {"authorization": f"Bearer {parse_secret(key)}"}
        except ValueError as error:
            raise ConfigError(f"{key_variable}: {error}") from None
        self._url = url.strip().rstrip("/").removesuffix("/v1")

    @asynccontextmanager
    async def request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        options |= {"headers": self._headers, "timeout": aiohttp.ClientTimeout(connect=10, sock_read=60)}
        try:
            async with aiohttp.request(
                method, self._url + path, allow_redirects=False, **options
            ) as response:
                if response.status != 200:
                    cause = f"HTTP {response.status}"
                    with suppress(ValueError, LookupError, TypeError):
                        cause = msgspec.json.decode(await response.read())["error"]["message"]
                    raise CommandError(f"{self._url} answered: {cause}")
                yield response
        except aiohttp.ClientConnectorError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or ""
            raise CommandError(f"can't reach {self._url}: {cause}; is the gateway running?") from None
        except (aiohttp.ClientError, TimeoutError):
            raise CommandError(f"{self._url} broke off its answer; its log may have the cause") from None


def admin_client(arguments: argparse.Namespace, own_key_first: bool = False) -> Client:
    """With `own_key_first`, the environment's key wins, so that the audit log names its holder."""
    url, given = arguments.url, os.environ.get(ADMIN_KEY_VARIABLE, "")
    key = given if url or own_key_first else ""
    if not url or (not key and arguments.config.exists()):
        admin = load_admin(arguments.config)
        named = sorted(admin.keys.values(), key=lambda each: each.role)
        key = key or admin.key or next((each.secret[0] for each in named if each.secret), given)
        url = url or url_of(admin.listen)
    if not key:
        raise ConfigError(f"no admin key: set {ADMIN_KEY_VARIABLE}, or give a --config that has one")
    return Client(url, key, ADMIN_KEY_VARIABLE)


def url_of(address: Address) -> str:
    if not address.port:
        raise ConfigError("the config leaves the port to chance: give --url")
    host = _ANY_ADDRESS.get(address.host, address.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{address.port}"
