"""How one attempt crosses to one target and back: as it is, or translated.

Layers and the client only ever see the caller's dialect, in replies, events, headers and errors alike.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from multidict import CIMultiDict

from gateway.dialects import CallParams, Dialect, sse
from gateway.dialects.common.meter import UsageMeter
from gateway.dialects.messages.thinking import without_unsigned_thinking
from gateway.dialects.registry import ACCOUNT_HEADERS, BETA_HEADERS, HEADER_PREFIXES
from gateway.dialects.translation import Translation, TranslationTarget, Unreadable, Untranslatable
from gateway.dialects.translation.errors import translated_error
from gateway.endpoints.base import Pieces
from gateway.endpoints.conversations import RESPONSES_COMPACT
from gateway.providers.targets import Target
from gateway.proxy.call import ProxiedCall
from gateway.proxy.refused_reasoning import request_for
from gateway.transport.errors import StreamError
from middleware import Reply, Request, Sink, Tap, UpstreamError, Usage
from middleware.offload import DECODED, LARGE, offload

_UNTRANSLATED_HEADERS = (*HEADER_PREFIXES, "content-", "etag")
"""The prefixes of the headers that belong to one dialect, or describe a body that is replaced."""
_MAX_QUIET_SECONDS = 0.5
"""How long a provider may send only what can't be passed on yet, before the client is told to wait on."""


class Outgoing(NamedTuple):
    """A request as it is sent."""

    head: bytes
    body: Pieces


class Adapter:
    """Passes a call on in the caller's own dialect.

    `meter` and `sink` are for the provider's events, and `tier` is the service tier that is asked for.
    """

    def __init__(
        self,
        *,
        call: ProxiedCall,
        target: Target,
        outgoing: Outgoing,
        meter: UsageMeter,
        sink: Sink,
        tier: str,
        dropped: list[str],
    ) -> None:
        self.meter = meter
        self.sink = sink
        self.tier = tier
        self._call = call
        self._target = target
        self._outgoing: Outgoing | None = outgoing
        self._dropped = dropped

    def request(self) -> Outgoing:
        """Returns the request, once: it is not kept while the reply comes."""
        outgoing = self._outgoing
        assert outgoing is not None
        self._outgoing = None
        return outgoing

    def label(self, headers: CIMultiDict[str]) -> None:
        """Makes the provider's headers those of the caller's reply."""
        assert self._call.targets is not None
        if len(self._call.targets.all) > 1:
            headers["x-gateway-provider"] = self._target.account.name
        if self._target.name != self._call.model:
            headers["x-gateway-fallback"] = self._target.name
        if self._dropped:
            headers["x-gateway-dropped"] = ", ".join(self._dropped)

    async def finish(self, reply: Reply, usage: Callable[[], Usage]) -> Reply:
        """Returns the caller's reply, once the provider's is over."""
        return reply

    def reword(self, error: UpstreamError) -> None:
        """Puts a provider's error in the caller's dialect."""


class _Translated(NamedTuple):
    """A call as its provider gets it, with what reads the reply."""

    translation: Translation
    request: Request
    meter: UsageMeter
    headers: CIMultiDict[str]


class _TranslatingAdapter(Adapter):
    """Passes a call on in another dialect, and its reply back in the caller's."""

    def __init__(self, call: ProxiedCall, target: Target, translated: _Translated) -> None:
        translation, request, meter, headers = translated
        dialect = translation.provider_dialect
        account = target.account
        lines = account.client_lines(headers, None)
        head = account.head("POST", dialect.path, "", dialect.name, lines, len(request.body))
        betas = [name for name in BETA_HEADERS if name in call.headers]
        self._translation = translation
        self._tap = _TranslatingTap(call, translation, meter, account.name)
        super().__init__(
            call=call,
            target=target,
            outgoing=Outgoing(head, [request.body]),
            meter=meter,
            sink=self._tap,
            tier=translation.tier,
            dropped=[*translation.dropped, *betas],
        )

    def label(self, headers: CIMultiDict[str]) -> None:
        request_id = headers.get(self._translation.provider_dialect.request_id_header)
        kept = _translatable_headers(headers)
        headers.clear()
        headers.extend(kept)
        headers["content-type"] = "text/event-stream" if self._call.stream else "application/json"
        if request_id is not None:
            headers[self._call.endpoint.dialect.request_id_header] = request_id
        super().label(headers)

    async def finish(self, reply: Reply, usage: Callable[[], Usage]) -> Reply:
        """A provider may have streamed unasked, or not streamed when asked."""
        whole = reply.body if reply.body or not self._tap.provider_streamed else None
        cost = DECODED * len(reply.body)
        try:
            reply.body, events, ending = await offload(
                self._call.team, cost, _rest_of_reply, self._translation, whole, usage()
            )
        except Unreadable as cause:
            raise _unreadable(self._target.account.name, cause) from None
        if self._translation.streams:
            self._tap.end_stream(reply, events, ending)
        return reply

    def reword(self, error: UpstreamError) -> None:
        if isinstance(error, StreamError):
            error.delivered = False
            error.status = error.stands_for
        elif error.reply is not None:
            reply = error.reply
            reply.headers["content-type"] = "application/json"
            reply.body = translated_error(
                reply.body, reply.status, self._call.endpoint.dialect, self._call.request_id
            )


class _TranslatingTap(Tap):
    """Takes the provider's events, and writes the caller's. The caller's stream starts with its first."""

    def __init__(self, call: ProxiedCall, translation: Translation, meter: UsageMeter, provider: str) -> None:
        super().__init__(call.sink)
        self._free_request = call.free_request
        self._translation = translation
        self._meter = meter
        self._provider = provider
        self._head: Reply | None = None
        self._begun = False
        self._quiet_since = 0.0
        """When the provider's events stopped giving any for the caller. It is 0 while they do."""

    @property
    def provider_streamed(self) -> bool:
        return self._head is not None

    def start(self, head: Reply) -> None:
        self._head = head

    def write(self, event: Any) -> None:
        if self._meter.error is not None:  # It is about to be raised.
            return
        name, data = sse.parse(event)
        if name == b"ping" or not sse.is_object(data):
            if self._begun and data != b"[DONE]":
                self._send(self._translation.keep_alive())
            return
        try:
            events = self._translation.read_event(data, self._meter.usage)
        except Unreadable as cause:
            raise _unreadable(self._provider, cause) from None
        if events:
            self._send(events)
        elif self._begun:
            self._note_quiet(is_ping=name == b"keepalive")

    def _note_quiet(self, is_ping: bool) -> None:
        now = time.monotonic()
        self._quiet_since = self._quiet_since or now
        if is_ping or now - self._quiet_since >= _MAX_QUIET_SECONDS:
            self._send(self._translation.keep_alive())
            self._quiet_since = now
        else:
            self.inner.write(b"")  # It tells a deadline on silence that the provider is at work.

    def closing(self) -> None:
        """The caller's stream closes in `end_stream`, once the usage is known."""

    def end(self) -> None:
        """The caller's stream ends in `end_stream`."""

    def end_stream(self, head: Reply, last_content: Sequence[bytes], ending: Sequence[bytes]) -> None:
        self._head = head
        self._send(last_content)
        self.inner.closing()
        self._send(ending)
        self.inner.end()

    def _send(self, events: Sequence[bytes]) -> None:
        if not self._begun:
            assert self._head is not None
            self._begun = True
            self._free_request()
            self.inner.start(self._head)
        self._quiet_since = 0.0
        for event in events:
            self.inner.write(event)


async def adapter_for(target: Target, call: ProxiedCall, has_envelopes: bool) -> Adapter:
    """Uses the first of the target's dialects that can say the call, or raises `Untranslatable`.

    `has_envelopes` says whether the request may have reasoning from a translated call.
    """
    if not target.translations:
        return await _direct_adapter(target, call, has_envelopes)
    *preferred, last = target.translations
    for destination in preferred:
        with suppress(Untranslatable):
            return await _translating_adapter(call, target, destination)
    return await _translating_adapter(call, target, last)


async def _translating_adapter(call: ProxiedCall, target: Target, destination: TranslationTarget) -> Adapter:
    request = await request_for(call, target)
    body = request.body
    compacts = call.endpoint is RESPONSES_COMPACT
    input_tokens = call.estimate().input_tokens if call.stream else 0
    headers = _translatable_headers(call.headers)
    arguments = (body, call.params, call.dialect, destination, input_tokens, headers, compacts)
    translated = await offload(call.team, DECODED * len(body), _translate, *arguments)
    if request is not call.request:
        translated.translation.dropped.append("reasoning")
    return _TranslatingAdapter(call, target, translated)


def _translate(
    body: bytes,
    params: CallParams,
    client_dialect: str,
    destination: TranslationTarget,
    input_tokens: int,
    headers: CIMultiDict[str],
    compacts: bool,
) -> _Translated:
    translation = Translation(body, params, client_dialect, destination, input_tokens, compacts=compacts)
    dialect = translation.provider_dialect
    request, meter = dialect.prepare(translation.take_request(), params)
    headers.update(dialect.default_headers)
    request = dialect.finish_request(request, destination.profile, headers)
    return _Translated(translation, request, meter, headers)


def _rest_of_reply(
    translation: Translation, whole: bytes | None, usage: Usage
) -> tuple[bytes, list[bytes], list[bytes]]:
    """Returns the caller's body or, for a stream, its last content and the events that end it."""
    if whole is not None:
        translation.read_whole(whole)
    events = translation.finish(usage)
    if translation.streams:
        return b"", events, translation.ending()
    return translation.whole(), [], []


async def _direct_adapter(target: Target, call: ProxiedCall, has_envelopes: bool) -> Adapter:
    assert call.targets is not None
    request = await request_for(call, target)
    dropped = [] if request is call.request else ["reasoning"]
    holders = call.holders or {}
    foreign_ids = {item_id for item_id, accounts in holders.items() if target.account not in accounts}
    has_foreign = has_envelopes or bool(foreign_ids)
    signed_only = target.profile.signed_thinking
    if has_foreign or signed_only:
        arguments = (call.endpoint.dialect, request, foreign_ids if has_foreign else None, signed_only)
        cleared = await offload(call.team, len(request.body), _without_unfit_reasoning, *arguments)
        if cleared is not None:
            request = cleared
            dropped.append("reasoning")
    several_targets = len(call.targets.all) > 1
    if several_targets:
        # A key of another account is refused with these, and the caller can't know which it gets.
        for name in ACCOUNT_HEADERS:
            call.headers.popall(name, None)
    if len(request.body) > LARGE:
        head, body, meter = await call.prepare_large(target, request)
    else:
        head, body, meter = call.prepare(target, request)
    meter.keeps_reasoning = several_targets
    return Adapter(
        call=call,
        target=target,
        outgoing=Outgoing(head, body),
        meter=meter,
        sink=call.sink,
        tier=call.params.tier,
        dropped=dropped,
    )


def _without_unfit_reasoning(
    dialect: Dialect, request: Request, foreign_ids: set[str] | None, signed_only: bool
) -> Request | None:
    """Returns None if nothing has to go. `foreign_ids` is None if no reasoning can be another's."""
    cleared = None
    if foreign_ids is not None:
        cleared = dialect.without_foreign_reasoning(request, foreign_ids)
    if signed_only:
        return without_unsigned_thinking(cleared or request) or cleared
    return cleared


def _translatable_headers(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    return CIMultiDict(
        [
            (name, value)
            for name, value in headers.items()
            if not name.lower().startswith(_UNTRANSLATED_HEADERS)
        ]
    )


def _unreadable(provider: str, cause: Unreadable) -> UpstreamError:
    return UpstreamError(f"The provider `{provider}` {cause}.", retryable=False)
