"""Repeats failed calls, with backoff and within each team's retry budget.

A call is never repeated once any of its output has left, nor is a tool call that is not idempotent.
"""

import tenacity

from middleware.clock import SECOND, SYSTEM_CLOCK, Clock
from middleware.context import Context, ToolCall
from middleware.errors import UpstreamError
from middleware.layer import Layer, Outcome
from middleware.units import parse_duration, parse_positive_count

_MAX_BUDGET = 10
_FREE_RETRIES_PER_SECOND = 10
"""The balance refills at this rate, and up to this many, so that light traffic can always retry."""
_MAX_BALANCE = 100
_MAX_TEAMS = 10_000


class _Budget:
    """The retries that one team may still make."""

    __slots__ = ("calls_since_update", "_balance", "_updated_at")

    def __init__(self, now: int) -> None:
        # A call that succeeds only adds one here. The balance is brought up to date when a retry needs it.
        self.calls_since_update = 0
        self._balance = float(_FREE_RETRIES_PER_SECOND)
        self._updated_at = now

    def spend(self, now: int, earned_per_call: float) -> bool:
        """Adds what time and calls have earned, and takes one retry if there is one."""
        if self._balance < _FREE_RETRIES_PER_SECOND:
            refill = (now - self._updated_at) / SECOND * _FREE_RETRIES_PER_SECOND
            self._balance = min(self._balance + refill, _FREE_RETRIES_PER_SECOND)
        self._balance = min(self._balance + self.calls_since_update * earned_per_call, _MAX_BALANCE)
        self.calls_since_update = 0
        self._updated_at = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


class Retry(Layer):
    """Repeats a call that failed with a retryable `UpstreamError` before any output left.

        chain = Stack().use(Retry(attempts=3)).use(Timeout(first_event="1m")).run(call_model)

    It also works around turns, and around tool calls that are `idempotent`. When it gives up, the last error
    is raised. Durations are seconds, or texts such as `250ms`.

    Args:
        attempts: The most attempts at one call, the first included.
        backoff: The longest first wait. Each wait is random, and its bound doubles with each attempt.
        max_wait: The longest wait. An error's `retry_after` is added to the backoff; if it alone is longer
            than this, the caller gets the error with its hint at once, instead of waiting blind.
        budget: The retries that each call earns for its team, from 0 to 10. Each retry spends one, so an
            outage isn't multiplied. A team is allowed ten retries a second anyway.
        clock: The source of time, for tests.

    Raises:
        ValueError: If an option is out of range, or can't be read.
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
        if not 0 <= budget <= _MAX_BUDGET:
            raise ValueError(f"`budget` is retries a call, from 0 to {_MAX_BUDGET}")
        self._clock = clock
        self._max_wait = parse_duration(max_wait)
        self._policy = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(parse_positive_count(attempts)),
            wait=tenacity.wait_random_exponential(parse_duration(backoff), max=self._max_wait),
            retry_error_callback=lambda _: None,
        )
        self._earned_per_call = budget
        self._budgets: dict[str, _Budget] = {}

    def again(self, ctx: Context, outcome: Outcome) -> float | None:
        budget = self._budgets.get(ctx.team) or self._new_budget(ctx.team)
        if outcome.attempt == 1:
            budget.calls_since_update += 1
        error = outcome.error
        if not isinstance(error, UpstreamError) or not error.retryable or ctx.sink.started:
            return None
        if isinstance(ctx, ToolCall) and not ctx.idempotent:
            return None
        hint = error.retry_after or 0
        if hint > self._max_wait:
            return None
        backoff = self._backoff(outcome.attempt, error)
        if backoff is None:
            return None
        if not budget.spend(self._clock.now(), self._earned_per_call):
            return None
        return min(hint + backoff, self._max_wait)

    def _new_budget(self, team: str) -> _Budget:
        if len(self._budgets) >= _MAX_TEAMS:
            del self._budgets[next(iter(self._budgets))]
        self._budgets[team] = _Budget(self._clock.now())
        return self._budgets[team]

    def _backoff(self, attempt: int, error: UpstreamError) -> float | None:
        """The seconds to wait after this attempt, or None if it was the last.

        tenacity costs as much as the rest of a call, so it is only asked here, and doesn't drive the loop.
        """
        state = tenacity.RetryCallState(self._policy, fn=None, args=(), kwargs={})
        state.attempt_number = attempt
        state.set_exception((type(error), error, None))
        self._policy.begin()
        action = self._policy.iter(state)
        return action if isinstance(action, tenacity.DoSleep) else None
