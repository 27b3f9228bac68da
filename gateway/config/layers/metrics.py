"""The `metrics` layer. The process has one, so that its counts outlast a reload."""

from gateway.config.fields import Section
from gateway.config.layers.spec import LayerScope, LayerSpec, never

SPEC = LayerSpec(
    options=Section,
    build=lambda options, context: context.metrics,
    scopes={LayerScope.ORG},
    once=True,
    reads_request_late=never,
    implied_around_tools=True,
)
