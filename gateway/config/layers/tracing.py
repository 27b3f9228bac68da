"""The `tracing` layer, which logs each model call that passes it. For OpenTelemetry, see `otel`."""

from gateway.config.fields import Section
from gateway.config.layers.spec import AROUND_MODEL_CALLS, LayerSpec, never
from middleware.layers import Tracing

SPEC = LayerSpec(
    options=Section,
    build=lambda options, context: Tracing(clock=context.clock),
    scopes=AROUND_MODEL_CALLS,
    reads_request_late=never,
)
