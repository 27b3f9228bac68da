"""Lists the models that a caller may use, in the shape of its dialect."""

from typing import Any

from gateway.auth.permissions import Access
from gateway.http.router import Role, Route
from gateway.providers.model_router import ModelRouter
from gateway.routes.agents import AGENT_PREFIX
from gateway.routes.incoming import Incoming
from middleware.errors import Refusal


class ModelRoutes:
    """The team's agents are listed too, as `agent/NAME`."""

    def __init__(self, router: ModelRouter) -> None:
        self._router = router

    def routes(self) -> list[Route[Incoming]]:
        return [
            Route("GET", "/v1/models", self._list, Role.TEAM),
            Route("GET", "/v1/models/{name:path}", self._show, Role.TEAM),
        ]

    async def _list(self, incoming: Incoming) -> dict[str, Any]:
        """A wildcard can't be listed, but a name under one can if the caller's own lists spell it out."""
        access = incoming.auth.access
        names = dict.fromkeys([*self._router.exact_names, *access.models_spelled_out()])
        usable = [name for name in names if self._is_usable(access, name)]
        return incoming.sink.dialect.model_list([*usable, *_agent_models(access)])

    async def _show(self, incoming: Incoming) -> dict[str, Any]:
        access = incoming.auth.access
        name = incoming.params["name"]
        if name not in _agent_models(access) and not self._is_usable(access, name):
            raise Refusal("This key has no such model; GET /v1/models lists them.", code="model_not_found")
        return incoming.sink.dialect.model_entry(name)

    def _is_usable(self, access: Access, name: str) -> bool:
        return access.may_use(name) and self._router.entry_for(name) is not None


def _agent_models(access: Access) -> list[str]:
    return [AGENT_PREFIX + name for name in access.agents]
