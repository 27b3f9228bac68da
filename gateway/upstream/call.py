"""A model call that came over HTTP. Its route, price and size follow what layers do to it."""

import hashlib
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gateway.dialects import Dialect
from gateway.dialects.base import Terms
from gateway.dialects.opening import opening_of
from gateway.dialects.wording import WORDINGS
from gateway.upstream.headers import Outbound
from gateway.upstream.provider import Provider
from gateway.upstream.router import Router
from gateway.upstream.routes import Route, Routes
from middleware import ModelCall, Request, UpstreamError
from middleware.context import Estimate
from middleware.guardrails.wording import Wording
from middleware.usage import NO_USAGE

_NO_TERMS = Terms("", False, None)
_CHANGED_BY_A_CALL = ("conversation", "thread", "container")
"""State at the provider, which makes the same request mean something else the second time."""


class ProxiedCall(ModelCall, kw_only=True):
    wire: Dialect
    router: Router
    path: str
    query: str = ""
    received: Outbound | None = None
    on_request_freed: Callable[[], None] | None = None
    """Given if no layer reads a request once its reply has begun."""
    may_use: Callable[[str], bool] | None = None
    """Unless its key may use every model."""
    routes: Routes | None = None
    bound_to: Collection[Provider] = ()
    """Those that hold the objects that it refers to, if it does."""
    holders: Mapping[str, Collection[Provider]] | None = None
    """Of the items that it repeats, by their ids and in their order."""
    tried: tuple[Route, ...] = ()
    last_failure: UpstreamError | None = None
    """While it is on its way to another route."""
    terms: Terms = _NO_TERMS
    first_sent_at: int = 0
    turn_status: str = ""
    """If the request was for a hosted agent's turn."""
    tool_outcome: tuple[str, str] = ("", "")
    """If it was a call on /mcp: the tool, and `ok` or the code of its error."""
    _request_read: Request | None = None
    _model_routed: str | None = None
    _estimate: Estimate | None = None
    _conversation: bytes = b""

    def read(self, request: Request, input_tokens: int | None = None) -> None:
        self.terms = terms = self.wire.terms(request)
        self.request = self._request_read = request
        self.stream, self.output_cap = terms.stream, terms.output_cap
        self.input_tokens, self._model_routed = input_tokens, None

    def follow_edits(self) -> None:
        if self.request is not self._request_read:
            named = self.terms.model
            self.read(self.request)
            if self.terms.model != named and self.model == named:
                self.model = self.terms.model
        if self.model != self._model_routed:
            routes = self.router.routes(self.model, self.dialect)
            if routes.fallbacks and self.may_use is not None:
                routes = routes.allowed_by(self.may_use)
            self.routes, self.price = routes, routes.price(self.terms.tier)
            if not self.attempts:
                self.provider = routes.first.provider.name
            self._model_routed, self._estimate = self.model, None

    def free_request(self) -> None:
        if self.on_request_freed is not None:
            self.estimate()  # for a stream that is cut off
            self.request._forget()
            self.on_request_freed()

    def take(self, route: Route, tier: str) -> None:
        """For one attempt, which is charged at that route's price."""
        if route.provider.name != self.provider and self.usage is not NO_USAGE:
            self.handovers += ((len(self.attempts), self.provider, self.usage, self.cost),)
        self.provider, self.price, self._model_routed = (
            route.provider.name,
            route.price(tier),
            None,
        )

    def untried(self) -> list[Route]:
        """The best first."""
        assert self.routes is not None
        only_direct = bool(self.bound_to) or self.path != self.wire.path
        routes = [
            route
            for route in self.routes.in_order(self._conversation_hash)
            if not any(route.breaker is each.breaker for each in self.tried)
            and not (only_direct and route.translations)
            and (not self.bound_to or route.provider in self.bound_to)
        ]
        if self.holders:
            *_, latest = self.holders.values()
            routes.sort(key=lambda route: bool(route.translations) or route.provider not in latest)
        return routes

    def _conversation_hash(self) -> bytes:
        if not self._conversation:
            named = self.session or self.request.raw("prompt_cache_key") or ""
            known = (
                named
                if named not in ("", b"null", b'""')
                else self.dialect != "embeddings" and opening_of(self.request)
            )
            self._conversation = (
                hashlib.sha256(ascii(known).encode()).digest() if known else random.randbytes(8)
            )
        return self._conversation

    def wording(self) -> Wording:
        return WORDINGS[self.dialect]

    def checkpoint(self) -> Any:
        return self.model, self.request, self.headers.copy(), self._request_read

    def restore(self, saved: Any) -> None:
        self.model, request, self.headers, last_read = saved
        if last_read is not self._request_read:
            self.read(last_read)
        self.request = request

    def destination(self) -> tuple[str, ...] | None:
        assert self.routes is not None
        if not self.request.names.isdisjoint(_CHANGED_BY_A_CALL):
            return None
        return self.dialect, self.path, self.query, self.model, *self.routes.places

    def _is_for_its_team_alone(self) -> bool:
        assert self.routes is not None
        if self.dialect != "responses" or not self.routes.direct:
            return False
        # With a choice of targets, even reasoning that is not stored has an owner.
        return len(self.routes.all) > 1 or bool(self.request.get("store", True, bool))

    def estimate(self) -> Estimate:
        if self._estimate is None:
            assert self.routes is not None and self._request_read is not None
            if self.input_tokens is None:
                self.input_tokens = self.wire.estimator.estimate(self._request_read)
            cap = self.terms.output_cap
            most = self.routes.output_ceiling if cap is None else cap
            self._estimate = Estimate(self.input_tokens, most * self.terms.choices, cap is not None)
        return self._estimate

    def outgoing(self, route: Route, request: Request) -> tuple[bytes, list[bytes | memoryview]]:
        """The head and the pieces of the body that go upstream, with the model as its provider names it."""
        body: list[bytes | memoryview] = [request.body]
        size = len(request.body)
        if self.terms.model != route.model:
            body = [*request.pieces_with("model", route.model)]
            size = sum(map(len, body))
        lines = route.provider.client_lines(self.headers, self.received)
        return route.provider.head("POST", self.path, self.query, self.dialect, lines, size), body
