"""The connection that carries a replica's batches: one command at a time, and nothing else.

Every call pays for two round trips, and redis-py's general client costs several times what this does. That
client still finds the node and explains a bad login, since a replica joins through it first.
"""

import asyncio
import ssl
from typing import Any, cast

import hiredis

from middleware.store.base import StoreError
from middleware.store.redis.address import Node, RedisAddress
from middleware.store.redis.errors import store_error
from middleware.store.redis.scripts import Script

_NO_SCRIPT = "NOSCRIPT"


class _Protocol(asyncio.Protocol):
    """Gives each reply to the future that waits for it. An error reply is a value like any other."""

    def __init__(self) -> None:
        self._reader = hiredis.Reader()
        self._reply: asyncio.Future[Any] | None = None
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, command: tuple[Any, ...]) -> asyncio.Future[Any]:
        if self.transport.is_closing():
            raise ConnectionError("the connection was closed")
        self._reply = self._loop.create_future()
        self.transport.write(hiredis.pack_command(command))
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        reply = self._reader.gets()
        if reply is not False and self._reply is not None and not self._reply.done():
            self._reply.set_result(reply)

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(ConnectionError("the connection was closed"))


class Connection:
    """Runs scripts on one node, with these `keys`. It raises only `StoreError`, and has no deadlines.

    After an error or a cancellation it must be closed, and can then be opened again.
    """

    def __init__(self, address: RedisAddress, keys: tuple[int | str, ...]) -> None:
        self.node: Node | None = None
        """Where it is connected."""
        self._address = address
        self._keys = keys
        self._protocol: _Protocol | None = None

    async def open(self, node: Node) -> None:
        address = self._address
        commands: list[tuple[Any, ...]] = []
        if address.login.username:
            commands.append(("AUTH", *address.login))
        elif address.login.password:
            commands.append(("AUTH", address.login.password))
        if address.db:
            commands.append(("SELECT", address.db))
        try:
            # The files are read each time, since certificates are renewed.
            tls = await asyncio.to_thread(_tls_context, address) if address.tls else None
            loop = asyncio.get_running_loop()
            _, self._protocol = await loop.create_connection(_Protocol, node.host, node.port, ssl=tls)
            for command in commands:
                reply = await self._protocol.send(command)
                if isinstance(reply, hiredis.ReplyError):
                    raise store_error(reply, address)
        except OSError as error:
            raise store_error(error, address) from None
        self.node = node

    async def run(self, script: Script, *arguments: bytes | str | int) -> Any:
        """Runs a script, and sends its source if Redis lacks that."""
        protocol = self._protocol
        if protocol is None:
            raise StoreError(f"{self._address} is not connected")
        try:
            reply = await protocol.send(("EVALSHA", script.digest, *self._keys, *arguments))
            if isinstance(reply, hiredis.ReplyError) and str(reply).startswith(_NO_SCRIPT):
                reply = await protocol.send(("EVAL", script.source, *self._keys, *arguments))
        except OSError as error:
            raise store_error(error, self._address) from None
        if isinstance(reply, hiredis.ReplyError):
            raise store_error(reply, self._address)
        return reply

    def close(self) -> None:
        if self._protocol is not None:
            self._protocol.transport.abort()
        self._protocol = None
        self.node = None


def _tls_context(address: RedisAddress) -> ssl.SSLContext:
    paths = address.tls_files
    context = ssl.create_default_context()
    if "ssl_ca_certs" in paths:
        context.load_verify_locations(paths["ssl_ca_certs"])
    if "ssl_certfile" in paths:
        context.load_cert_chain(paths["ssl_certfile"], paths.get("ssl_keyfile"), password="")
    return context
