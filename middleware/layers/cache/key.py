"""What makes two calls the same. Whatever isn't known to leave the answer alone is part of it."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from multidict import CIMultiDict

from middleware.context import ModelCall, ToolCall

INERT_HEADERS = (
    *("cache-control", "pragma", "date", "user-agent", "content-type", "accept-encoding", "idempotency-key"),
    # The SDKs' descriptions of themselves, and the names of a request, a session or a trace.
    *("x-stainless-*", "x-request-id", "x-client-request-id", "x-correlation-id", "x-gateway-*"),
    *("x-claude-code-session-id", "x-claude-code-agent-id", "session-id", "thread-id"),
    *("traceparent", "tracestate", "baggage", "sentry-trace", "b3", "x-b3-*", "x-datadog-*"),
    # What load balancers add.
    *("forwarded", "x-forwarded-*", "x-real-ip", "via", "x-amzn-trace-id", "x-cloud-trace-context"),
    *("x-envoy-*", "cf-ray", "cf-connecting-ip"),
)
_KEY_FORMAT = 1
_in_order = msgspec.json.Encoder(order="sorted").encode


class Wishes(NamedTuple):
    """What a caller's Cache-Control allows."""

    read: bool = True
    write: bool = True
    max_age: float = float("inf")


ANYTHING = Wishes()


def wishes_of(headers: CIMultiDict[str]) -> Wishes:
    if "cache-control" not in headers:
        return ANYTHING
    directives = dict(
        re.findall(r'([\w-]+)(?:\s*=\s*"?([0-9]*))?', ",".join(headers.getall("cache-control")).lower())
    )
    max_age = float(directives.get("max-age") or "inf")
    write = "no-store" not in directives
    return Wishes(write and "no-cache" not in directives and max_age > 0, write, max_age)


class Keys:
    def __init__(self, shared: bool, ignored_headers: Iterable[str]) -> None:
        self._shared = shared
        names = (re.escape(name.lower()).replace(r"\*", ".*") for name in (*INERT_HEADERS, *ignored_headers))
        self._is_inert = re.compile("|".join(names)).fullmatch

    def of_model_call(self, call: ModelCall) -> str | None:
        if (destination := call.destination()) is None:
            return None
        lowered = ((name.lower(), value) for name, value in call.headers.items())
        headers = sorted((pair for pair in lowered if not self._is_inert(pair[0])), key=lambda pair: pair[0])
        fields = call.request.sorted_fields()
        # With their lengths up front, no two sets of fields run together into the same bytes.
        digest = self._begin(
            call, destination, call.stream, headers, [(name, len(raw)) for name, raw in fields]
        )
        for _, raw in fields:
            digest.update(raw)
        return digest.hexdigest()

    def of_tool_call(self, call: ToolCall) -> str | None:
        try:
            arguments = _in_order(call.arguments)
        except (TypeError, ValueError, RecursionError):
            return None
        # An MCP server's result keeps its form for a call from outside, and is a text for a turn.
        scope = (
            *call.run.cache_scope,
            *(["outside"] if call.run.host is not None and call.turn is None else []),
        )
        return self._begin(call, "tool", call.tool, arguments, *scope).hexdigest()

    def _begin(self, call: ModelCall | ToolCall, *parts: object) -> "hashlib._Hash":
        shared = self._shared and not (isinstance(call, ModelCall) and call._is_for_its_team_alone())
        return hashlib.sha256(ascii((_KEY_FORMAT, None if shared else call.team, *parts)).encode())
