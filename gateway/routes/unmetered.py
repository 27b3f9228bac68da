"""Passes on a request that takes nothing from any limit, such as a token count or a stored response."""

from collections.abc import Callable, Sequence

from gateway.dialects.common.meter import Unmetered
from gateway.endpoints.base import Pieces
from gateway.providers.accounts import ProviderAccount
from gateway.proxy.call import ProxiedCall
from gateway.proxy.exchange import Exchange
from middleware.layer import Middleware
from middleware.layers import Timeout
from middleware.reply import Reply
from middleware.stack import stack_of


class UnmeteredProxy:
    """Runs the team's guardrails, since a prompt to count and a stored reply are texts too, and a timeout."""

    def __init__(self, *, guardrails_of: Callable[[str], Sequence[Middleware]], timeout: Timeout) -> None:
        self._guardrails_of = guardrails_of
        self._timeout = timeout

    async def send(
        self,
        call: ProxiedCall,
        account: ProviderAccount,
        outgoing: Callable[[], tuple[bytes, Pieces]],
    ) -> Reply:
        """`outgoing` gives the request once the guardrails have had their say."""

        async def exchange(call: ProxiedCall) -> Reply:
            return await Exchange(account, Unmetered(), call.sink, stream=False).run(*outgoing())

        call.provider = account.name
        chain = stack_of([*self._guardrails_of(call.team), self._timeout]).run(exchange)
        reply: Reply = await chain(call)
        return reply
