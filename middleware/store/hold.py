"""What one admitted call has reserved."""

from collections.abc import Sequence

from middleware.clock import Clock
from middleware.context import ModelCall
from middleware.rules import TOKENS, USD
from middleware.store.books import Entry, measures
from middleware.store.plan import Plan
from middleware.usage import NO_USAGE, Usage

MAX_EXPECTED_OUTPUT = 4_096
"""Agents ask for caps that they almost never reach; holding those would refuse calls that fit."""


class Hold:
    __slots__ = ("call", "entry", "plan", "sizes", "taken_at", "before", "_clock", "_prompt")

    def __init__(self, call: ModelCall, day: int, plan: Plan, now: int, clock: Clock) -> None:
        self.call = call
        self.entry: Entry = (day, call.team, call.key, call.model)
        self.plan = plan
        self.taken_at = now
        self.before = None if call.usage is NO_USAGE else (call.usage, call.cost, call.estimated_cost)
        """A layer that repeats admission brings a call that was charged already."""
        self._clock = clock
        self._prompt: Usage | None = None
        self.sizes = self._sizes() if plan.metered else []

    def correct(self, prompt: Usage) -> None:
        """The provider has counted the prompt: hold that, and earlier attempts, in place of the estimate."""
        self._prompt = prompt
        if self.plan.metered:
            held, self.sizes = self.sizes, self._sizes()
            self.plan.resize(held, self.sizes, self.taken_at, self._clock.now())

    def expected(self) -> tuple[Usage, int]:
        """The usage and cost to assume if the call's end is never heard of."""
        estimate, price = self.call.estimate(), self.call.price
        output = Usage(output_tokens=min(estimate.most_output_tokens, MAX_EXPECTED_OUTPUT))
        usage = (self._prompt or Usage(estimate.input_tokens)) + output
        return usage, price.cost(usage) if price else 0

    def held(self) -> tuple[int, int]:
        """Tokens and nano-dollars: the most that any limit holds, or what one would."""
        pairs = [(each.measure, size) for each, size in self.plan.by_counter(self.sizes).items()]
        expected = measures(*self.expected())
        tokens, cost = (
            max((size for measure, size in pairs if measure == wanted), default=expected[wanted])
            for wanted in (TOKENS, USD)
        )
        return tokens, cost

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
                    sizes[index] = prompt[counter.measure] + output[counter.measure]
        return sizes

    def _parts(self, worst: bool) -> tuple[Sequence[int], Sequence[int], bool]:
        """The prompt's and the output's part of the hold by measure, and whether the output is capped."""
        call, known = self.call, self._prompt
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
