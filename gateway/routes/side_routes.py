"""The routes around model calls. None of them takes anything from a limit."""

from collections.abc import Callable, Sequence
from urllib.parse import quote

from aiohttp import web
from multidict import CIMultiDict

from gateway.auth.keys import Caller
from gateway.dialects import RESPONSES
from gateway.dialects.meter import Unmetered
from gateway.providers.model_router import ModelRouter
from gateway.providers.provider import Provider
from gateway.proxy.call import ProxiedCall
from gateway.proxy.exchange import Exchange
from gateway.routes import ownership, reports
from middleware import Refusal, Reply
from middleware.errors import invalid
from middleware.layer import Middleware
from middleware.layers import Timeout
from middleware.limits.counter_set import holder_of
from middleware.limits.rules import LimitIndex
from middleware.stack import stack_of
from middleware.store.base import Store

_ON_A_RESPONSE = {("GET", ""), ("DELETE", ""), ("POST", "cancel"), ("GET", "input_items")}


class SideRoutes:
    def __init__(
        self,
        router: ModelRouter,
        store: Store,
        limits: Sequence[LimitIndex],
        timeout: Timeout,
        guardrails_of: Callable[[str], Sequence[Middleware]],
    ) -> None:
        self._guardrails_of = guardrails_of
        self._router = router
        self._store = store
        self._limits = limits
        self._timeout = timeout

    def models(self, caller: Caller) -> list[str]:
        """A wildcard can't be listed, but a name under one can if the key's own list spells it out."""
        spelled = (name for patterns in caller.allowed for name in patterns if "*" not in name)
        names = dict.fromkeys((*self._router.exact_names, *spelled))
        usable = [name for name in names if caller.may_use(name) and self._router.entry_for(name)]
        return [*usable, *(f"agent/{name}" for name in caller.agents)]

    def require_model(self, caller: Caller, name: str) -> None:
        is_agent = name.startswith("agent/") and name[6:] in caller.agents
        if not is_agent and (self._router.entry_for(name) is None or not caller.may_use(name)):
            raise Refusal("This key has no such model; GET /v1/models lists them.", code="model_not_found")

    async def usage(self, call: ProxiedCall) -> dict[str, object]:
        limits = [limit for index in self._limits for limit in index.on_key(call.team, call.key)]
        return await reports.own_usage(self._store, call.team, call.key, limits, holder_of(call))

    async def count_tokens(self, call: ProxiedCall) -> Reply:
        now, targets = self._store.ledger.clock.now(), call.untried()
        if not (targets := [target for target in targets if target.name == call.model]):
            body = b'{"input_tokens":%d}' % call.estimate().input_tokens
            return Reply(headers=CIMultiDict({"x-gateway-estimated": "true"}), body=body)
        target = next((each for each in targets if each.breaker.is_ready(now)), targets[0])
        call.provider = target.provider.name
        return await self._forward(call, target.provider, lambda: call.outgoing(target, call.request))

    async def stored_response(self, call: ProxiedCall, request: web.BaseRequest) -> Reply:
        name, _, action = request.path.removeprefix("/v1/responses/").partition("/")
        if (request.method, action) not in _ON_A_RESPONSE:
            raise no_such_route()
        provider = self._router.account_of(await ownership.holder_of(self._store.owners, name, call.team))
        if provider is None or RESPONSES.name not in provider.dialects:
            raise Refusal("The provider that holds this response is no longer configured.", code="not_found")
        call.provider = provider.name
        call.path = f"/responses/{quote(name, safe='')}/{action}".rstrip("/")
        lines = provider.client_lines(call.headers, call.received)
        head = provider.head(request.method, call.path, call.query, call.dialect, lines, 0)
        return await self._forward(call, provider, lambda: (head, []))

    async def _forward(
        self,
        call: ProxiedCall,
        provider: Provider,
        outgoing: Callable[[], tuple[bytes, list[bytes | memoryview]]],
    ) -> Reply:
        """Through the team's guardrails, since a prompt to count and a stored reply are texts too."""

        async def exchange(call: ProxiedCall) -> Reply:
            return await Exchange(provider, Unmetered(), call.sink, stream=False).run(*outgoing())

        reply: Reply = await stack_of([*self._guardrails_of(call.team), self._timeout]).run(exchange)(call)
        return reply


def no_such_route(hint: str = "") -> Refusal:
    return Refusal(f"The gateway has no such route.{hint}", code="not_found")


def batches_refused() -> Refusal:
    return invalid("Batches are refused: their usage comes later and can't be metered.")


def store_unreadable() -> Refusal:
    return Refusal("The gateway can't read its store just now.", code="store_unavailable", retry_after=1)
