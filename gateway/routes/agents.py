"""The routes of hosted agents: turns, sessions and memories."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiohttp import web

from gateway.auth.keys import Caller
from gateway.http.body import read_body
from gateway.http.client_sink import ClientSink
from gateway.http.parameters import limit_in, require_known
from gateway.proxy.call import ProxiedCall
from gateway.routes import session_views
from gateway.routes.agent_model import answer_as_a_model
from gateway.routes.side_routes import no_such_route
from gateway.routes.turn_sinks import EventSink, note_spend
from middleware import Refusal, Request
from middleware.agents import Agent, TurnResult, runner
from middleware.errors import Failure, invalid
from middleware.store.sessions import is_session_id, no_session, require_user
from middleware.units import parse_duration

STEMS = ("/v1/agents", "/v1/sessions", "/v1/memories")
_MOST_LISTED = 200
_LONGEST_WAIT_SECONDS = 300


class AgentRoutes:
    def __init__(self, agents: Mapping[str, Agent], host: runner.Runner, max_body: int) -> None:
        self._agents = agents
        self._runner = host
        self._sessions = host.sessions
        self._max_body = max_body

    async def route(
        self, request: web.BaseRequest, caller: Caller, call: ProxiedCall, sink: ClientSink
    ) -> None:
        team, query, steps = caller.team, request.query, request.path.split("/")[2:]
        if steps[0] == "sessions" and steps[1:] and not is_session_id(steps[1]):
            raise no_session()
        match request.method, *steps:
            case "POST", "agents", name, "turns":
                await self._turn(self.agent(caller, name), await self._body(request), call, sink)
            case "POST", "sessions", name, "resume":
                await self._resume(caller, name, await self._body(request), call, sink)
            case "POST", "sessions", name, "cancel":
                asker = runner.RunRequest(call.identity, call.request_id)
                sink.send_json(session_views.summary(await self._runner.cancel(self._agents, name, asker)))
            case "GET", "sessions", name:
                sink.send_json(session_views.whole(await self._sessions.read(team, name)))
            case "DELETE", "sessions", name:
                await self._runner.delete(team, name)
                sink.send_json({"session": name, "deleted": True})
            case "GET", "sessions":
                limit = limit_in(query, 50, _MOST_LISTED)
                page = await self._sessions.page(
                    team, session_views.read_cursor(query.get("after")), limit + 1
                )
                sink.send_json(session_views.listing(page, limit))
            case "GET", "agents":
                listed = [
                    {"name": name, "description": self._agents[name].description} for name in caller.agents
                ]
                sink.send_json({"agents": listed})
            case "GET", "memories":
                sink.send_json(session_views.memories(await self._sessions.facts(team, _user_in(query))))
            case "DELETE", "memories":
                sink.send_json({"deleted": await self._sessions.delete_facts(team, _user_in(query))})
            case "DELETE", "memories", name:
                if not (
                    is_session_id(name) and await self._sessions.delete_facts(team, _user_in(query), name)
                ):
                    raise Refusal("This user has no such memory.", code="not_found")
                sink.send_json({"deleted": 1})
            case _:
                raise no_such_route()

    def named_as_a_model(self, model: str) -> bool:
        return model.startswith("agent/") and model[6:] in self._agents

    async def answer_as_a_model(self, caller: Caller, call: ProxiedCall, sink: ClientSink) -> None:
        await answer_as_a_model(self._runner, self.agent(caller, call.model[6:]), call, sink)

    def agent(self, caller: Caller, name: str) -> Agent:
        if name not in self._agents:
            raise Refusal("The gateway has no such agent; GET /v1/agents lists them.", code="not_found")
        if name not in caller.agents:
            raise Refusal(f"The team {caller.team} may not use the agent `{name}`.")
        return self._agents[name]

    async def _body(self, request: web.BaseRequest) -> Request:
        return Request(await read_body(request, self._max_body) or b"{}")

    async def _turn(self, agent: Agent, body: Request, call: ProxiedCall, sink: ClientSink) -> None:
        require_known(body, "input", "session", "user", "stream")
        if not (text := body.get("input", "", str)).strip():
            raise invalid("The field `input` is required, and is a text.")
        call.model, session, user = (
            f"agent/{agent.name}",
            body.get("session", "", str),
            body.get("user", "", str),
        )
        await _answer(lambda caller: self._runner.run(agent, text, caller, session, user), body, call, sink)

    async def _resume(
        self, caller: Caller, name: str, body: Request, call: ProxiedCall, sink: ClientSink
    ) -> None:
        require_known(body, "answers", "wait", "stream")
        answers, seconds = body.get("answers", {}, dict[str, str] | str), _wait_of(body)
        agents = {each: self._agents[each] for each in caller.agents}

        async def resume(asker: runner.RunRequest) -> TurnResult:
            deadline = asyncio.get_running_loop().time() + seconds
            while True:
                try:
                    if (left := deadline - asyncio.get_running_loop().time()) > 0:
                        await self._runner.until_decided(caller.team, name, left)
                    return await self._runner.resume(agents, name, asker, answers)
                except Refusal as refusal:
                    if (
                        refusal.code != "session_busy"
                        or sink.started
                        or asyncio.get_running_loop().time() >= deadline
                    ):
                        raise
                await asyncio.sleep(0.1)

        await _answer(resume, body, call, sink)


async def _answer(
    run: Callable[[runner.RunRequest], Awaitable[TurnResult]],
    body: Request,
    call: ProxiedCall,
    sink: ClientSink,
) -> None:
    call.stream = body.get("stream", False, bool)
    events = EventSink(sink) if call.stream else None
    try:
        result = await run(runner.RunRequest(call.identity, call.request_id, events))
    except Failure as failure:
        if events is None or not sink.started:
            raise
        result = events.fail(failure)
    finally:
        if events is not None:
            events.stop()
    call.session = result.session
    note_spend(call, result)
    if events is None:
        sink.send_json(session_views.result_of(result))


def _wait_of(body: Request) -> float:
    wait = body.get("wait", 0, bool | float | str)
    try:
        return min(parse_duration("60s" if wait is True else wait or 0), _LONGEST_WAIT_SECONDS)
    except ValueError as error:
        raise invalid(f"The field `wait` is not valid: {error}.") from None


def _user_in(query: Mapping[str, Any]) -> str:
    if not (user := query.get("user", "")):
        raise invalid("Name the end user: ?user=NAME.")
    return require_user(user)
