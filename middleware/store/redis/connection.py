"""The connection that carries a replica's batches: one command at a time, and nothing else.

Every call pays for two round trips, and redis-py's general client costs several times what this does. That
client still finds the node and explains a bad login, since a replica joins through it first.
"""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import hiredis

from middleware.store.base import StoreError
from middleware.store.redis.address import Node, RedisAddress
from middleware.store.redis.errors import store_error
from middleware.store.redis.scripts import Script

_NO_SCRIPT = "NOSCRIPT"

Command = tuple[bytes | str | int, ...]
OnReply = Callable[[Any], None]


class _Protocol(asyncio.Protocol):
    """Calls back once for each command, with its reply or with an exception."""

    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._reader = hiredis.Reader()
        self._command: Command = ()
        self._source = b""
        self._on_reply: OnReply | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, command: Command, source: bytes, on_reply: OnReply) -> None:
        """If the command runs a script by its digest, `source` is sent in case Redis lacks that."""
        if self.transport.is_closing():
            on_reply(self._closed_error())
            return
        self._command = command
        self._source = source
        self._on_reply = on_reply
        self.transport.write(hiredis.pack_command(command))  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        reply = self._reader.gets()
        on_reply = self._on_reply
        if reply is False or on_reply is None:
            return
        self._on_reply = None
        if not isinstance(reply, hiredis.ReplyError):
            on_reply(reply)
        elif self._source and str(reply).startswith(_NO_SCRIPT):
            self.send(("EVAL", self._source, *self._command[2:]), b"", on_reply)
        else:
            on_reply(store_error(reply, self._address))

    def connection_lost(self, error: Exception | None) -> None:
        if self._on_reply is not None:
            self._on_reply(self._closed_error())

    def abort(self) -> None:
        self._on_reply = None
        self.transport.abort()

    def _closed_error(self) -> StoreError:
        return store_error(ConnectionError("the connection was closed"), self._address)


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
        commands: list[Command] = []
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
            new_protocol = partial(_Protocol, address)
            _, self._protocol = await loop.create_connection(new_protocol, node.host, node.port, ssl=tls)
        except OSError as error:
            raise store_error(error, address) from None
        for command in commands:
            await _reply_to(partial(self._protocol.send, command, b""))
        self.node = node

    def start(self, script: Script, arguments: Command, on_reply: OnReply) -> None:
        """Runs a script. Unless it is closed first, it calls back with the reply or with a `StoreError`."""
        if self._protocol is None:
            raise StoreError(f"{self._address} is not connected")
        self._protocol.send(("EVALSHA", script.digest, *self._keys, *arguments), script.source, on_reply)

    async def run(self, script: Script, arguments: Command) -> Any:
        """Runs a script, and returns its reply."""
        return await _reply_to(partial(self.start, script, arguments))

    def close(self) -> None:
        if self._protocol is not None:
            self._protocol.abort()
        self._protocol = None
        self.node = None


async def _reply_to(send: Callable[[OnReply], None]) -> Any:
    future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def on_reply(reply: Any) -> None:
        if not future.done():
            future.set_result(reply)

    send(on_reply)
    reply = await future
    if isinstance(reply, StoreError):
        raise reply
    return reply


def _tls_context(address: RedisAddress) -> ssl.SSLContext:
    paths = address.tls_files
    context = ssl.create_default_context()
    if "ssl_ca_certs" in paths:
        context.load_verify_locations(paths["ssl_ca_certs"])
    if "ssl_certfile" in paths:
        context.load_cert_chain(paths["ssl_certfile"], paths.get("ssl_keyfile"), password="")
    return context
