"""One redis-py client, for a single node, a Sentinel's master or a cluster.

It raises only `StoreError`. It never retries a command that may have run: only the caller knows whether
that is safe.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from middleware.store.redis.address import Node, RedisAddress
from middleware.store.redis.errors import PermanentStoreError, store_error, timed_out
from middleware.store.redis.scripts import Script

TICK_SECONDS = 0.05
"""Waits are counted in ticks and not by a clock, so that our own loop's stall isn't blamed on Redis."""
TIMEOUT_TICKS = 12
"""Ticks without an answer, after which Redis counts as down."""
_QUEUED_TIMEOUT_FACTOR = 10
"""A command that waits for a connection while others are answered gets this many times as long."""
_CONNECT_SECONDS = 2
_DISCONNECT_SECONDS = 0.5
_SENTINEL_SECONDS = 0.5
_CLUSTER_SECONDS = 2
"""After this a node that doesn't answer is passed over. Callers have shorter deadlines of their own."""
_CLUSTER_REFRESH_SECONDS = 5 * _CLUSTER_SECONDS
_MAX_AT_ONCE = 32

Result = TypeVar("Result")
Argument = bytes | str | int


class RedisClient:
    """Runs scripts on the keys under one `prefix`, which holds their hash tag. It connects on first use."""

    def __init__(self, address: RedisAddress, prefix: str) -> None:
        # Importing redis-py takes a fifth of a second, which the embedded store shouldn't pay.
        from redis.exceptions import NoScriptError

        _check_tls_files(address)
        self.address = address
        self.prefix = prefix
        # A script is given a count of two keys, and neither exists. While a cluster moves their slot, it
        # answers a script that names two missing keys with TRYAGAIN. So none runs on half of the ledger.
        self.keys = (2, prefix, f"{prefix}-")
        self._no_script_error = NoScriptError
        self._redis, self._sentinel = _new_clients(address)
        self._connections = asyncio.Semaphore(_MAX_AT_ONCE)
        self._answer_count = 0
        self._refreshing: asyncio.Task[None] | None = None

    async def run(self, script: Script, *arguments: Argument) -> Any:
        """Runs a script, and sends its source if Redis lacks that. It has no deadline: see `with_timeout`."""
        try:
            try:
                return await self._redis.execute_command("EVALSHA", script.digest, *self.keys, *arguments)
            except self._no_script_error:
                return await self._redis.execute_command("EVAL", script.source, *self.keys, *arguments)
        except Exception as error:  # redis-py also lets ssl's errors, and others, through
            raise store_error(error, self.address) from None

    async def get(self, key: str, length: int) -> bytes:
        """Up to `length` bytes of a key under the prefix. It has no deadline: see `with_timeout`."""
        try:
            value: bytes = await self._redis.execute_command("GETRANGE", self.prefix + key, 0, length - 1)
        except Exception as error:
            raise store_error(error, self.address) from None
        return value

    async def with_timeout(self, work: Callable[[], Awaitable[Result]], ticks: int = TIMEOUT_TICKS) -> Result:
        """Runs `work` once a connection is free, and gives up when Redis has been silent for `ticks`.

        Waiting for a connection doesn't count while others are answered, unless that lasts too.
        """
        loop = asyncio.get_running_loop()
        answers_at_start = self._answer_count
        answers_at_last_tick = self._answer_count
        silent_ticks = 0
        all_ticks = 0
        sent = False
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer, answers_at_last_tick, silent_ticks, all_ticks
            all_ticks += 1
            if sent or self._answer_count == answers_at_last_tick:
                silent_ticks += 1
            else:
                silent_ticks = 0
            answers_at_last_tick = self._answer_count
            if silent_ticks < ticks and all_ticks < _QUEUED_TIMEOUT_FACTOR * ticks:
                timer = loop.call_later(TICK_SECONDS, tick)
            else:
                deadline.reschedule(0)

        timer = loop.call_later(TICK_SECONDS, tick)
        try:
            async with asyncio.timeout(None) as deadline, self._connections:
                sent = True
                result = await work()
        except TimeoutError:
            if sent and self._answer_count == answers_at_start:
                self._refresh_cluster_soon()
            raise timed_out(self.address) from None
        finally:
            timer.cancel()
        self._answer_count += 1
        return result

    async def settings(self) -> dict[str, Any]:
        """What the server will tell of its INFO, and of `save`. Hosted ones often refuse CONFIG."""
        found: dict[str, Any] = {}
        with suppress(Exception):
            options = {}
            if self.address.kind == "cluster":
                options["target_nodes"] = self._redis.get_node_from_key(self.prefix)
            async with asyncio.timeout(_CONNECT_SECONDS):
                found |= await self._redis.info(**options)
                found |= await self._redis.config_get("save", **options)
        return found

    def node(self) -> Node:
        """The server that has the prefix's keys, as far as is known since the last command."""
        if self.address.kind == "cluster":
            node = self._redis.get_node_from_key(self.prefix)
            return Node(node.host, node.port)
        if self.address.kind == "sentinel":
            return Node(*self._redis.connection_pool.master_address)
        return self.address.nodes[0]

    async def has_moved(self, known_master: Node | None = None) -> bool:
        """Whether Sentinel names another master. The old one can go on taking writes for some seconds."""
        if self._sentinel is None:
            return False
        known_master = known_master or self._redis.connection_pool.master_address
        if known_master:
            with suppress(Exception):
                return bool(await self._sentinel.discover_master(self.address.service) != known_master)
        return False

    async def disconnect(self) -> None:
        """Drops the connections. The next use connects again, and finds the master or the cluster anew."""
        with suppress(Exception):
            async with asyncio.timeout(_DISCONNECT_SECONDS):
                if self.address.kind == "cluster":
                    await self._redis.aclose()
                else:
                    await self._redis.connection_pool.disconnect()

    async def close(self) -> None:
        if self._refreshing is not None:
            self._refreshing.cancel()
        await self.disconnect()
        if self._sentinel is not None:
            with suppress(Exception):
                await self._sentinel.aclose()

    def _refresh_cluster_soon(self) -> None:
        """A silent node may have been replaced, which redis-py learns only from a failure of its own."""
        if self.address.kind == "cluster" and self._refreshing is None:
            self._refreshing = asyncio.create_task(self._refresh_cluster())

    async def _refresh_cluster(self) -> None:
        try:
            await self.disconnect()
            async with asyncio.timeout(_CLUSTER_REFRESH_SECONDS):
                await self._redis.initialize()
        except Exception:
            pass  # the next use reports it
        finally:
            self._refreshing = None


def _new_clients(address: RedisAddress) -> tuple[Any, Any]:
    """redis-py's client for the data, and its client for the Sentinels or else None."""
    import redis.asyncio as redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

    options: dict[str, Any] = {
        "username": address.login.username or None,
        "password": address.login.password or None,
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_connect_timeout": _CONNECT_SECONDS,
        "socket_timeout": None,
        "max_connections": 4 * _MAX_AT_ONCE,
        "ssl": address.tls,
    }
    for name, path in address.tls_files.items():
        options[name] = str(path)

    if address.kind == "cluster":
        options["socket_timeout"] = _CLUSTER_SECONDS
        nodes = [redis.cluster.ClusterNode(node.host, node.port) for node in address.nodes]
        return redis.RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options), None
    if address.kind == "sentinel":
        sentinel_options = options | {
            "username": address.sentinel_login.username or None,
            "password": address.sentinel_login.password or None,
            "socket_timeout": _SENTINEL_SECONDS,
            "socket_connect_timeout": _SENTINEL_SECONDS,
        }
        sentinel: Any = redis.Sentinel(address.nodes, sentinel_kwargs=sentinel_options)
        return sentinel.master_for(address.service, db=address.db, **options), sentinel
    node = address.nodes[0]
    return redis.Redis(host=node.host, port=node.port, db=address.db, **options), None


def _check_tls_files(address: RedisAddress) -> None:
    """Loads the certificates now, so that a bad file is a permanent error and not a failure to connect."""
    paths = address.tls_files
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if "ssl_ca_certs" in paths:
            context.load_verify_locations(paths["ssl_ca_certs"])
        if "ssl_certfile" in paths:
            context.load_cert_chain(paths["ssl_certfile"], paths.get("ssl_keyfile"), password="")
    except OSError as error:
        cause = "it is not the PEM that was expected" if isinstance(error, ssl.SSLError) else error.strerror
        raise PermanentStoreError(f"a certificate file of {address} can't be used: {cause}") from None
