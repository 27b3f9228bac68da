import tenacity

from middleware.clock import SECOND, SYSTEM_CLOCK, Clock
from middleware.context import Context, ToolCall
from middleware.errors import UpstreamError
from middleware.layer import Layer, Outcome
from middleware.units import parse_duration, parse_positive_count

_SPARE_RETRIES_A_SECOND = 10
_MAX_SAVED_RETRIES = 100


class Retry(Layer):
    """Repeats a call that failed with a retryable `UpstreamError` before any output left.

    A wait hint is obeyed. If it is longer than `max_wait`, the caller gets it instead of waiting blind.
    Each call adds `budget` to a balance that each retry takes 1 from, so an outage isn't multiplied.
    """

    name = "retry"

    def __init__(
        self,
        *,
        attempts: int = 3,
        backoff: str | float = "250ms",
        max_wait: str | float = "5s",
        budget: float = 0.2,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        if not 0 <= budget <= 10:
            raise ValueError("`budget` is retries a call, from 0 to 10")
        self._clock = clock
        self._max_wait = parse_duration(max_wait)
        self._policy = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(parse_positive_count(attempts)),
            wait=tenacity.wait_random_exponential(parse_duration(backoff), max=self._max_wait),
            retry_error_callback=lambda _: None,
        )
        self._earned_a_call = budget
        self._balance = float(_SPARE_RETRIES_A_SECOND)
        self._new_calls = 0
        self._balanced_at = clock.now()

    def again(self, ctx: Context, outcome: Outcome) -> float | None:
        if outcome.attempt == 1:
            self._new_calls += 1
        error = outcome.error
        if not isinstance(error, UpstreamError) or not error.retryable or ctx.sink.started:
            return None
        hint = error.retry_after or 0
        if hint > self._max_wait or (isinstance(ctx, ToolCall) and not ctx.idempotent):
            return None
        # tenacity costs as much as the rest of a call, so only a failure reaches it.
        state = tenacity.RetryCallState(self._policy, None, (), {})
        state.attempt_number = outcome.attempt
        state.set_exception((type(error), error, None))
        self._policy.begin()
        pause = self._policy.iter(state)
        if not isinstance(pause, tenacity.DoSleep) or not self._withdraw():
            return None
        return min(hint + pause, self._max_wait)

    def _withdraw(self) -> bool:
        now = self._clock.now()
        spare = self._balance + (now - self._balanced_at) / SECOND * _SPARE_RETRIES_A_SECOND
        balance = max(self._balance, min(spare, _SPARE_RETRIES_A_SECOND))
        self._balance = min(balance + self._new_calls * self._earned_a_call, _MAX_SAVED_RETRIES)
        self._new_calls, self._balanced_at = 0, now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
