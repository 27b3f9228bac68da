"""The admin listener's handler."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from aiohttp import web
from prometheus_client import CollectorRegistry

from gateway.auth.keys import bearer
from gateway.config.checks import digest
from gateway.dialects import CHAT
from gateway.http.body import read_body
from gateway.http.client_sink import ClientSink
from gateway.routes import console, reports
from gateway.routes.admin import ledger as ledger_routes
from gateway.routes.admin.budgets import BudgetRoutes
from gateway.routes.admin.keys import KeyRoutes
from gateway.routes.admin.oversight import OversightRoutes
from gateway.routes.admin.usage_report import usage_report
from gateway.routes.side_routes import no_such_route, store_unreadable
from gateway.telemetry import scrape
from middleware import Refusal, Request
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
_MAX_BODY = 16 * 1024


class Process(Protocol):
    draining: bool
    registry: CollectorRegistry

    async def before_scrape(self) -> None: ...

    async def status(self) -> dict[str, Any]: ...


@dataclass
class Admin:
    keys: Mapping[bytes, AdminKey]
    """By their hashes."""
    teams: Collection[str]
    store: Store
    oversight: OversightRoutes
    issued: KeyRoutes
    budgets: BudgetRoutes
    process: Process

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        sink = ClientSink(request, CHAT)
        try:
            await self._route(request, sink)
        except (Refusal, StoreError) as error:
            if sink.started:
                sink.abort()
            else:
                sink.fail(error if isinstance(error, Refusal) else store_unreadable())
        except BaseException:
            sink.abort()
            raise
        finally:
            response = sink.close()
        return response

    async def _route(self, request: web.BaseRequest, sink: ClientSink) -> None:
        key = self._authenticate(request) if request.path.startswith("/admin/") else _NO_KEY
        folder, _, name = request.path.rpartition("/")
        match "GET" if request.method == "HEAD" else request.method, request.path:
            case "GET", "/healthz":
                sink.send_json({"status": "ok"})
            case "GET", "/readyz" if self.process.draining:
                sink.send_json({"status": "draining"}, 503)
            case "GET", "/readyz" if not self.store.up and self.store.refuse_when_down:
                sink.send_json({"status": "store_unavailable"}, 503)
            case "GET", "/readyz":
                sink.send_json({"status": "ready"})
            case "GET", "/metrics":
                await self.process.before_scrape()
                for_supervisor = request.headers.get("accept") == scrape.SNAPSHOT_TYPE
                sink.send((scrape.as_snapshot if for_supervisor else scrape.as_text)(self.process.registry))
            case "GET", "/admin/usage":
                sink.send_json(await reports.org_usage(self.store, self.teams))
            case "GET", "/admin/usage/report":
                sink.send_json(await usage_report(self.store, request.query))
            case "GET", "/admin/status":
                sink.send_json(
                    {"key": key._asdict(), "teams": list(self.teams), **await self.process.status()}
                )
            case "GET", "/admin/budgets":
                sink.send_json(await self.budgets.listing())
            case "POST", "/admin/budgets/grants":
                key.require("admin")
                sink.send_json(await self.budgets.grant(await _body_of(request), key.name))
            case "GET", "/admin/keys":
                sink.send_json(await self.issued.listing(request.query.get("team")))
            case "POST", "/admin/keys":
                key.require("admin")
                issued = await self.issued.issue(await _body_of(request), key.name)
                sink.send_json(issued, headers={"cache-control": "no-store"})
            case "PATCH", _ if folder == "/admin/keys":
                key.require("admin")
                sink.send_json(await self.issued.change(name, await _body_of(request), key.name))
            case "DELETE", _ if folder == "/admin/keys":
                key.require("admin")
                sink.send_json(await self.issued.revoke(name, key.name))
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
            case "GET", path if path in console.PATHS:
                if not self.keys:
                    raise no_such_route(" The console is off until the config has an admin key.")
                sink.send(console.page(path))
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


async def _body_of(request: web.BaseRequest) -> Request:
    return Request(await read_body(request, _MAX_BODY, "this route's limit"))
