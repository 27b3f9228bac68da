"""How one call crosses to one route and back: as it is, or translated."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from multidict import CIMultiDict

from gateway.dialects import CONVERSING, sse
from gateway.dialects.conversation import CODECS
from gateway.dialects.meter import UsageMeter
from gateway.dialects.translation import Translation, Unreadable, Untranslatable
from gateway.dialects.translation.errors import in_common_terms, translated_error
from gateway.dialects.translation.reasoning_envelope import without_foreign_reasoning
from gateway.providers.targets import Target
from gateway.proxy.call import ProxiedCall
from gateway.proxy.failures import StreamError
from middleware import Reply, Request, Sink, Tap, UpstreamError, Usage
from middleware.errors import invalid

Outgoing = tuple[bytes, list[bytes | memoryview]]
_OF_ONE_DIALECT = ("anthropic-", "openai-", "x-openai-", "x-codex-", "x-ratelimit-", "content-", "etag")
_BETAS = ("anthropic-beta", "openai-beta")
_OF_THE_CALLERS_ACCOUNT = ("openai-organization", "openai-project")
_KEEP_ALIVE = b": keep-alive\n\n"


class Adapter:
    """Its `sink` is for the provider's events."""

    def __init__(
        self, call: ProxiedCall, target: Target, meter: UsageMeter, outgoing: Outgoing, dropped: list[str]
    ) -> None:
        self._call, self._target, self._outgoing, self._dropped = call, target, [outgoing], dropped
        self.meter, self.tier = meter, call.params.tier
        self.sink: Sink = call.sink

    def request(self) -> Outgoing:
        return self._outgoing.pop()

    def label(self, headers: CIMultiDict[str]) -> None:
        assert self._call.targets is not None
        if len(self._call.targets.all) > 1:
            headers["x-gateway-provider"] = self._target.provider.name
        if self._target.name != self._call.model:
            headers["x-gateway-fallback"] = self._target.name
        if self._dropped:
            headers["x-gateway-dropped"] = ", ".join(self._dropped)

    def finish(self, reply: Reply, usage: Callable[[], Usage]) -> Reply:
        return reply

    def reword(self, error: UpstreamError) -> None:
        pass


class _TranslatingAdapter(Adapter):
    def __init__(self, call: ProxiedCall, target: Target, translation: Translation) -> None:
        provider, self._wire = target.provider, CONVERSING[translation.dialect]
        request, meter = self._wire.prepare(translation.take_request(), call.params)
        headers = _without_dialect(call.headers)
        headers.update(CODECS[self._wire.name].headers)
        lines = provider.client_lines(headers, None)
        head = provider.head("POST", self._wire.path, "", self._wire.name, lines, len(request.body))
        betas = [name for name in _BETAS if name in call.headers]
        super().__init__(call, target, meter, (head, [request.body]), [*translation.dropped, *betas])
        self._translation, self.tier = translation, translation.tier
        self.sink = self._tap = _Translating(call, translation, meter, provider.name)

    def label(self, headers: CIMultiDict[str]) -> None:
        request_id, kept = headers.get(self._wire.request_id_header), _without_dialect(headers)
        headers.clear()
        headers.extend(kept)
        headers["content-type"] = "text/event-stream" if self._call.stream else "application/json"
        if request_id is not None:
            headers[self._call.wire.request_id_header] = request_id
        super().label(headers)

    def finish(self, reply: Reply, usage: Callable[[], Usage]) -> Reply:
        """A provider may have streamed unasked, or not streamed when asked."""
        translation, tap = self._translation, self._tap
        try:
            if reply.body or tap.head is None:
                translation.reply(reply.body)
            events = translation.rest(usage())
            reply.body = b"" if translation.streams else translation.whole()
        except Unreadable as cause:
            raise tap.failure(cause) from None
        if translation.streams:
            tap.head = reply
            tap.send(events)
            tap.inner.closing()
            tap.send(translation.ending())
            tap.inner.end()
        return reply

    def reword(self, error: UpstreamError) -> None:
        if isinstance(error, StreamError):
            error.delivered, error.status = False, error.stands_for
            in_common_terms(error)
        elif (reply := error.reply) is not None:
            reply.headers["content-type"] = "application/json"
            reply.body = translated_error(reply.body, reply.status, self._call.wire, self._call.request_id)


class _Translating(Tap):
    def __init__(self, call: ProxiedCall, translation: Translation, meter: UsageMeter, provider: str) -> None:
        super().__init__(call.sink)
        self._on_begin = call.free_request
        self._translation, self._meter, self._provider = translation, meter, provider
        self._begun = False
        self.head: Reply | None = None

    def start(self, head: Reply) -> None:
        self.head = head

    def write(self, event: Any) -> None:
        name, data = sse.parse(event)
        if self._meter.error is not None:  # which is about to be raised
            return
        if name == b"ping" or not data:
            events = [_KEEP_ALIVE]
        else:
            try:
                events = self._translation.event(data, self._meter.usage) if data != b"[DONE]" else []
            except Unreadable as cause:
                raise self.failure(cause) from None
        # An empty event tells a deadline on silence that the provider is at work.
        if self._translation.streams and (self._begun or events[:1] not in ([], [_KEEP_ALIVE])):
            self.send(events or [b""])

    def closing(self) -> None:
        pass

    def end(self) -> None:
        pass

    def send(self, events: Sequence[bytes]) -> None:
        if not self._begun:
            assert self.head is not None
            self._begun = True
            self._on_begin()
            self.inner.start(self.head)
        for event in events:
            self.inner.write(event)

    def failure(self, cause: Unreadable) -> UpstreamError:
        return UpstreamError(f"The provider `{self._provider}` {cause}.", retryable=False)


def adapter_for(target: Target, call: ProxiedCall, sealed: bool) -> Adapter:
    """Raises `Untranslatable`."""
    if not target.translations:
        return _direct(target, call, sealed)
    *first, last = target.translations
    for translation_target in first:
        with suppress(Untranslatable):
            return _TranslatingAdapter(
                call, target, Translation(call.request.body, call.params, call.dialect, translation_target)
            )
    return _TranslatingAdapter(call, target, Translation(call.request.body, call.params, call.dialect, last))


def _direct(target: Target, call: ProxiedCall, sealed: bool) -> Adapter:
    assert call.targets is not None
    request, dropped, has_choice = call.request, list[str](), len(call.targets.all) > 1
    foreign = {name for name, holders in (call.holders or {}).items() if target.provider not in holders}
    if (sealed or foreign) and (cleared := _without_reasoning(request, foreign)):
        request, dropped = cleared, ["reasoning"]
    # A key of another account is refused with these, which would rest its target for every team.
    for name in _OF_THE_CALLERS_ACCOUNT if has_choice else ():
        call.headers.popall(name, None)
    request, meter = call.wire.prepare(request, call.params)
    meter.keeps_reasoning = has_choice
    return Adapter(call, target, meter, call.outgoing(target, request), dropped)


def _without_reasoning(request: Request, ids: set[str]) -> Request | None:
    field = "messages" if "messages" in request else "input"
    try:
        history = without_foreign_reasoning(request.raw(field) or b"null", ids)
    except (ValueError, TypeError, RecursionError):
        raise invalid(f"The field `{field}` is too deep or odd as JSON to be read.") from None
    return None if history is None else request.replace(**{field: msgspec.Raw(history)})


def _without_dialect(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    return CIMultiDict([pair for pair in headers.items() if not pair[0].lower().startswith(_OF_ONE_DIALECT)])
