"""For a call that has a choice of routes, a quota or a translation: picks its route, and minds both."""

from collections.abc import Iterator

from multidict import CIMultiDict

from gateway.dialects.translation import Untranslatable
from gateway.upstream.attempt import Attempt
from gateway.upstream.breaker import Trial
from gateway.upstream.call import ProxiedCall
from gateway.upstream.failures import tells_of_its_health
from gateway.upstream.passage import Passage, passage_to
from gateway.upstream.routes import Route
from middleware import ModelCall, Refusal, Reply, UpstreamError, Usage
from middleware.clock import SECOND, Clock
from middleware.errors import Unserved
from middleware.layers.admission import refuse_unpriced
from middleware.store.base import Manner, Store
from middleware.store.counters import Full
from middleware.store.hold import Hold


class _RoutedAttempt(Attempt):
    trial: Trial
    quota: Hold | None
    passage: Passage

    def on_head(self, status: int, headers: CIMultiDict[str]) -> None:
        super().on_head(status, headers)
        self.passage.label(headers)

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
        for route in self._by_health(call):
            call.tried += (route,)
            if route.quotas in hopeless or route.translations in hopeless:
                continue
            trial = route.breaker.begin(self._now())
            try:
                try:
                    passage, quota = await self._prepare(call, route, sealed)
                except (Unserved, Untranslatable) as obstacle:
                    obstacles.append(obstacle.with_traceback(None))
                    if obstacle.limit or isinstance(obstacle, Untranslatable):
                        hopeless.append(route.quotas if obstacle.limit else route.translations)
                    continue
                return await self._attempt(call, route, passage, trial, quota)
            finally:
                trial.end()
        raise failure or _the_most_telling(obstacles, call)

    def _by_health(self, call: ProxiedCall) -> Iterator[Route]:
        """One that rests is a last resort. It is asked again for each, since a quota may be awaited."""
        routes = call.untried()
        while routes:
            now = self._now()
            ready = next((route for route in routes if route.breaker.is_ready(now)), None)
            routes.remove(route := ready or min(routes, key=lambda each: each.breaker.due or 0))
            yield route

    async def _prepare(self, call: ProxiedCall, route: Route, sealed: bool) -> tuple[Passage, Hold | None]:
        self._require_usable(call, route)
        quota = await self._take_quota(call, route) if route.quotas else None
        try:
            return passage_to(route, call, sealed), quota
        except BaseException:
            if quota is not None:
                self._store.withdraw(quota)
            raise

    def _require_usable(self, call: ProxiedCall, route: Route) -> None:
        assert call.routes is not None
        # A sole target's hints go to the caller, as they came.
        if (wait := route.breaker.hinted_until - self._now()) > 0 and len(call.routes.all) > 1:
            message = f"The provider `{route.provider.name}` asked to wait, and no other can take this call."
            raise Unserved(message, code="rate_limit_exceeded", retry_after=wait / SECOND)
        if route.price(call.terms.tier) is None:
            try:
                refuse_unpriced(call)
            except Refusal as refusal:
                raise Unserved(refusal.message, code=refusal.code) from None

    async def _take_quota(self, call: ProxiedCall, route: Route) -> Hold | None:
        estimate = call.estimate()
        stand_in = ModelCall(
            input_tokens=estimate.input_tokens,
            output_cap=estimate.most_output_tokens if estimate.capped else None,
            claims=route.quotas,
            booked=False,
        )
        try:
            return await self._store.granted(self._store.request(stand_in, Manner.NOW_OR_NEVER))
        except Full as full:
            raise Unserved(
                full.message, code=full.code, retry_after=full.retry_after, limit=full.limit
            ) from None
        finally:
            call.shadow_refusals += stand_in.shadow_refusals

    async def _attempt(
        self, call: ProxiedCall, route: Route, passage: Passage, trial: Trial, quota: Hold | None
    ) -> Reply:
        assert call.routes is not None
        call.take(route, passage.tier)
        attempt = _RoutedAttempt(call, route, passage.reading, passage.sink, self._store.owners)
        attempt.trial, attempt.quota, attempt.passage = trial, quota, passage
        attempt.raises_errors_in_a_200 = len(call.routes.all) > 1 or bool(route.translations)
        call.first_sent_at = call.first_sent_at or self._now()
        outcome = "ok"
        try:
            reply = passage.finish(await attempt.run(*passage.request()), lambda: attempt.used("ok"))
            trial.succeeded()
            return reply
        except BaseException as error:
            outcome = attempt.outcome_of(error)
            if outcome == "timeout" or tells_of_its_health(error):
                trial.failed(self._now(), getattr(error, "retry_after", None))
            if isinstance(error, UpstreamError):
                passage.reword(error)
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
