"""The `timeout` layer, which ends a call that stalls."""

from gateway.config.fields import PositiveDuration, Section, given_values
from gateway.config.layers.spec import AROUND_MODEL_CALLS, BuildContext, LayerScope, LayerSpec, never
from middleware.layers import Timeout


class TimeoutOptions(Section, kw_only=True):
    """The arguments of `Timeout`."""

    connect: PositiveDuration | None = None
    first_event: PositiveDuration | None = None
    idle: PositiveDuration | None = None


def _build(options: TimeoutOptions, context: BuildContext) -> Timeout:
    return Timeout(**given_values(options), clock=context.clock)


SPEC = LayerSpec(
    options=TimeoutOptions,
    build=_build,
    scopes=AROUND_MODEL_CALLS | {LayerScope.TURN, LayerScope.TOOL},
    reads_request_late=never,
)
