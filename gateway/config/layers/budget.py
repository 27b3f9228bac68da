"""The `budget` layer, which applies the `budget` of the org, the teams and their keys."""

from gateway.config.fields import Section
from gateway.config.layers.spec import LayerScope, LayerSpec, never

SPEC = LayerSpec(
    options=Section,
    build=lambda options, context: context.budget,
    scopes={LayerScope.ORG},
    once=True,
    reads_request_late=never,
)
