"""The `rate_limit` layer, which applies the `limits` of the org, the teams and their keys."""

from gateway.config.fields import Count, Duration, Section
from gateway.config.layers.spec import LayerScope, LayerSpec, never


class RateLimitOptions(Section, kw_only=True):
    """How long a call may wait for room, and how many calls may wait at once."""

    wait: Duration = 0
    queue: Count | None = None


SPEC = LayerSpec(
    options=RateLimitOptions,
    build=lambda options, context: context.rate_limit,
    scopes={LayerScope.ORG},
    once=True,
    reads_request_late=never,
    implied_around_tools=True,
)
