"""How one call crosses to one route and back: as it is, or translated."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from multidict import CIMultiDict

from gateway.dialects import CONVERSING, sse
from gateway.dialects.conversation import CODECS
from gateway.dialects.reading import Reading
from gateway.dialects.translation import Translation, Unreadable, Untranslatable
from gateway.dialects.translation.errors import in_common_terms, translated_error
from gateway.dialects.translation.seals import without_foreign_reasoning
from gateway.upstream.call import ProxiedCall
from gateway.upstream.failures import StreamError
from gateway.upstream.routes import Route
from middleware import Reply, Request, Sink, Tap, UpstreamError, Usage
from middleware.errors import invalid

Outgoing = tuple[bytes, list[bytes | memoryview]]
_OF_ONE_DIALECT = ("anthropic-", "openai-", "x-openai-", "x-codex-", "x-ratelimit-", "content-", "etag")
_BETAS = ("anthropic-beta", "openai-beta")
_OF_THE_CALLERS_ACCOUNT = ("openai-organization", "openai-project")
_KEEP_ALIVE = b": keep-alive\n\n"


class Passage:
    """Its `sink` is for the provider's events."""

    def __init__(
        self, call: ProxiedCall, route: Route, reading: Reading, outgoing: Outgoing, dropped: list[str]
    ) -> None:
        self._call, self._route, self._outgoing, self._dropped = call, route, [outgoing], dropped
        self.reading, self.tier = reading, call.terms.tier
        self.sink: Sink = call.sink

    def request(self) -> Outgoing:
        return self._outgoing.pop()

    def label(self, headers: CIMultiDict[str]) -> None:
        assert self._call.routes is not None
        if len(self._call.routes.all) > 1:
            headers["x-gateway-provider"] = self._route.provider.name
        if self._route.name != self._call.model:
            headers["x-gateway-fallback"] = self._route.name
        if self._dropped:
            headers["x-gateway-dropped"] = ", ".join(self._dropped)

    def finish(self, reply: Reply, usage: Callable[[], Usage]) -> Reply:
        return reply

    def reword(self, error: UpstreamError) -> None:
        pass


class _TranslatedPassage(Passage):
    def __init__(self, call: ProxiedCall, route: Route, translation: Translation) -> None:
        provider, self._wire = route.provider, CONVERSING[translation.dialect]
        request, reading = self._wire.prepare(translation.take_request(), call.terms)
        headers = _without_dialect(call.headers)
        headers.update(CODECS[self._wire.name].headers)
        lines = provider.client_lines(headers, None)
        head = provider.head("POST", self._wire.path, "", self._wire.name, lines, len(request.body))
        betas = [name for name in _BETAS if name in call.headers]
        super().__init__(call, route, reading, (head, [request.body]), [*translation.dropped, *betas])
        self._translation, self.tier = translation, translation.tier
        self.sink = self._tap = _Translating(call, translation, reading, provider.name)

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
    def __init__(self, call: ProxiedCall, translation: Translation, reading: Reading, provider: str) -> None:
        super().__init__(call.sink)
        self._on_begin = call.free_request
        self._translation, self._reading, self._provider = translation, reading, provider
        self._begun = False
        self.head: Reply | None = None

    def start(self, head: Reply) -> None:
        self.head = head

    def write(self, event: Any) -> None:
        name, data = sse.parse(event)
        if self._reading.error is not None:  # which is about to be raised
            return
        if name == b"ping" or not data:
            events = [_KEEP_ALIVE]
        else:
            try:
                events = self._translation.event(data, self._reading.usage) if data != b"[DONE]" else []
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


def passage_to(route: Route, call: ProxiedCall, sealed: bool) -> Passage:
    """Raises `Untranslatable`."""
    if not route.translations:
        return _direct(route, call, sealed)
    *first, last = route.translations
    for target in first:
        with suppress(Untranslatable):
            return _TranslatedPassage(
                call, route, Translation(call.request.body, call.terms, call.dialect, target)
            )
    return _TranslatedPassage(call, route, Translation(call.request.body, call.terms, call.dialect, last))


def _direct(route: Route, call: ProxiedCall, sealed: bool) -> Passage:
    assert call.routes is not None
    request, dropped, has_choice = call.request, list[str](), len(call.routes.all) > 1
    foreign = {name for name, holders in (call.holders or {}).items() if route.provider not in holders}
    if (sealed or foreign) and (cleared := _without_reasoning(request, foreign)):
        request, dropped = cleared, ["reasoning"]
    # A key of another account is refused with these, which would rest its target for every team.
    for name in _OF_THE_CALLERS_ACCOUNT if has_choice else ():
        call.headers.popall(name, None)
    request, reading = call.wire.prepare(request, call.terms)
    reading.keeps_reasoning = has_choice
    return Passage(call, route, reading, call.outgoing(route, request), dropped)


def _without_reasoning(request: Request, ids: set[str]) -> Request | None:
    field = "messages" if "messages" in request else "input"
    try:
        history = without_foreign_reasoning(request.raw(field) or b"null", ids)
    except (ValueError, TypeError, RecursionError):
        raise invalid(f"The field `{field}` is too deep or odd as JSON to be read.") from None
    return None if history is None else request.replace(**{field: msgspec.Raw(history)})


def _without_dialect(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    return CIMultiDict([pair for pair in headers.items() if not pair[0].lower().startswith(_OF_ONE_DIALECT)])
