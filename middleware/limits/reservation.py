"""What one admitted call has reserved."""

from collections.abc import Sequence

from middleware.clock import Clock
from middleware.context import ModelCall
from middleware.limits.counters import Account, Counter, Full
from middleware.limits.daily_usage import Entry, measures
from middleware.limits.plan import Plan
from middleware.limits.rules import TOKENS, USD
from middleware.usage import NO_USAGE, Usage

MAX_EXPECTED_OUTPUT = 4_096
"""Agents ask for caps that they almost never reach; holding those would refuse calls that fit."""
_MAX_SIZE = 2**53
"""A caller can name any cap, and a hold must be exact in Lua. This is $9 million."""


class Reservation:
    __slots__ = ("call", "entry", "plan", "sizes", "taken_at", "before", "prompt", "_clock")

    def __init__(self, call: ModelCall, day: int, plan: Plan, now: int, clock: Clock) -> None:
        self.call = call
        self.entry: Entry = (day, call.team, call.key, call.model)
        self.plan = plan
        self.taken_at = now
        self.before = None if call.usage is NO_USAGE else (call.usage, call.cost, call.estimated_cost)
        """A layer that repeats admission brings a call that was charged already."""
        self._clock = clock
        self.prompt: Usage | None = None
        self.sizes = self._sizes() if plan.metered else []

    def correct(self, prompt: Usage) -> None:
        """The provider has counted the prompt: hold that, and earlier attempts, in place of the estimate."""
        held = self.resize(prompt)
        self.plan.resize(held, self.sizes, self.taken_at, self._clock.now())

    def resize(self, prompt: Usage) -> list[int]:
        """Returns the sizes that it had."""
        self.prompt, held = prompt, self.sizes
        if self.plan.metered:
            self.sizes = self._sizes()
        return held

    def refusal(self, full: Sequence[Counter], now: int) -> Full | None:
        """Given the counters that had no room. If they are all shadows, the call goes on without them."""
        sizes = self.plan.by_counter(self.sizes)
        self.call.shadow_refusals = tuple(each.limit.label for each in full if each.limit.rule.shadow)
        if binding := [each for each in full if not each.limit.rule.shadow]:
            refusal = max((each.refusal(sizes[each], now) for each in binding), key=_wait)
            refusal.limits = tuple(each.limit for each in binding)
            return refusal
        # A call that a shadow rate would have refused takes nothing from it. Spend is real either way.
        for counter in full:
            if isinstance(counter, Account):
                sizes[counter] = 0
            else:
                del sizes[counter]
        self.plan = Plan(sizes)
        self.sizes = [sizes[counter] for counter in self.plan.metered]
        return None

    def charge(self) -> tuple[Entry, Usage, int, int]:
        """Where to book the call, its usage, its cost, and the part of that which is an estimate."""
        call = self.call
        usage, cost, estimated_cost = call.usage, call.cost, call.estimated_cost
        if (before := self.before) is not None:
            usage, cost, estimated_cost = usage - before[0], cost - before[1], estimated_cost - before[2]
        # A name that no provider served is the caller's invention, and gets no row.
        return (*self.entry[:3], "") if usage is NO_USAGE else self.entry, usage, cost, estimated_cost

    def expected(self) -> tuple[Usage, int]:
        """The usage and cost to assume if the call's end is never heard of."""
        estimate, price = self.call.estimate(), self.call.price
        output = min(estimate.most_output_tokens, MAX_EXPECTED_OUTPUT)
        usage = (
            Usage(estimate.input_tokens, output) if self.prompt is None else self.prompt + Usage(0, output)
        )
        return usage, price.cost(usage) if price else 0

    def held(self, usage: Usage, cost: int) -> tuple[int, int]:
        """Tokens and nano-dollars: the most that any limit holds, or else what is expected."""
        tokens = dollars = -1
        for measure, size in zip(self.plan.measures, self.sizes, strict=True):
            if measure == TOKENS and size > tokens:
                tokens = size
            elif measure == USD and size > dollars:
                dollars = size
        return measures(usage, cost)[TOKENS] if tokens < 0 else tokens, cost if dollars < 0 else dollars

    def _sizes(self) -> list[int]:
        prompt, output, capped = self._parts(False)
        sizes = [prompt[measure] + output[measure] for measure in self.plan.measures]
        if not capped:
            for index, counter in enumerate(self.plan.metered):
                if output[counter.measure] * 10 > counter.amount:
                    sizes[index] = prompt[counter.measure] + counter.amount // 10
        if self.plan.strict:
            prompt, output, _ = self._parts(worst=True)
            for index, counter in enumerate(self.plan.metered):
                if counter.limit.strict:
                    sizes[index] = min(prompt[counter.measure] + output[counter.measure], _MAX_SIZE)
        return sizes

    def _parts(self, worst: bool) -> tuple[Sequence[int], Sequence[int], bool]:
        """The prompt's and the output's part of the hold by measure, and whether the output is capped."""
        call, known = self.call, self.prompt
        estimate, price = call.estimate(), call.price
        size = estimate.input_tokens if known is None else known.prompt_tokens
        most = estimate.most_output_tokens
        if most > MAX_EXPECTED_OUTPUT and not worst:
            most = MAX_EXPECTED_OUTPUT
        input_cost, output_cost = price.quote(size, most, worst) if price else (0, 0)
        output = (0, most, 0, most, most, output_cost)
        if known is None:
            return (1, size, size, 0, size, input_cost), output, estimate.capped
        usage_before, cost_before, _ = self.before or (NO_USAGE, 0, 0)
        cost = call.cost - cost_before + (price.cost(known) if price else 0)
        return measures(call.usage - usage_before + known, cost), output, estimate.capped


def _wait(refusal: Full) -> float:
    return float("inf") if refusal.retry_after is None else refusal.retry_after
