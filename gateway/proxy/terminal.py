"""The centre of a model call's onion: one attempt, on the best route that has not been tried."""

from gateway.dialects.translation.reasoning_envelope import MARK
from gateway.proxy.attempt import Attempt
from gateway.proxy.call import ProxiedCall
from gateway.proxy.dispatch import Dispatcher
from middleware import Reply
from middleware.clock import Clock
from middleware.layers.admission import refuse_unpriced
from middleware.store.base import Store

_SEAL = MARK.encode()


class ModelTerminal:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._owners = store.owners
        self._now = clock.now
        self._dispatch = Dispatcher(store, clock).call

    async def call(self, call: ProxiedCall) -> Reply:
        call.follow_edits()
        if call.price is None:
            refuse_unpriced(call)  # a layer inside admission may have changed the model
        targets = call.targets
        assert targets is not None
        sealed = targets.may_meet_envelopes and _SEAL in call.request.body
        if sealed or not targets.is_plain:
            return await self._dispatch(call, sealed)
        target = targets.first
        if call.attempts:
            call.take(target, call.params.tier)
        request, meter = call.wire.prepare(call.request, call.params)
        head, body = call.outgoing(target, request)
        del request  # which may be a copy
        attempt = Attempt(call, target, meter, call.sink, self._owners)
        call.first_sent_at = call.first_sent_at or self._now()
        outcome = "ok"
        try:
            return await attempt.run(head, body)
        except BaseException as error:
            outcome = attempt.outcome_of(error)
            raise
        finally:
            attempt.account(outcome)
            call.upstream_ns = self._now() - call.first_sent_at
