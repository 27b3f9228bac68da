"""Which headers cross the gateway, and how they are written."""

import re
from collections.abc import Collection

from multidict import CIMultiDict

FRAMING = ("connection", "content-length", "transfer-encoding")
_HOP_BY_HOP = (
    *FRAMING,
    *("keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "upgrade", "content-encoding"),
)
NOT_FROM_CLIENTS = frozenset(
    (
        *_HOP_BY_HOP,
        *("host", "accept-encoding", "expect", "http2-settings", "cookie", "x-gateway-session"),
        *("authorization", "x-api-key", "api-key", "content-md5", "content-digest"),
    )
)
NOT_FROM_PROVIDERS = frozenset(
    (
        *_HOP_BY_HOP,
        # These speak of the provider's host, and a client would apply them to ours.
        *("set-cookie", "alt-svc", "strict-transport-security"),
        *("x-gateway-request-id", "x-gateway-limit"),
    )
)
_is_token = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+").fullmatch


def drop(headers: CIMultiDict[str], names: Collection[str]) -> None:
    """Removes these, and whichever the Connection header says are for one hop only."""
    if "connection" in headers and (named := ",".join(headers.getall("connection"))) != "keep-alive":
        for name in named.split(","):
            headers.popall(name.strip(), None)
    for name in headers.keys() & names:
        del headers[name]


def header_lines(headers: CIMultiDict[str], skipped: Collection[str] = ()) -> str:
    """Layers can set headers, so what a parser once vouched for is checked again."""
    if not headers.keys().isdisjoint(skipped):
        drop(headers := headers.copy(), skipped)
    if not headers:
        return ""
    text = "\r\n".join(map(": ".join, headers.items())) + "\r\n"
    if not (text.count("\n") == text.count("\r") == len(headers) and _is_token("".join(headers))):
        raise ValueError("a header has a line break in it, or an invalid name")
    return text


class Outbound:
    """A client's headers as they go upstream, written out once for all the calls that repeat them."""

    __slots__ = ("headers", "lines")

    def __init__(self, headers: CIMultiDict[str]) -> None:
        self.headers = headers
        self.lines = header_lines(headers)
