"""A model call that came over HTTP. Its route, price and size follow what layers do to it."""

from collections.abc import Sequence
from typing import Any

from gateway.dialects import Dialect
from gateway.dialects.base import Terms
from gateway.dialects.wording import WORDINGS
from gateway.upstream.headers import Outbound
from gateway.upstream.router import Route, Router
from middleware import ModelCall, Request
from middleware.context import Estimate
from middleware.guardrails.wording import Wording

_NO_TERMS = Terms("", False, None)
_CHANGED_BY_A_CALL = ("conversation", "thread", "container")
"""State at the provider, which makes the same request mean something else the second time."""


class ProxiedCall(ModelCall, kw_only=True):
    wire: Dialect
    router: Router
    path: str
    query: str = ""
    received: Outbound | None = None
    route: Route | None = None
    terms: Terms = _NO_TERMS
    first_sent_at: int = 0
    turn_status: str = ""
    """If the request was for a hosted agent's turn."""
    tool_outcome: tuple[str, str] = ("", "")
    """If it was a call on /mcp: the tool, and `ok` or the code of its error."""
    _request_read: Request | None = None
    _model_routed: str | None = None
    _estimate: Estimate | None = None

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
            self.route = route = self.router.route(self.model, self.dialect)
            self.provider, self.price = route.provider.name, route.price(self.terms.tier)
            self._model_routed, self._estimate = self.model, None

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
        route = self.route
        assert route is not None
        if not self.request.names.isdisjoint(_CHANGED_BY_A_CALL):
            return None
        return self.dialect, self.path, self.query, self.model, route.provider.url, route.model

    def estimate(self) -> Estimate:
        if self._estimate is None:
            assert self.route is not None and self._request_read is not None
            if self.input_tokens is None:
                self.input_tokens = self.wire.estimator.estimate(self._request_read)
            cap = self.terms.output_cap
            most = self.route.output_ceiling if cap is None else cap
            self._estimate = Estimate(self.input_tokens, most * self.terms.choices, cap is not None)
        return self._estimate

    def outgoing(self, request: Request) -> tuple[bytes, Sequence[bytes | memoryview]]:
        """The head and the pieces of the body that go upstream, with the model as its provider names it."""
        route = self.route
        assert route is not None
        body: Sequence[bytes | memoryview] = (request.body,)
        size = len(request.body)
        if self.terms.model != route.model:
            body = request.pieces_with("model", route.model)
            size = sum(map(len, body))
        lines = route.provider.client_lines(self.headers, self.received)
        return route.provider.head("POST", self.path, self.query, self.dialect, lines, size), body
