"""The layer that sends a failed call on to its next target. It never does so once output has begun."""

from gateway.proxy.call import ProxiedCall
from gateway.proxy.failures import is_the_targets_fault
from middleware import Layer, UpstreamError
from middleware.layer import Outcome


class Failover(Layer):
    """Repeats a call at once, if its target was at fault and another is untried.

    No config lists it. The gateway puts it just outside `timeout`, so each target has a deadline of its own.
    """

    name = "failover"

    def again(self, ctx: ProxiedCall, outcome: Outcome) -> float | None:
        error = outcome.error
        if error is None or not is_the_targets_fault(error) or ctx.sink.started:
            return None
        # Each attempt must have tried one more target, or a layer's own failure would be repeated for ever.
        if len(ctx.tried) < outcome.attempt or not ctx.untried():
            return None
        assert isinstance(error, UpstreamError)
        ctx.last_failure = error
        return 0
