"""OpenTelemetry spans for turns, model calls and tool calls, by the GenAI conventions.

- This module is imported only if the config lists `otel`.
- A span holds no prompt, reply or argument unless `content` is set, and then with secrets redacted.
- A model call's span shows what its `RequestRecord` does.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any, Self

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.config.layers.otel import OtelOptions
from gateway.dialects import CONVERSATION_DIALECTS
from gateway.http.types import Handler, HttpRequest, HttpResponse
from gateway.telemetry.provider_names import conventional_name
from gateway.telemetry.record import RequestRecord
from middleware import Layer, ModelCall, Reply, ToolCall, Turn
from middleware.context import Context
from middleware.errors import Failure
from middleware.guardrails import Secrets
from middleware.guardrails.json_text import compact
from middleware.guardrails.text_locator import TextLocator, Walk, texts_in
from middleware.layer import Next
from middleware.messages import plain
from middleware.sink import Sink, Tap
from middleware.tools import Pause, text_of_result

_LONGEST_TEXT = 32 * 1024
_MOST_EVENTS_KEPT = 2**20
"""In bytes, for a stream's text."""
_LONGEST_CALL_ID = 256
_MESSAGE_OVERHEAD = 64
"""About the JSON around one message's text."""
_LARGEST_INTEGER = 2**62
"""OTLP has 64 bits, and a caller may ask for any number of tokens."""
_QUEUED_SPANS = 4_096
_EXPORT_EVERY_MILLISECONDS = 1_000
_EXPORT_SECONDS = 5
_PROPAGATOR = TraceContextTextMapPropagator()
_SECRETS = Secrets()


class Otel(Layer):
    """One layer for all three kinds of context. It exports while it is open in `async with`."""

    name = "otel"

    def __init__(self, options: OtelOptions, scrub: Callable[[str], str]) -> None:
        self._options = options
        self._scrub = scrub
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(min(options.sample, 1)),
            _resource_of(options),
            shutdown_on_exit=False,
            span_limits=SpanLimits(max_attribute_length=8 * _LONGEST_TEXT),
        )
        self._tracer = self._provider.get_tracer("scallion")

    async def __aenter__(self) -> Self:
        url = self._options.endpoint
        if not url.path.endswith("/v1/traces"):
            url = url._replace(path=f"{url.path.rstrip('/')}/v1/traces")
        exporter = OTLPSpanExporter(url.geturl(), headers=self._options.headers, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, _QUEUED_SPANS, _EXPORT_EVERY_MILLISECONDS)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._provider.shutdown)

    def around(self, handler: Handler) -> Handler:
        """Wraps a listener's handler, so that a request's spans are children of its caller's."""

        async def handle(request: HttpRequest) -> HttpResponse:
            token = context.attach(_PROPAGATOR.extract(request.headers))
            try:
                return await handler(request)
            finally:
                context.detach(token)

        return handle

    async def __call__(self, ctx: Any, next: Next) -> Any:
        if isinstance(ctx, ModelCall):
            return await self._model_call(ctx, next)
        if isinstance(ctx, Turn):
            return await self._turn(ctx, next)
        return await self._tool_call(ctx, next)

    async def _turn(self, ctx: Turn, next: Next) -> Any:
        with self._span("invoke_agent", ctx.agent, SpanKind.INTERNAL, ctx) as span:
            span.set_attributes({"gen_ai.agent.name": ctx.agent, "gen_ai.request.model": ctx.model})
            result = await next(ctx)
            span.set_attribute("scallion.turn.status", result.status)
            if result.error is not None:
                _fail(span, result.error.code)
            elif self._options.content and ctx.run.begun:
                span.set_attribute("gen_ai.input.messages", self._messages([("user", ctx.input)]))
                span.set_attribute("gen_ai.output.messages", self._messages([("assistant", result.output)]))
            return result

    async def _tool_call(self, ctx: ToolCall, next: Next) -> Any:
        name = ctx.tool if ctx.tool in ctx.run.tools else "unknown"  # a name that was made up is content
        with self._span("execute_tool", name, SpanKind.INTERNAL, ctx) as span:
            span.set_attribute("gen_ai.tool.name", name)
            span.set_attribute("gen_ai.tool.call.id", plain(ctx.id[:_LONGEST_CALL_ID]))
            ctx.run.trace_headers = _trace_headers()
            result = await next(ctx)
            if self._options.content:
                span.set_attribute("gen_ai.tool.call.arguments", self._shown(text_of_result(ctx.arguments)))
                span.set_attribute("gen_ai.tool.call.result", self._shown(text_of_result(result)))
            return result

    async def _model_call(self, ctx: ModelCall, next: Next) -> Any:
        operation = "chat" if ctx.dialect in CONVERSATION_DIALECTS else ctx.dialect
        with self._span(operation, ctx.model, SpanKind.CLIENT, ctx) as span:
            ctx.headers.update(_trace_headers())
            if not span.is_recording():
                return await next(ctx)
            span.set_attributes({"gen_ai.request.model": ctx.model, "gen_ai.request.stream": ctx.stream})
            if ctx.output_cap:
                span.set_attribute("gen_ai.request.max_tokens", min(ctx.output_cap, _LARGEST_INTEGER))
            sink = ctx.sink
            kept = _KeptEvents(sink) if self._options.content else None
            ctx.sink = kept or sink
            try:
                result = await next(ctx)
            finally:
                ctx.sink = sink
                span.set_attributes(_attributes_of(RequestRecord.of_model_call(ctx)))
                span.set_attributes(_provider_attributes(ctx))
            if kept is not None:
                with suppress(ValueError, RecursionError):
                    self._add_texts(span, ctx, result, kept.events)
            return result

    @contextmanager
    def _span(self, operation: str, subject: str, kind: SpanKind, ctx: Context) -> Iterator[Span]:
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": ctx.session,
            "scallion.team": ctx.team,
            "scallion.key": ctx.key,
            "scallion.request_id": ctx.request_id,
        }
        given = {name: value for name, value in attributes.items() if value}
        span = self._tracer.start_span(f"{operation} {subject}", kind=kind, attributes=given)
        # An exception's message may quote a prompt, so only its kind is recorded.
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except Pause:
                raise
            except BaseException as error:
                _fail(span, error.code if isinstance(error, Failure) else type(error).__name__)
                raise

    def _add_texts(self, span: Span, call: ModelCall, result: Any, events: list[Any]) -> None:
        locator = call.text_locator()
        if locator is None:
            return
        prompt = _texts_with_roles(call.request.body.decode(), locator.request)
        span.set_attribute("gen_ai.input.messages", self._messages(prompt))
        if isinstance(result, Reply) and result.body:
            reply = _texts_with_roles(result.body.decode(errors="replace"), locator.reply)
        else:
            reply = _streamed_texts(events, locator)
        span.set_attribute("gen_ai.output.messages", self._messages(reply))

    def _messages(self, texts: list[tuple[str, str]]) -> str:
        """The JSON of the last of these roles and texts, as far as they fit."""
        newest_first = []
        room = _LONGEST_TEXT
        for role, text in reversed(texts):
            if room <= 0:
                break
            part = {"type": "text", "content": self._shown(text)[:room]}
            newest_first.append({"role": role, "parts": [part]})
            room -= len(text) + _MESSAGE_OVERHEAD
        return compact(newest_first[::-1])

    def _shown(self, text: str) -> str:
        # Secrets are removed from more than is shown, so that the cut leaves no half of one.
        beginning = plain(text[: 2 * _LONGEST_TEXT])
        return _SECRETS.redacted(self._scrub(beginning))[:_LONGEST_TEXT]


class _KeptEvents(Tap):
    """Keeps the beginning of a stream, for its span's text."""

    def __init__(self, inner: Sink) -> None:
        super().__init__(inner)
        self.events: list[Any] = []
        self._size = 0

    def write(self, event: Any) -> None:
        if self._size < _MOST_EVENTS_KEPT:
            self._size += len(event) + 1
            self.events.append(event)
        super().write(event)


def _resource_of(options: OtelOptions) -> Resource:
    """`OTEL_RESOURCE_ATTRIBUTES` and `OTEL_SERVICE_NAME` go over our defaults, and the config over them."""
    named = Resource({"service.name": options.service_name})
    defaults = named.merge(Resource({"service.version": version("scallion")}))
    resource = defaults.merge(OTELResourceDetector().detect())
    if options.service_name == OtelOptions().service_name:
        return resource
    return resource.merge(named)


def _provider_attributes(call: Any) -> dict[str, str]:
    """`call` is the gateway's own kind of model call, which has a router."""
    provider = call.router.providers.get(call.provider)
    if provider is None:  # none was chosen
        return {}
    name = conventional_name(provider, call.dialect)
    return {"gen_ai.provider.name": name, "scallion.provider": call.provider}


def _trace_headers() -> dict[str, str]:
    """What makes the current span the parent of the next hop's."""
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers)
    return headers


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _texts_with_roles(document: str, walk: Walk) -> list[tuple[str, str]]:
    return [(subject.role, subject.text) for subject in texts_in(document, walk).subjects]


def _streamed_texts(events: list[Any], locator: TextLocator) -> list[tuple[str, str]]:
    """Joins the pieces of each text of a streamed reply."""
    walk = locator.stream()
    pieces: dict[Any, list[str]] = {}
    for event in events:
        document = locator.document_of(event)
        if not document:
            continue
        texts = texts_in(document, walk)
        for subject, channel in zip(texts.subjects, texts.channels, strict=True):
            if channel is not None:
                pieces.setdefault(channel, []).append(subject.text)
    return [("assistant", "".join(text)) for text in pieces.values()]


def _attributes_of(record: RequestRecord) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": record.cache_write_tokens,
        "scallion.usd": record.usd,
        "scallion.attempts": record.attempts,
    }
    if record.cache:
        attributes["scallion.cache"] = record.cache
    return attributes
