from gateway.proxy.call import ProxiedCall
from gateway.proxy.failures import is_the_targets_fault
from middleware import Layer, UpstreamError
from middleware.layer import Outcome


class Failover(Layer):
    """Sends a call on to its next route at once. Nobody lists it: it goes just outside of the deadline."""

    name = "failover"

    def again(self, ctx: ProxiedCall, outcome: Outcome) -> float | None:
        error = outcome.error
        if error is None or not is_the_targets_fault(error) or ctx.sink.started:
            return None
        # Each round must have tried one more, or a layer's own failure would be repeated for ever.
        if len(ctx.tried) < outcome.attempt or not ctx.untried():
            return None
        assert isinstance(error, UpstreamError)
        ctx.last_failure = error
        return 0
