"""For a call that has a choice of routes, a quota or a translation: picks its route, and minds both."""

from collections.abc import Iterator

from multidict import CIMultiDict

from gateway.dialects.translation import Untranslatable
from gateway.providers.breaker import Trial
from gateway.providers.targets import Target
from gateway.proxy.adapter import Adapter, adapter_for
from gateway.proxy.attempt import Attempt
from gateway.proxy.call import ProxiedCall
from gateway.proxy.failures import tells_of_its_health
from middleware import ModelCall, Refusal, Reply, UpstreamError, Usage
from middleware.clock import SECOND, Clock
from middleware.errors import Unserved
from middleware.layers.admission import refuse_unpriced
from middleware.limits.counters import Full
from middleware.limits.reservation import Reservation
from middleware.store.base import AdmissionMode, Store


class _TargetedAttempt(Attempt):
    trial: Trial
    quota: Reservation | None
    adapter: Adapter

    def on_head(self, status: int, headers: CIMultiDict[str]) -> None:
        super().on_head(status, headers)
        self.adapter.label(headers)

    def on_start(self) -> None:
        super().on_start()
        self.trial.answered()

    def _correct(self, prompt: Usage) -> None:
        super()._correct(prompt)
        if self.quota is not None:
            self.quota.correct(prompt)


class Dispatcher:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._now = clock.now

    async def call(self, call: ProxiedCall, sealed: bool) -> Reply:
        failure, call.last_failure = call.last_failure, None
        if failure is None:
            call.tried = ()
        obstacles: list[Refusal] = []
        hopeless: list[object] = []  # quotas and translations, which a provider's other keys share
        for target in self._by_health(call):
            call.tried += (target,)
            if target.quotas in hopeless or target.translations in hopeless:
                continue
            trial = target.breaker.begin(self._now())
            try:
                try:
                    adapter, quota = await self._prepare(call, target, sealed)
                except (Unserved, Untranslatable) as obstacle:
                    obstacles.append(obstacle.with_traceback(None))
                    if obstacle.limit or isinstance(obstacle, Untranslatable):
                        hopeless.append(target.quotas if obstacle.limit else target.translations)
                    continue
                return await self._attempt(call, target, adapter, trial, quota)
            finally:
                trial.end()
        raise failure or _the_most_telling(obstacles, call)

    def _by_health(self, call: ProxiedCall) -> Iterator[Target]:
        """One that rests is a last resort. It is asked again for each, since a quota may be awaited."""
        targets = call.untried()
        while targets:
            now = self._now()
            ready = next((target for target in targets if target.breaker.is_ready(now)), None)
            targets.remove(target := ready or min(targets, key=lambda each: each.breaker.due or 0))
            yield target

    async def _prepare(
        self, call: ProxiedCall, target: Target, sealed: bool
    ) -> tuple[Adapter, Reservation | None]:
        self._require_usable(call, target)
        quota = await self._take_quota(call, target) if target.quotas else None
        try:
            return adapter_for(target, call, sealed), quota
        except BaseException:
            if quota is not None:
                self._store.withdraw(quota)
            raise

    def _require_usable(self, call: ProxiedCall, target: Target) -> None:
        assert call.targets is not None
        # A sole target's hints go to the caller, as they came.
        if (wait := target.breaker.hinted_until - self._now()) > 0 and len(call.targets.all) > 1:
            message = f"The provider `{target.provider.name}` asked to wait, and no other can take this call."
            raise Unserved(message, code="rate_limit_exceeded", retry_after=wait / SECOND)
        if target.price(call.params.tier) is None:
            try:
                refuse_unpriced(call)
            except Refusal as refusal:
                raise Unserved(refusal.message, code=refusal.code) from None

    async def _take_quota(self, call: ProxiedCall, target: Target) -> Reservation | None:
        estimate = call.estimate()
        stand_in = ModelCall(
            input_tokens=estimate.input_tokens,
            output_cap=estimate.most_output_tokens if estimate.capped else None,
            claims=target.quotas,
            booked=False,
        )
        try:
            return await self._store.granted(self._store.request(stand_in, AdmissionMode.NOW_OR_NEVER))
        except Full as full:
            raise Unserved(
                full.message, code=full.code, retry_after=full.retry_after, limit=full.limit
            ) from None
        finally:
            call.shadow_refusals += stand_in.shadow_refusals

    async def _attempt(
        self, call: ProxiedCall, target: Target, adapter: Adapter, trial: Trial, quota: Reservation | None
    ) -> Reply:
        assert call.targets is not None
        call.take(target, adapter.tier)
        attempt = _TargetedAttempt(call, target, adapter.meter, adapter.sink, self._store.owners)
        attempt.trial, attempt.quota, attempt.adapter = trial, quota, adapter
        attempt.raises_errors_in_a_200 = len(call.targets.all) > 1 or bool(target.translations)
        call.first_sent_at = call.first_sent_at or self._now()
        outcome = "ok"
        try:
            reply = adapter.finish(await attempt.run(*adapter.request()), lambda: attempt.used("ok"))
            trial.succeeded()
            return reply
        except BaseException as error:
            outcome = attempt.outcome_of(error)
            if outcome == "timeout" or tells_of_its_health(error):
                trial.failed(self._now(), getattr(error, "retry_after", None))
            if isinstance(error, UpstreamError):
                adapter.reword(error)
            raise
        finally:
            attempt.account(outcome)
            call.upstream_ns = self._now() - call.first_sent_at
            if quota is not None:
                quota.call.usage = attempt.used(outcome)
                (self._store.let_go if attempt.sent else self._store.withdraw)(quota)


def _the_most_telling(obstacles: list[Refusal], call: ProxiedCall) -> Refusal:
    """One that will pass, and the soonest, comes before one that won't."""
    if obstacles:
        return min(obstacles, key=lambda each: float("inf") if each.retry_after is None else each.retry_after)
    if call.bound_to:
        return Unserved(
            "This model doesn't lead to the provider that holds this request's objects.", code="not_found"
        )
    return Untranslatable(
        f"`/v1{call.path}` can't be translated, and this model has no target in {call.dialect}."
    )
