"""The contract for a provider's credentials.

Credentials that never change give `static_headers`, which are written out once and cost a call nothing.
Credentials that expire, or that depend on the request, subclass `Signer`.

To add a way to authenticate, write its class in a new file here, give it keys in the config's schema, and
return it from `gateway.providers.accounts.credentials_of`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from multidict import CIMultiDict


class CredentialsError(Exception):
    """No credential can be had just now. Nothing is sent, and the call fails over to its next target.

    The caller is shown the text, so it names the cause and no secret or address:
    `CredentialsError("the token endpoint answered HTTP 503")`.
    """


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class OutgoingRequest:
    """A finished request, exactly as it is about to be sent. A signer may change only its headers."""

    method: str
    url: str
    """The whole URL, with its path and query encoded as they are sent."""
    headers: CIMultiDict[str]
    """Every header, including `host` and, for a POST, `content-length`."""
    body: Sequence[bytes | memoryview]
    """The body in pieces, which a hash can take one by one without a copy."""


class Credentials:
    """What authenticates one account at a provider. One instance serves all of that account's calls."""

    fingerprint = ""
    """Tells this account from the provider's others. It is stored, so it is stable and reveals no secret."""

    def static_headers(self, key_header: str) -> Mapping[str, str]:
        """Returns the headers that are the same on every request. The provider's `headers` override them.

        It is called once for each dialect when a config is built, and does no I/O. `key_header` is the
        header in which the provider expects an API key for that dialect.
        """
        return {}


class Signer(Credentials, ABC):
    """Credentials that are applied to each request, such as a token that expires or a signature.

    For example:

        class BearerToken(Signer):
            async def sign(self, request: OutgoingRequest) -> None:
                request.headers["authorization"] = f"Bearer {await self._fresh_token()}"
    """

    @abstractmethod
    async def sign(self, request: OutgoingRequest) -> None:
        """Sets the headers that authenticate `request`, or raises `CredentialsError`.

        It is awaited once for each attempt, after every layer and translation, and for many calls at once.
        It is cancelled if the caller leaves or the connect timeout passes, so shield a refresh that
        several calls share.
        """

    def secrets(self) -> Iterable[str]:
        """Returns the tokens that requests in flight may carry, to be redacted from the provider's errors."""
        return ()
