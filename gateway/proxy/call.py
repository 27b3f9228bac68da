"""A model call that came over HTTP. Its route, price and size follow what layers do to it."""

import hashlib
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gateway.dialects import Dialect
from gateway.dialects.affinity import affinity_key
from gateway.dialects.base import CallParams
from gateway.dialects.text_locator import TEXT_LOCATORS
from gateway.providers.model_router import ModelRouter
from gateway.providers.provider import Provider
from gateway.providers.targets import Target, Targets
from gateway.transport.headers import Outbound
from middleware import ModelCall, Request, UpstreamError
from middleware.context import Estimate
from middleware.guardrails.text_locator import TextLocator
from middleware.usage import NO_USAGE

_NO_PARAMS = CallParams("", False, None)
_CHANGED_BY_A_CALL = ("conversation", "thread", "container")
"""State at the provider, which makes the same request mean something else the second time."""


class ProxiedCall(ModelCall, kw_only=True):
    wire: Dialect
    router: ModelRouter
    path: str
    query: str = ""
    received: Outbound | None = None
    on_request_freed: Callable[[], None] | None = None
    """Given if no layer reads a request once its reply has begun."""
    may_use: Callable[[str], bool] | None = None
    """Unless its key may use every model."""
    targets: Targets | None = None
    bound_to: Collection[Provider] = ()
    """Those that hold the objects that it refers to, if it does."""
    holders: Mapping[str, Collection[Provider]] | None = None
    """Of the items that it repeats, by their ids and in their order."""
    tried: tuple[Target, ...] = ()
    last_failure: UpstreamError | None = None
    """While it is on its way to another route."""
    params: CallParams = _NO_PARAMS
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
        self.params = params = self.wire.params(request)
        self.request = self._request_read = request
        self.stream, self.output_cap = params.stream, params.output_cap
        self.input_tokens, self._model_routed = input_tokens, None

    def follow_edits(self) -> None:
        if self.request is not self._request_read:
            named = self.params.model
            self.read(self.request)
            if self.params.model != named and self.model == named:
                self.model = self.params.model
        if self.model != self._model_routed:
            targets = self.router.targets(self.model, self.dialect)
            if targets.fallbacks and self.may_use is not None:
                targets = targets.allowed_by(self.may_use)
            self.targets, self.price = targets, targets.price(self.params.tier)
            if not self.attempts:
                self.provider = targets.first.provider.name
            self._model_routed, self._estimate = self.model, None

    def free_request(self) -> None:
        if self.on_request_freed is not None:
            self.estimate()  # for a stream that is cut off
            self.request._forget()
            self.on_request_freed()

    def take(self, target: Target, tier: str) -> None:
        """For one attempt, which is charged at that route's price."""
        if target.provider.name != self.provider and self.usage is not NO_USAGE:
            self.handovers += ((len(self.attempts), self.provider, self.usage, self.cost),)
        self.provider, self.price, self._model_routed = (
            target.provider.name,
            target.price(tier),
            None,
        )

    def untried(self) -> list[Target]:
        """The best first."""
        assert self.targets is not None
        only_direct = bool(self.bound_to) or self.path != self.wire.path
        targets = [
            target
            for target in self.targets.in_order(self._conversation_hash)
            if not any(target.breaker is each.breaker for each in self.tried)
            and not (only_direct and target.translations)
            and (not self.bound_to or target.provider in self.bound_to)
        ]
        if self.holders:
            *_, latest = self.holders.values()
            targets.sort(key=lambda target: bool(target.translations) or target.provider not in latest)
        return targets

    def _conversation_hash(self) -> bytes:
        if not self._conversation:
            named = self.session or self.request.raw("prompt_cache_key") or ""
            known = (
                named
                if named not in ("", b"null", b'""')
                else self.dialect != "embeddings" and affinity_key(self.request)
            )
            self._conversation = (
                hashlib.sha256(ascii(known).encode()).digest() if known else random.randbytes(8)
            )
        return self._conversation

    def text_locator(self) -> TextLocator:
        return TEXT_LOCATORS[self.dialect]

    def checkpoint(self) -> Any:
        return self.model, self.request, self.headers.copy(), self._request_read

    def restore(self, saved: Any) -> None:
        self.model, request, self.headers, last_read = saved
        if last_read is not self._request_read:
            self.read(last_read)
        self.request = request

    def destination(self) -> tuple[str, ...] | None:
        assert self.targets is not None
        if not self.request.names.isdisjoint(_CHANGED_BY_A_CALL):
            return None
        return self.dialect, self.path, self.query, self.model, *self.targets.places

    def _is_for_its_team_alone(self) -> bool:
        assert self.targets is not None
        if self.dialect != "responses" or not self.targets.direct:
            return False
        # With a choice of targets, even reasoning that is not stored has an owner.
        return len(self.targets.all) > 1 or bool(self.request.get("store", True, bool))

    def estimate(self) -> Estimate:
        if self._estimate is None:
            assert self.targets is not None and self._request_read is not None
            if self.input_tokens is None:
                self.input_tokens = self.wire.estimator.estimate(self._request_read)
            cap = self.params.output_cap
            most = self.targets.output_ceiling if cap is None else cap
            self._estimate = Estimate(self.input_tokens, most * self.params.choices, cap is not None)
        return self._estimate

    def outgoing(self, target: Target, request: Request) -> tuple[bytes, list[bytes | memoryview]]:
        """The head and the pieces of the body that go upstream, with the model as its provider names it."""
        body: list[bytes | memoryview] = [request.body]
        size = len(request.body)
        if self.params.model != target.model:
            body = [*request.pieces_with("model", target.model)]
            size = sum(map(len, body))
        lines = target.provider.client_lines(self.headers, self.received)
        return target.provider.head("POST", self.path, self.query, self.dialect, lines, size), body
