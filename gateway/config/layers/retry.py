"""The `retry` layer, which repeats a call that failed before its reply began."""

from gateway.config.fields import Count, Duration, Ratio, Section, given_values
from gateway.config.layers.spec import AROUND_MODEL_CALLS, BuildContext, LayerScope, LayerSpec, never
from middleware.layers import Retry


class RetryOptions(Section, kw_only=True):
    """The arguments of `Retry`."""

    attempts: Count | None = None
    backoff: Duration | None = None
    max_wait: Duration | None = None
    budget: Ratio | None = None


def _build(options: RetryOptions, context: BuildContext) -> Retry:
    return Retry(**given_values(options), clock=context.clock)


SPEC = LayerSpec(
    options=RetryOptions,
    build=_build,
    scopes=AROUND_MODEL_CALLS | {LayerScope.TURN, LayerScope.TOOL},
    reads_request_late=never,
)
