"""The `team` marker. It is not a layer: it shows where in the org's stack each team's own layers go."""

from gateway.config.fields import Section
from gateway.config.layers.spec import LayerScope, LayerSpec, never

SPEC = LayerSpec(
    options=Section,
    build=lambda options, context: None,
    scopes={LayerScope.ORG},
    once=True,
    reads_request_late=never,
)
