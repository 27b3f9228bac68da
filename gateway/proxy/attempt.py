"""One attempt at a target, which is charged however it ends.

The charge is the usage that the provider reported, plus an estimate of whatever it served and did not
report. An attempt that the provider refused, that failed before any output, or that never reached the
provider, costs nothing.
"""

import asyncio

from msgspec.structs import replace

from gateway.dialects.common.dialect import Dialect
from gateway.dialects.common.meter import UsageMeter
from gateway.dialects.profiles.replies import is_failure
from gateway.providers.targets import Target
from gateway.proxy.billing import charge_in_detail
from gateway.proxy.call import ProxiedCall
from gateway.proxy.exchange import Exchange
from gateway.proxy.failures import is_about_the_account, is_the_targets_fault
from middleware import Sink, UpstreamError, Usage
from middleware.context import tokens_in
from middleware.layers.timeout import TIMED_OUT
from middleware.store.base import Owners
from middleware.usage import NO_USAGE


class Attempt(Exchange):
    """An exchange on behalf of a call. Await `run`, and then call `settle`, whether or not it raised."""

    def __init__(
        self, call: ProxiedCall, target: Target, meter: UsageMeter, sink: Sink, owners: Owners
    ) -> None:
        super().__init__(target.account, meter, sink, call.stream)
        self.connect_seconds = call.connect_seconds
        self._call = call
        self._target = target
        self._owners = owners

    @property
    def client(self) -> Dialect:
        return self._call.endpoint.dialect

    def on_start(self) -> None:
        super().on_start()
        self._record_owner()  # now, since the client may use an id as soon as it has the first event
        usage = self.meter.usage
        if usage is not None and usage.prompt_tokens:
            self._correct_reservation(replace(usage, output_tokens=0, audio_output_tokens=0))
        # The call's own sink is about to start, which rules out another attempt. An adapter's may not.
        if self._sink is self._call.sink:
            self._call.free_request()

    def outcome_of(self, error: BaseException) -> str:
        """Names the way in which the attempt failed, for the metrics and the access log."""
        if isinstance(error, asyncio.CancelledError) and error.args == (TIMED_OUT,):
            return "timeout"
        if not isinstance(error, UpstreamError):
            return "cancelled"
        if not self.sent:
            return "unreachable"
        if is_about_the_account(error):
            return "server_error"
        if self.status < 300:
            return "broken"
        if self.status == 429:
            return "rate_limited"
        if self.status >= 500 or is_the_targets_fault(error):
            return "server_error"
        return "rejected"

    def settle(self, outcome: str) -> None:
        """Adds the attempt and its cost to the call. `outcome` is `ok`, or what `outcome_of` returned."""
        call = self._call
        meter = self.meter
        call.attempts += ((self.account.name, outcome),)
        if meter.objects:
            self._record_owner()
        if meter.reason and is_failure(meter.reason):
            call.reusable = False
        if meter.error is not None:
            if outcome == "ok":
                call.reusable = False  # an error that came as a 200 must not be cached
            if self._failed_before_any_output():
                return
        if meter.tier:
            call.price = self._target.price(meter.tier)
        reported = meter.usage
        pricing = self._target.pricing
        if meter.bill is not None or (pricing is not None and pricing.needs_detail):
            unreported = self._unreported_usage(outcome)
            if unreported is not None:
                charge_in_detail(call, self._target, meter, unreported)
            return
        if reported is not None and meter.final and reported.prompt_tokens:
            call.charge(reported)
            return
        estimated = self._unreported_usage(outcome)
        if estimated is not None:
            call.charge(reported or NO_USAGE, estimated)

    def total_usage(self, outcome: str) -> Usage:
        """Returns what this attempt used, both reported and estimated."""
        if self._failed_before_any_output():
            return NO_USAGE
        reported = self.meter.usage or NO_USAGE
        estimated = self._unreported_usage(outcome) or NO_USAGE
        return reported + estimated

    def _failed_before_any_output(self) -> bool:
        """Such a failure is free, even if the stream had opened, unless final usage came with it."""
        meter = self.meter
        return meter.error is not None and not meter.text_bytes and not meter.final

    def _unreported_usage(self, outcome: str) -> Usage | None:
        """Estimates what the provider served and did not report. None if it served nothing."""
        meter = self.meter
        reported = meter.usage
        if reported is None:
            if not self._was_served(outcome):
                return None
            return Usage(self._call.estimate().input_tokens, tokens_in(meter.text_bytes))
        input_tokens = 0
        if not reported.prompt_tokens:
            input_tokens = self._call.estimate().input_tokens
        output_tokens = 0
        if not meter.final:
            output_tokens = max(tokens_in(meter.text_bytes) - reported.output_tokens, 0)
        return Usage(input_tokens, output_tokens)

    def _was_served(self, outcome: str) -> bool:
        """Whether a model worked on the request, as far as can be told without reported usage."""
        if not self.status:
            # If we are the ones who left, the provider was at work as far as anyone knows.
            return self.sent and outcome in ("cancelled", "timeout")
        return self.status < 300 and (self.started or self.meter.error is None)

    def _correct_reservation(self, prompt: Usage) -> None:
        """Replaces the estimate of the prompt with the provider's own count."""
        if self._call.hold is not None:
            self._call.hold.correct(prompt)

    def _record_owner(self) -> None:
        """Notes that the objects which the provider now keeps belong to the call's team."""
        self._owners.record(self.meter.objects, self._call.team, self.account.id)
