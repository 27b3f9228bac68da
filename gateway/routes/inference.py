"""The traffic listener's handler. A model call goes one way: route, auth, the team's chain, the sink."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from gateway.auth.keys import CachedAuth, Caller, authenticate, without_secret
from gateway.dialects import CHAT, EMBEDDINGS, MESSAGES, RESPONSES, Dialect
from gateway.http.body import read_body
from gateway.http.client_sink import ClientSink, Limits
from gateway.http.listener import ClientConnection
from gateway.providers.model_router import ModelRouter
from gateway.proxy.call import ProxiedCall
from gateway.routes.agents import STEMS, AgentRoutes
from gateway.routes.ownership import bind_to_holders
from gateway.routes.side_routes import SideRoutes, batches_refused, no_such_route, store_unreadable
from gateway.telemetry.access_log import AccessLog
from middleware import Answer, Refusal, Reply
from middleware.clock import Clock
from middleware.errors import Failure, invalid
from middleware.layers import Metrics
from middleware.layers.metrics import verdict
from middleware.store.base import Owners, StoreError

_MODEL_ROUTES = {
    **{f"/v1{dialect.path}": dialect for dialect in (CHAT, RESPONSES, MESSAGES, EMBEDDINGS)},
    "/v1/responses/compact": RESPONSES,
}
_COUNTING_ROUTES = ("/v1/messages/count_tokens", "/v1/responses/input_tokens")
_LOGGED_PATHS = {*_MODEL_ROUTES, *_COUNTING_ROUTES, "/v1/models", "/v1/usage", "/mcp"}

log = logging.getLogger("scallion.traffic")


@dataclass
class InferenceRoutes:
    callers: dict[bytes, Caller]
    router: ModelRouter
    owners: Owners
    limits: Limits
    side: SideRoutes
    agents: AgentRoutes
    mcp: Callable[[web.BaseRequest, ProxiedCall], Awaitable[Reply]] | None
    metrics: Metrics | None
    access_log: AccessLog | None
    max_body: int
    clock: Clock
    knows_issued_keys: Callable[[], bool]
    teams_that_keep_requests: Container[str]
    running: int = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        began, path = self.clock.now(), request.path
        dialect = _MODEL_ROUTES.get(path) or _dialect_of(request)
        sink = ClientSink(request, dialect, self.limits)
        call = ProxiedCall(
            wire=dialect,
            dialect=dialect.name,
            router=self.router,
            path=path[3:],
            request_id=sink.request_id,
            sink=sink,
        )
        outcome, failure = "ok", None
        self.running += 1
        try:
            if path in _MODEL_ROUTES and request.method == "POST":
                try:
                    caller = await self._read_call(request, call)
                except Refusal as refusal:
                    if self.metrics is not None:
                        self.metrics.count(call, call.team, call.model, refusal)
                    raise
                if call.targets is None:
                    await self.agents.answer_as_a_model(caller, call, sink)
                else:
                    sink.call = call
                    if call.stream and caller.team not in self.teams_that_keep_requests:
                        call.on_request_freed = request.protocol.release  # type: ignore[attr-defined]
                    _deliver(await caller.chain(call), call, sink)
            else:
                await self._side_route(request, call, sink)
        except asyncio.CancelledError:
            outcome = "cancelled"
            sink.abort()
            raise
        except Exception as error:
            error = store_unreadable() if isinstance(error, StoreError) else error
            outcome = verdict(call, error)[1]
            failure = error if isinstance(error, Failure) else _internal(error, call)
            sink.fail(failure)
        finally:
            self.running -= 1
            if self.access_log is not None:
                route = f"{request.method} {path if path in _LOGGED_PATHS else _route_name(path)}"
                self.access_log.add(
                    call, route, sink.status or 499, outcome, self.clock.now() - began, failure
                )
            failure = None  # its traceback refers to this frame
            response = sink.close()
        return response

    def _identify(self, request: web.BaseRequest, call: ProxiedCall) -> Caller:
        headers = request.headers.copy()
        headers.pop("content-length", None)
        connection: ClientConnection = request.protocol  # type: ignore[assignment]
        known = connection.cached_auth
        if known is None or known.headers != headers or self.callers.get(known.hashed) is not known.caller:
            try:
                known = connection.cached_auth = CachedAuth(*authenticate(headers, self.callers), headers)
            except Refusal:
                if self.knows_issued_keys():
                    raise
                raise store_unreadable() from None
        if (caller := known.caller).expires:
            caller.require_unexpired(self.clock.wall())
        call.team, call.key, call.session = caller.team, caller.key, known.session
        call.received, call.headers = known.outbound, known.outbound.headers.copy()
        if "?" in request.raw_path:
            call.query = without_secret(request.raw_path.partition("?")[2], known.secret)
        connection.admit()
        return caller

    async def _read_call(self, request: web.BaseRequest, call: ProxiedCall) -> Caller:
        caller = self._identify(request, call)
        call.read(*call.wire.estimator.read(await read_body(request, self.max_body)))
        if caller.expires:
            caller.require_unexpired(self.clock.wall())
        call.model = call.params.model
        if self.agents.named_as_a_model(call.model):
            return caller
        if caller.allowed:
            call.may_use = caller.may_use
        try:
            call.follow_edits()
        except Refusal:
            if self.router.entry_for(call.model) is None:
                call.model = ""  # only the caller's own text, which stays out of logs and labels
            raise
        caller.require(call.model)
        if (resource_refs := call.wire.resource_refs(call.request)) is not None:
            for model in resource_refs.models:
                caller.require(model)
                if self.router.entry_for(model) is None:
                    raise Refusal(f"The gateway has no model `{model[:256]}`.", code="model_not_found")
            if resource_refs.own_objects or resource_refs.other_objects:
                try:
                    await bind_to_holders(self.owners, resource_refs, call)
                except StoreError:
                    raise store_unreadable() from None
        return caller

    async def _side_route(self, request: web.BaseRequest, call: ProxiedCall, sink: ClientSink) -> None:
        method, path = request.method, request.path
        if request.headers.get("upgrade", "").lower() == "websocket":
            # Codex falls back to HTTP at once on this status, and on no other.
            raise Refusal(
                "The gateway has no WebSocket routes; use HTTP.", code="invalid_request", status=426
            )
        if path in ("/mcp", "/mcp/"):
            self._identify(request, call)
            if self.mcp is None:
                raise no_such_route(" /mcp is off until a team in the config has `tools`.")
            sink.send(await self.mcp(request, call))
            return
        if not path.startswith("/v1/") or path.startswith("/v1/v1/"):
            raise no_such_route(
                " A base URL ends in /v1 for OpenAI's clients, and without it for Anthropic's."
            )
        if path in _COUNTING_ROUTES and method == "POST":
            await self._read_call(request, call)
            if call.targets is None:
                raise invalid("An agent's tokens can't be counted beforehand.")
            _deliver(await self.side.count_tokens(call), call, sink)
            return
        caller = self._identify(request, call)
        if path in _MODEL_ROUTES or path in _COUNTING_ROUTES:
            refusal = Refusal("This route takes only POST.", code="invalid_request", status=405)
            sink.send_json(call.wire.error_body(refusal, call.request_id), 405, {"allow": "POST"})
        elif path.startswith(("/v1/batches", "/v1/messages/batches")):
            raise batches_refused()
        elif path.startswith(STEMS):
            await self.agents.route(request, caller, call, sink)
        elif path.startswith("/v1/responses/"):
            _deliver(await self.side.stored_response(call, request), call, sink)
        elif method == "GET" and path == "/v1/models":
            sink.send_json(call.wire.model_list(self.side.models(caller)))
        elif method == "GET" and path.startswith("/v1/models/"):
            self.side.require_model(caller, name := path.removeprefix("/v1/models/"))
            sink.send_json(call.wire.model_entry(name))
        elif method == "GET" and path == "/v1/usage":
            sink.send_json(await self.side.usage(call))
        else:
            raise no_such_route()


def _deliver(result: Any, call: ProxiedCall, sink: ClientSink) -> None:
    if sink.started:
        return
    if isinstance(result, Reply):
        sink.send(result)
    elif not isinstance(result, Answer):
        raise TypeError(f"the stack returned {type(result).__name__}: does every layer return its result?")
    elif call.stream:
        for event in call.wire.say_in_events(result.text, call.request, call.request_id, call.usage):
            sink.write(event)
    else:
        sink.send_json(call.wire.say(result.text, call.model, call.request_id, call.usage))


def _dialect_of(request: web.BaseRequest) -> Dialect:
    if request.path.startswith("/v1/responses"):
        return RESPONSES
    return (
        MESSAGES
        if request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        else CHAT
    )


def _route_name(path: str) -> str:
    """The rest of a path is the caller's own text."""
    return next(
        (f"{stem}*" for stem in ("/v1/responses/", "/v1/models/", *STEMS) if path.startswith(stem)), "*"
    )


def _internal(error: Exception, call: ProxiedCall) -> Failure:
    log.error("%s failed", call.request_id, exc_info=error)
    message = f"The gateway failed; its log has the cause, under {call.request_id}."
    return Failure(message, code="internal_error", status=500)
