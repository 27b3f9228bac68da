"""The centre of a model call's onion: one attempt at the provider, charged however it ends."""

import asyncio

from msgspec.structs import replace

from gateway.dialects.reading import Reading
from gateway.upstream.call import ProxiedCall
from gateway.upstream.exchange import Exchange
from gateway.upstream.router import Route
from middleware import Reply, UpstreamError, Usage
from middleware.clock import Clock
from middleware.context import tokens_in
from middleware.layers.admission import refuse_unpriced
from middleware.layers.timeout import TIMED_OUT
from middleware.store.base import Owners
from middleware.usage import NO_USAGE


class ModelTerminal:
    def __init__(self, owners: Owners, clock: Clock) -> None:
        self._owners = owners
        self._now = clock.now

    async def call(self, call: ProxiedCall) -> Reply:
        call.follow_edits()
        if call.price is None:
            refuse_unpriced(call)  # a layer inside admission may have changed the model
        route = call.route
        assert route is not None
        request, reading = call.wire.prepare(call.request, call.terms)
        head, body = call.outgoing(request)
        attempt = _Attempt(call, route, reading, self._owners)
        call.first_sent_at = call.first_sent_at or self._now()
        outcome = "cancelled"
        try:
            reply = await attempt.run(head, body)
            outcome = "ok"
            if reading.error is not None:
                call.reusable = False  # an error that came as a 200
            return reply
        except UpstreamError:
            outcome = attempt.kind_of_failure()
            raise
        except asyncio.CancelledError as cancelled:
            outcome = "timeout" if cancelled.args == (TIMED_OUT,) else outcome
            raise
        finally:
            attempt.account(outcome)
            call.upstream_ns = self._now() - call.first_sent_at


class _Attempt(Exchange):
    def __init__(self, call: ProxiedCall, route: Route, reading: Reading, owners: Owners) -> None:
        super().__init__(route.provider, reading, call.sink, call.stream)
        self._call = call
        self._route = route
        self._owners = owners

    def on_start(self) -> None:
        super().on_start()
        self._record_objects()
        usage, hold = self.reading.usage, self._call.hold
        if usage is not None and usage.prompt_tokens and hold is not None:
            hold.correct(replace(usage, output_tokens=0, audio_output_tokens=0))

    def kind_of_failure(self) -> str:
        if not self.sent:
            return "unreachable"
        if self.status == 429:
            return "rate_limited"
        if self.status >= 300:
            return "server_error" if self.status >= 500 else "rejected"
        return "broken"

    def account(self, outcome: str) -> None:
        call, reading = self._call, self.reading
        call.attempts += ((self.provider.name, outcome),)
        if reading.objects:
            self._record_objects()
        reported = reading.usage
        if reading.tier and reading.tier != call.terms.tier:
            call.price = self._route.price(reading.tier)
        if reported is not None and reading.final and reported.prompt_tokens:
            call.charge(reported)
        elif reported is not None:
            prompt = 0 if reported.prompt_tokens else call.estimate().input_tokens
            output = 0 if reading.final else max(tokens_in(reading.text_bytes) - reported.output_tokens, 0)
            call.charge(reported, Usage(prompt, output))
        elif self._was_served(outcome):
            call.charge(NO_USAGE, Usage(call.estimate().input_tokens, tokens_in(reading.text_bytes)))

    def _was_served(self, outcome: str) -> bool:
        if not self.status:
            # If we are the ones who left, the provider was at work as far as anyone knows.
            return self.sent and outcome in ("cancelled", "timeout")
        return self.status < 300 and (self.started or self.reading.error is None)

    def _record_objects(self) -> None:
        self._owners.record(self.reading.objects, self._call.team, self.provider.name)
