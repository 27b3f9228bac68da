"""One redis-py client, for a single node, a Sentinel's master or a cluster. It raises only `StoreError`."""

import asyncio
import hashlib
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

from middleware.store.base import StoreError
from middleware.store.redis.address import RedisAddress

FORMAT_VERSION = 1
LEDGER = ("state", "buckets", "books", "leases", "admission", "operations")
TICK_SECONDS = 0.05
"""Waits are counted in these and not by a clock, so that our own loop's stall isn't blamed on Redis."""
PATIENCE = 12
"""Ticks without an answer, after which Redis counts as down."""
_CONNECT_SECONDS = 2
_SENTINEL_SECONDS = 0.5
_CLUSTER_SECONDS = 2
"""After which a node that doesn't answer is passed over. Callers have shorter deadlines of their own."""
_MAX_AT_ONCE = 32

Result = TypeVar("Result")


class Unfit(StoreError):
    """A fault that waiting won't mend, such as a wrong password."""


class Script(NamedTuple):
    source: bytes
    digest: str


@cache
def script_of(*parts: str) -> Script:
    source = b"\n".join((files(__package__) / "lua" / f"{part}.lua").read_bytes() for part in parts)
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest())


class RedisClient:
    def __init__(self, address: RedisAddress, prefix: str) -> None:
        """Connects only when first used. `prefix` begins every key, and holds the hash tag."""
        import redis.asyncio as redis  # a fifth of a second, which the embedded store shouldn't pay
        from redis import exceptions
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        _check_files(address)
        self.address = address
        self.prefix = prefix
        # Neither exists. While a cluster moves their slot, it answers a script that names two missing keys
        # with TRYAGAIN, and so none runs on a node that has only half of the ledger.
        self._keys = (2, prefix, f"{prefix}-")
        self._errors = exceptions
        self._connections = asyncio.Semaphore(_MAX_AT_ONCE)
        self._answers = 0
        self._refreshing: asyncio.Task[None] | None = None
        options: dict[str, Any] = {
            "username": address.login[0] or None,
            "password": address.login[1] or None,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "socket_connect_timeout": _CONNECT_SECONDS,
            "socket_timeout": None,
            "max_connections": 4 * _MAX_AT_ONCE,
        }
        tls: dict[str, Any] = {name: str(path) for name, path in address.tls_files.items()}
        tls["ssl"] = address.tls
        self._client: Any
        self._sentinel: Any = None
        if address.kind == "cluster":
            options |= {"socket_timeout": _CLUSTER_SECONDS, "require_full_coverage": False}
            nodes = [redis.cluster.ClusterNode(*node) for node in address.nodes]
            self._client = redis.RedisCluster(startup_nodes=nodes, **options, **tls)
        elif address.kind == "sentinel":
            asking = (
                options | tls | dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_SECONDS)
            )
            asking["username"], asking["password"] = (part or None for part in address.sentinel_login)
            self._sentinel = redis.Sentinel(address.nodes, sentinel_kwargs=asking)
            self._client = self._sentinel.master_for(address.service, db=address.db, **options, **tls)
        else:
            host, port = address.nodes[0]
            self._client = redis.Redis(host=host, port=port, db=address.db, **options, **tls)

    async def run(self, script: Script, *arguments: bytes | str | int) -> Any:
        try:
            try:
                return await self._client.execute_command("EVALSHA", script.digest, *self._keys, *arguments)
            except self._errors.NoScriptError:
                return await self._client.execute_command("EVAL", script.source, *self._keys, *arguments)
        except Exception as error:  # redis-py also lets ssl's, and others, through
            raise self._described(error) from None

    async def in_time(self, work: Callable[[], Awaitable[Result]], patience: int = PATIENCE) -> Result:
        """Waiting for a connection doesn't count while others are answered, unless that lasts too."""
        loop, answers = asyncio.get_running_loop(), self._answers
        silent, waited, sent, began_at = 0, 0, False, answers
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer, answers, silent, waited
            silent = silent + 1 if sent or self._answers == answers else 0
            waited, answers = waited + 1, self._answers
            if silent < patience and waited < 10 * patience:
                timer = loop.call_later(TICK_SECONDS, tick)
            else:
                deadline.reschedule(0)

        timer = loop.call_later(TICK_SECONDS, tick)
        try:
            async with asyncio.timeout(None) as deadline, self._connections:
                sent = True
                result = await work()
        except TimeoutError:
            if (
                self.address.kind == "cluster"
                and sent
                and self._answers == began_at
                and self._refreshing is None
            ):
                # The node may have been replaced, which redis-py learns only from a failure of its own.
                self._refreshing = loop.create_task(self._refresh())
            raise StoreError(f"{self.address} doesn't answer in time") from None
        finally:
            timer.cancel()
        self._answers += 1
        return result

    async def get(self, key: str) -> bytes | None:
        try:
            value: bytes | None = await self._client.execute_command("GET", self.prefix + key)
        except Exception as error:
            raise self._described(error) from None
        return value

    async def settings(self) -> dict[str, Any]:
        """What the server will tell of its INFO, and of `save`. Hosted ones often refuse CONFIG."""
        found: dict[str, Any] = {}
        with suppress(Exception):
            cluster = self.address.kind == "cluster"
            node = {"target_nodes": self._client.get_node_from_key(self.prefix)} if cluster else {}
            async with asyncio.timeout(_CONNECT_SECONDS):
                found |= await self._client.info(**node)
                found |= await self._client.config_get("save", **node)
        return found

    async def has_moved(self) -> bool:
        """Whether Sentinel names another master. The old one can go on taking writes for some seconds."""
        if self._sentinel is not None and (known := self._client.connection_pool.master_address):
            with suppress(Exception):
                return bool(await self._sentinel.discover_master(self.address.service) != known)
        return False

    async def disconnect(self) -> None:
        """The next use connects again, and finds the master or the cluster's layout anew."""
        with suppress(Exception):
            async with asyncio.timeout(0.5):
                if self.address.kind == "cluster":
                    await self._client.aclose()
                else:
                    await self._client.connection_pool.disconnect()

    async def _refresh(self) -> None:
        try:
            await self.disconnect()
            async with asyncio.timeout(5 * _CLUSTER_SECONDS):
                await self._client.initialize()
        except Exception:
            pass  # the next use reports it
        finally:
            self._refreshing = None

    async def close(self) -> None:
        if self._refreshing is not None:
            self._refreshing.cancel()
        await self.disconnect()
        if self._sentinel is not None:
            with suppress(Exception):
                await self._sentinel.aclose()

    def _described(self, error: BaseException) -> StoreError:
        causes = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and len(causes) < 8:
            causes.append(cause)
        text = str(error) or type(error).__name__
        for _, password in (self.address.login, self.address.sentinel_login):
            text = text.replace(password, "[redacted]") if password else text
        if any(isinstance(each, self._errors.AuthenticationError) for each in causes) or (
            "AuthenticationError" in text
        ):
            return Unfit(f"{self.address} refuses the user name or password, or wants one")
        if str(error).startswith("FORMAT "):
            return Unfit(f"{self.address} has format {text.split()[1]}; this release reads {FORMAT_VERSION}")
        if isinstance(error, self._errors.MovedError) and self.address.kind != "cluster":
            return Unfit(f"{self.address} is part of a cluster: use redis+cluster://")
        if type(error).__name__ == "MasterNotFoundError":
            return StoreError(
                f"{self.address}: no Sentinel there knows a live master `{self.address.service}`"
            )
        if self.address.tls and text.startswith("Timeout connecting"):
            text += "; does that port speak TLS?"
        for_good = (ssl.SSLCertVerificationError, self._errors.NoPermissionError)
        services = any(isinstance(each, for_good) for each in causes) or any(
            words in text for words in ("DB index is out of range", "Cluster mode is not enabled")
        )
        return (Unfit if services else StoreError)(f"{self.address}: {text[:300]}")


def _check_files(address: RedisAddress) -> None:
    paths, context = address.tls_files, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if "ssl_ca_certs" in paths:
            context.load_verify_locations(paths["ssl_ca_certs"])
        if "ssl_certfile" in paths:
            context.load_cert_chain(paths["ssl_certfile"], paths.get("ssl_keyfile"), password="")
    except OSError as error:
        cause = "it is not the PEM that was expected" if isinstance(error, ssl.SSLError) else error.strerror
        raise Unfit(f"a certificate file of {address} can't be used: {cause}") from None
