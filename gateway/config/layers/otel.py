"""The `otel` layer, which exports OpenTelemetry spans. It is `gateway.telemetry.traces.Otel`."""

from urllib.parse import urlsplit

from msgspec import field

from gateway.config.fields import Headers, HttpUrl, Ratio, Section
from gateway.config.layers.spec import CheckContext, LayerScope, LayerSpec
from gateway.config.secrets import secrets_among


class OtelOptions(Section, kw_only=True):
    """Where to send spans, how many of the traces to keep, and whether spans hold the calls' texts."""

    shorthand = "endpoint"
    endpoint: HttpUrl = urlsplit("http://127.0.0.1:4318")
    headers: Headers = field(default_factory=dict)
    service_name: str = "scallion"
    sample: Ratio = 1
    content: bool = False


def _check(options: OtelOptions, context: CheckContext) -> None:
    if options.sample > 1:
        context.error("sample", "is a part of the traces, from 0 to 100%")


SPEC = LayerSpec(
    options=OtelOptions,
    build=lambda options, context: context.tracer,
    scopes={LayerScope.ORG},
    once=True,
    check=_check,
    secrets=lambda options: secrets_among(options.headers),
    reads_request_late=lambda options: options.content,
    wrong_scope_error="`otel` belongs in the org's `stack`, from where it also traces turns and tools",
)
