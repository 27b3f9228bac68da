"""Which headers cross the gateway, and how they are written."""

import re
from collections.abc import Collection

from multidict import CIMultiDict, MultiMapping

_HOP_BY_HOP = (
    *("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade", "content-length", "content-encoding"),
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


def end_to_end(headers: MultiMapping[str], dropped: frozenset[str]) -> CIMultiDict[str]:
    if "connection" in headers:
        named = ",".join(headers.getall("connection")).lower()
        if named != "keep-alive":
            dropped = dropped.union(name.strip() for name in named.split(","))
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])


def header_lines(headers: MultiMapping[str], skipped: Collection[str]) -> str:
    """Layers can set headers, so what a parser once vouched for is checked again."""
    lines = [f"{name}: {value}\r\n" for name, value in headers.items() if name.lower() not in skipped]
    text = "".join(lines)
    if lines and not (text.count("\n") == text.count("\r") == len(lines) and _is_token("".join(headers))):
        raise ValueError("a header has a line break in it, or an invalid name")
    return text
