"""The admin listener's handler."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry

from gateway.config.checks import digest
from gateway.dialects import CHAT
from gateway.http import ledger_routes, reports, scrape
from gateway.http.auth import bearer
from gateway.http.client_sink import ClientSink
from gateway.http.oversight_routes import OversightRoutes
from gateway.http.side_routes import no_such_route, store_unreadable
from middleware import Refusal
from middleware.store.base import Store, StoreError


class AdminKey(NamedTuple):
    name: str
    role: str

    def require(self, *roles: str) -> None:
        if self.role not in roles:
            raise Refusal(
                f"This route needs a key with the role {' or '.join(roles)}, and this one's is {self.role}."
            )


_NO_KEY = AdminKey("", "")


@dataclass
class Admin:
    keys: Mapping[bytes, AdminKey]
    """By their hashes."""
    teams: Collection[str]
    store: Store
    oversight: OversightRoutes
    registry: CollectorRegistry
    before_scrape: Callable[[], Awaitable[None]]
    draining: bool = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        sink = ClientSink(request, CHAT)
        try:
            await self._route(request, sink)
        except (Refusal, StoreError) as error:
            if sink.started:
                sink.abort()
            else:
                sink.fail(error if isinstance(error, Refusal) else store_unreadable())
        return sink.close()

    async def _route(self, request: web.BaseRequest, sink: ClientSink) -> None:
        key = self._authenticate(request) if request.path.startswith("/admin/") else _NO_KEY
        folder, _, name = request.path.rpartition("/")
        match "GET" if request.method == "HEAD" else request.method, request.path:
            case "GET", "/healthz":
                sink.send_json({"status": "ok"})
            case "GET", "/readyz" if self.draining:
                sink.send_json({"status": "draining"}, 503)
            case "GET", "/readyz" if not self.store.up and self.store.refuse_when_down:
                sink.send_json({"status": "store_unavailable"}, 503)
            case "GET", "/readyz":
                sink.send_json({"status": "ready"})
            case "GET", "/metrics":
                await self.before_scrape()
                for_supervisor = request.headers.get("accept") == scrape.SNAPSHOT_TYPE
                sink.send((scrape.as_snapshot if for_supervisor else scrape.as_text)(self.registry))
            case "GET", "/admin/usage":
                sink.send_json(await reports.org_usage(self.store, self.teams))
            case "GET", "/admin/ledger" if request.method == "GET":
                key.require("admin")
                await ledger_routes.export(self.store, request.query.get("team"), sink)
            case "POST", "/admin/ledger":
                key.require("admin")
                count = await ledger_routes.take_in(self.store, request)
                await self.oversight.record("ledger.imported", key.name, f"{count:,} records")
                sink.send_json({"records": count})
            case "GET", "/admin/audit":
                sink.send_json(await self.oversight.audit_page(request.query))
            case "GET", "/admin/approvals":
                sink.send_json(await self.oversight.pending(request.query))
            case "GET", _ if folder == "/admin/approvals":
                sink.send_json(await self.oversight.one(name))
            case "POST", _ if folder == "/admin/approvals":
                key.require("admin", "approver")
                sink.send_json(await self.oversight.decide(name, request, key.name))
            case _:
                raise no_such_route(" This is the admin listener.")

    def _authenticate(self, request: web.BaseRequest) -> AdminKey:
        if not self.keys:
            raise no_such_route(" /admin/* is off until the config has an admin key.")
        if (key := self.keys.get(digest(bearer(request.headers)))) is None:
            raise Refusal(
                "This route needs `Authorization: Bearer` with an admin key.", code="invalid_api_key"
            )
        return key
