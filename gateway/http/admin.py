"""The admin listener's handler."""

from collections.abc import Collection
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from gateway.config.checks import digest
from gateway.dialects import CHAT
from gateway.http import reports
from gateway.http.auth import bearer
from gateway.http.client_sink import ClientSink
from gateway.http.side_routes import no_such_route
from middleware import Refusal, Reply
from middleware.store import EmbeddedStore


@dataclass
class Admin:
    keys: Collection[bytes]
    teams: Collection[str]
    store: EmbeddedStore
    registry: CollectorRegistry
    draining: bool = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        sink = ClientSink(request, CHAT, self.store.ledger)
        try:
            self._route(request, sink)
        except Refusal as refusal:
            sink.fail(refusal)
        return sink.close()

    def _route(self, request: web.BaseRequest, sink: ClientSink) -> None:
        if request.path.startswith("/admin/"):
            self._authenticate(request)
        match request.path if request.method in ("GET", "HEAD") else None:
            case "/healthz":
                sink.send_json({"status": "ok"})
            case "/readyz" if self.draining:
                sink.send_json({"status": "draining"}, 503)
            case "/readyz" if not self.store.up and self.store.refuse_when_down:
                sink.send_json({"status": "store_unavailable"}, 503)
            case "/readyz":
                sink.send_json({"status": "ready"})
            case "/metrics":
                reply = Reply(body=generate_latest(self.registry))
                reply.headers["content-type"] = CONTENT_TYPE_PLAIN_0_0_4
                sink.send(reply)
            case "/admin/usage":
                sink.send_json(reports.org_usage(self.store.ledger, self.teams))
            case _:
                raise no_such_route(" This is the admin listener.")

    def _authenticate(self, request: web.BaseRequest) -> None:
        if not self.keys:
            raise no_such_route(" /admin/* is off until the config has an admin key.")
        if digest(bearer(request.headers)) not in self.keys:
            raise Refusal(
                "This route needs `Authorization: Bearer` with an admin key.", code="invalid_api_key"
            )
