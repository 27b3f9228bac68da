"""One attempt at a provider, charged however it ends."""

import asyncio

from msgspec.structs import replace

from gateway.dialects.meter import UsageMeter
from gateway.providers.targets import Target
from gateway.proxy.call import ProxiedCall
from gateway.proxy.exchange import Exchange
from gateway.proxy.failures import is_the_targets_fault
from middleware import Sink, UpstreamError, Usage
from middleware.context import tokens_in
from middleware.layers.timeout import TIMED_OUT
from middleware.store.base import Owners
from middleware.usage import NO_USAGE


class Attempt(Exchange):
    def __init__(
        self, call: ProxiedCall, target: Target, meter: UsageMeter, sink: Sink, owners: Owners
    ) -> None:
        super().__init__(target.provider, meter, sink, call.stream)
        self.connect_seconds = call.connect_seconds
        self._call = call
        self._target = target
        self._owners = owners

    def on_start(self) -> None:
        super().on_start()
        self._record_objects()
        if (usage := self.meter.usage) is not None and usage.prompt_tokens:
            self._correct(replace(usage, output_tokens=0, audio_output_tokens=0))
        if self._sink is self._call.sink:  # whose start, which follows, rules out another attempt
            self._call.free_request()

    def outcome_of(self, error: BaseException) -> str:
        if isinstance(error, asyncio.CancelledError) and error.args == (TIMED_OUT,):
            return "timeout"
        if not isinstance(error, UpstreamError):
            return "cancelled"
        if not self.sent:
            return "unreachable"
        if self.status == 429:
            return "rate_limited"
        if self.status >= 300:
            return "server_error" if self.status >= 500 or is_the_targets_fault(error) else "rejected"
        return "broken"

    def account(self, outcome: str) -> None:
        call, meter = self._call, self.meter
        call.attempts += ((self.provider.name, outcome),)
        if meter.objects:
            self._record_objects()
        if meter.error is not None and outcome == "ok":
            call.reusable = False  # an error that came as a 200
        if meter.tier:
            call.price = self._target.price(meter.tier)
        if (reported := meter.usage) is not None and meter.final and reported.prompt_tokens:
            call.charge(reported)
        elif (estimated := self._unreported(outcome)) is not None:
            call.charge(reported or NO_USAGE, estimated)

    def used(self, outcome: str) -> Usage:
        return (self.meter.usage or NO_USAGE) + (self._unreported(outcome) or NO_USAGE)

    def _unreported(self, outcome: str) -> Usage | None:
        meter, estimate = self.meter, self._call.estimate
        if (reported := meter.usage) is None:
            served = self._was_served(outcome)
            return Usage(estimate().input_tokens, tokens_in(meter.text_bytes)) if served else None
        output = 0 if meter.final else max(tokens_in(meter.text_bytes) - reported.output_tokens, 0)
        return Usage(0 if reported.prompt_tokens else estimate().input_tokens, output)

    def _was_served(self, outcome: str) -> bool:
        if not self.status:
            # If we are the ones who left, the provider was at work as far as anyone knows.
            return self.sent and outcome in ("cancelled", "timeout")
        return self.status < 300 and (self.started or self.meter.error is None)

    def _correct(self, prompt: Usage) -> None:
        if self._call.hold is not None:
            self._call.hold.correct(prompt)

    def _record_objects(self) -> None:
        self._owners.record(self.meter.objects, self._call.team, self.provider.holder)
