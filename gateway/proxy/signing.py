"""Applies a `Signer` to a finished request. A call with a static key never comes here.

The signer's view is read back from the very bytes that would be sent, so it can't differ from them.
"""

import asyncio
from collections.abc import Sequence

from multidict import CIMultiDict

from gateway.credentials.base import CredentialsError, OutgoingRequest
from gateway.providers.accounts import ProviderAccount
from gateway.transport.headers import header_lines
from middleware import UpstreamError


async def signed_head(
    account: ProviderAccount, head: bytes, body: Sequence[bytes | memoryview], seconds: float
) -> bytes:
    """Returns `head` with the signer's headers. Raises `UpstreamError` if it fails or takes too long."""
    assert account.signer is not None
    request_line, *lines = head.decode("utf-8", "surrogateescape").removesuffix("\r\n\r\n").split("\r\n")
    method, _, path = request_line.removesuffix(" HTTP/1.1").partition(" ")
    headers: CIMultiDict[str] = CIMultiDict()
    for line in lines:
        name, _, value = line.partition(": ")
        headers.add(name, value)
    request = OutgoingRequest(method=method, url=account.origin + path, headers=headers, body=body)

    try:
        async with asyncio.timeout(seconds):
            await account.signer.sign(request)
    except TimeoutError:
        raise _no_credential(account, f"none came within {seconds:g} s") from None
    except CredentialsError as cause:
        raise _no_credential(account, str(cause)) from None

    try:
        signed_lines = header_lines(headers)
    except ValueError as cause:
        raise _no_credential(account, str(cause)) from None
    return f"{request_line}\r\n{signed_lines}\r\n".encode("utf-8", "surrogateescape")


def _no_credential(account: ProviderAccount, cause: str) -> UpstreamError:
    message = f"The gateway has no credential for the provider `{account.name}`: {cause}."
    return UpstreamError(account.scrub(message.encode(errors="replace")).decode())
