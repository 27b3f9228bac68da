from middleware.context import Step, Turn
from middleware.layer import Layer
from middleware.units import parse_positive_count


class IterationCap(Layer):
    """Stops a turn that would otherwise go on for ever."""

    name = "iteration_cap"

    def __init__(self, max_steps: int) -> None:
        self._max_steps = parse_positive_count(max_steps)

    def after(self, ctx: Turn, result: Step) -> Step:
        if ctx.step >= self._max_steps and not result.final:
            result.stop_reason = result.stop_reason or "max_steps"
        return result
