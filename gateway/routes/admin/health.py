"""How the process is doing: the probes, the metrics and the console's status. Only the last needs a key."""

from typing import Any

from gateway.http.client_sink import json_reply
from gateway.http.router import Role, Route
from gateway.routes.admin.incoming import AdminRequest
from gateway.routes.admin.large_answers import send_in_parts
from gateway.telemetry import scrape
from middleware.reply import Reply


async def show_liveness(request: AdminRequest) -> dict[str, Any]:
    return {"status": "ok"}


async def show_readiness(request: AdminRequest) -> Reply:
    store = request.services.store
    if request.services.process.draining:
        return json_reply({"status": "draining"}, 503)
    if not store.up and store.refuse_when_down:
        return json_reply({"status": "store_unavailable"}, 503)
    return json_reply({"status": "ready"})


async def show_metrics(request: AdminRequest) -> None:
    services = request.services
    await services.process.before_scrape()
    families = services.process.registry.families()
    if request.http.headers.get("accept") == scrape.SNAPSHOT_TYPE:  # from the supervisor
        content_type = scrape.SNAPSHOT_TYPE
        parts = scrape.as_snapshot(families, services.pacer)
    else:
        content_type = scrape.TEXT_TYPE
        parts = scrape.as_text(families, services.pacer)
    await send_in_parts(request.http, request.sink, content_type, parts)


async def show_status(request: AdminRequest) -> dict[str, Any]:
    return {
        "key": {"name": request.by, "role": request.caller.role},
        "teams": list(request.services.config.teams),
        **await request.services.process.status(),
    }


ROUTES = [
    Route("GET", "/healthz", show_liveness, Role.PUBLIC),
    Route("GET", "/readyz", show_readiness, Role.PUBLIC),
    Route("GET", "/metrics", show_metrics, Role.PUBLIC),
    Route("GET", "/admin/status", show_status, Role.VIEWER),
]
