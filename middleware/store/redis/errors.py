"""Turns whatever redis-py raises into a `StoreError` that an operator can act on, with no password in it."""

import ssl

from middleware.store.base import StoreError
from middleware.store.redis.address import RedisAddress

_MAX_CAUSES = 8
_MAX_TEXT = 300
_PERMANENT_TEXTS = ("DB index is out of range", "Cluster mode is not enabled")


class PermanentStoreError(StoreError):
    """A fault that waiting won't mend, such as a wrong password. At start-up it stops the gateway."""


def timed_out(address: RedisAddress) -> StoreError:
    return StoreError(f"{address} doesn't answer in time")


def store_error(error: BaseException, address: RedisAddress) -> StoreError:
    """What to raise in place of an error from redis-py."""
    from redis import exceptions  # not at the top: see `RedisClient`

    causes = _chain_of(error)
    text = _without_passwords(str(error) or type(error).__name__, address)

    failed_login = any(isinstance(cause, exceptions.AuthenticationError) for cause in causes)
    if failed_login or "AuthenticationError" in text:
        return PermanentStoreError(f"{address} refuses the user name or password, or wants one")
    if str(error).startswith("FORMAT "):  # from our own scripts
        version = text.split()[1]
        return PermanentStoreError(f"{address} has format {version}, which is a newer release's")
    if isinstance(error, exceptions.MovedError) and address.kind != "cluster":
        return PermanentStoreError(f"{address} is part of a cluster: use redis+cluster://")
    if type(error).__name__ == "MasterNotFoundError":
        return StoreError(f"{address}: no Sentinel there knows a live master `{address.service}`")

    if address.tls and text.startswith("Timeout connecting"):
        text += "; does that port speak TLS?"
    message = f"{address}: {text[:_MAX_TEXT]}"
    if any(
        isinstance(cause, ssl.SSLCertVerificationError | exceptions.NoPermissionError) for cause in causes
    ):
        return PermanentStoreError(message)
    if any(permanent in text for permanent in _PERMANENT_TEXTS):
        return PermanentStoreError(message)
    return StoreError(message)


def _chain_of(error: BaseException) -> list[BaseException]:
    """The error, its cause, the cause of that, and so on."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and len(chain) < _MAX_CAUSES:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return chain


def _without_passwords(text: str, address: RedisAddress) -> str:
    for login in (address.login, address.sentinel_login):
        if login.password:
            text = text.replace(login.password, "[redacted]")
    return text
