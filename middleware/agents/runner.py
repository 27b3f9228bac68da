"""Runs agents' turns: it finds the session, makes the context and awaits the agent's compiled chain."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from middleware.agents.agent import Agent
from middleware.agents.layers.tool_gate import ToolGate, pause_for
from middleware.agents.layers.tool_run import MAX_SHOWN_NAME
from middleware.clock import Clock
from middleware.context import ToolCall, Turn, TurnState
from middleware.errors import Refusal, invalid
from middleware.events import Pending, TurnResult
from middleware.governance.approvals import binding_of
from middleware.governance.oversight import Oversight, needing_the_store
from middleware.identity import Identity
from middleware.layer import Middleware, Next
from middleware.messages import Message, Text, plain
from middleware.sink import Sink
from middleware.stack import Stack, stack_of
from middleware.store.sessions import OpenSession, SessionInfo, Sessions, require_user
from middleware.tools import NotRun
from middleware.transcript import Transcript


class Models(Protocol):
    def terminal(self, agent: Agent) -> Next:
        """Given a turn, it makes one model call, through the agent's layers and the team's."""

    def window(self, model: str) -> int | None:
        """In tokens, if it is known."""


class RunRequest(NamedTuple):
    identity: Identity
    request_id: str = ""
    sink: Sink | None = None
    """For the turn's events, if they are wanted."""


class _Compiled(NamedTuple):
    turn: Next
    model: Next
    stacks: dict[str, Stack]


class Runner:
    def __init__(
        self,
        models: Models,
        sessions: Sessions,
        oversight: Oversight,
        clock: Clock,
        *,
        scrub: Callable[[str], str],
        tool_layers: Sequence[Middleware],
        turn_observers: Sequence[Middleware] = (),
        tool_observers: Sequence[Middleware] = (),
        metrics: tuple[Middleware, Middleware] | None = None,  # ALIAS: metrics -> last of both observers
        tracer: Middleware | None = None,  # ALIAS: tracer -> first of both observers
    ) -> None:
        """`tool_layers` are the org's, and run inside an agent's own.

        The observers are the outermost layers of every turn and of every tool call.
        """
        if tracer is not None:  # ALIAS
            turn_observers = [tracer, *turn_observers]
            tool_observers = [tracer, *tool_observers]
        if metrics is not None:  # ALIAS
            turn_observers = [*turn_observers, metrics[0]]
            tool_observers = [*tool_observers, metrics[1]]
        self.scrub = scrub
        self.sessions = sessions
        self.oversight = oversight
        self.window = models.window
        self._models = models
        self.clock = clock
        self._tool_layers = tool_layers
        self._turn_observers = turn_observers
        self._tool_observers = tool_observers
        self._unrun_chain = stack_of(tool_observers).run(_raise_not_run)
        self._counting: set[asyncio.Task[None]] = set()  # ALIAS: for count_unrun

    async def observe_unrun(self, call: ToolCall, error: NotRun) -> None:
        """Shows the tool observers a call that is not fit to run, as one that fails with `error`."""
        call.tool = plain(call.tool[:MAX_SHOWN_NAME])  # the caller may have made up any name
        call.run.not_run = error
        with suppress(NotRun):
            await self._unrun_chain(call)

    def count_unrun(self, call: ToolCall) -> None:  # ALIAS: count_unrun -> await observe_unrun
        task = asyncio.create_task(self.observe_unrun(call, NotRun("Not run.")))
        self._counting.add(task)
        task.add_done_callback(self._counting.discard)

    def tool_stack(self, gate: ToolGate, own: Sequence[Middleware] = ()) -> Stack:
        return stack_of([*self._tool_observers, *gate.outer_layers(), *own, *self._tool_layers])

    async def recall_approvals(self, call: ToolCall) -> None:
        """A decision binds a resumed call even if nothing would ask for it now. In a turn, raises `Pause`."""
        for point in ("tool_result", "tool_call"):
            with needing_the_store():
                approval = await self.oversight.approvals.find(binding_of(point, call.run.approval_key))
            if approval is not None and approval.taken_by in ("", call.idempotency_key):
                if approval.status == "pending" and call.turn is not None:
                    raise pause_for(approval, call)
                call.run.awaited += (point,)

    def compile(self, agent: Agent) -> _Compiled:
        compiled: _Compiled | None = agent._compiled.get(self)
        if compiled is None:
            for guardrail in agent._guardrails:
                guardrail.reviewer.audit = self.oversight.audit
            gate = ToolGate(self.oversight, agent._guardrails, agent._policy)
            tools = self.tool_stack(gate, agent.layers("tool"))
            turns = stack_of(
                agent.turn_layers(self._turn_observers, tools.run(gate), self.oversight, self.clock)
            )
            model = self._models.terminal(agent)
            compiled = agent._compiled[self] = _Compiled(
                turns.run(model), model, {"turn": turns, "tool": tools}
            )
        return compiled

    async def run(
        self, agent: Agent, text: str, caller: RunRequest, session: str = "", user: str = ""
    ) -> TurnResult:
        opened = await self.sessions.open(caller.identity.team, session, agent.name, require_user(user))
        async with opened:
            if opened.info.agent != agent.name:
                raise invalid(f"This session is with the agent `{opened.info.agent}`.")
            if user and opened.info.user != user:
                raise invalid("This session is with another `user`.")
            opened.require_room()
            return await self._in_session(agent, caller, opened, opened.transcript(), input=plain(text))

    async def resume(
        self, agents: Mapping[str, Agent], session: str, caller: RunRequest, answers: Mapping[str, str] | str
    ) -> TurnResult:
        """`answers` are by the ids in `pending`. A bare text answers the only question."""
        opened = await self.sessions.open(caller.identity.team, session)
        async with opened:
            if (agent := agents.get(opened.info.agent)) is None:
                raise Refusal(f"This session's agent, `{opened.info.agent}`, is no longer yours to use.")
            transcript = opened.transcript()
            last, answers = transcript.result, _by_id(answers, transcript)
            awaited = _approvals_in(last)
            if not transcript.turn_id and not awaited and (last is None or last.status != "blocked"):
                raise invalid("This session has no turn to resume.")
            decided = len(await self.oversight.approvals.undecided(each.id for each in awaited)) < len(
                awaited
            )
            if last is None or last.status == "failed" or answers or decided:
                fields: dict[str, Any] = {"spent": transcript.spent, "answers": answers, "resumed": True}
                return await self._in_session(
                    agent, caller, opened, transcript, **fields, **_input_of(transcript)
                )
        if caller.sink is not None:
            caller.sink.write(last)
        return last

    async def until_decided(self, team: str, session: str, seconds: float) -> None:
        """Holds nothing while it waits."""
        await self.oversight.approvals.until_decided(await self._awaited_by(team, session), seconds)

    async def cancel(self, agents: Mapping[str, Agent], session: str, caller: RunRequest) -> SessionInfo:
        """Also a turn that waits for approval, so that nobody approves what is no longer wanted."""
        if await self._awaited_by(caller.identity.team, session):
            with suppress(Refusal):  # it has been resumed meanwhile
                async with (opened := await self.sessions.open(caller.identity.team, session)):
                    agent, transcript = agents.get(opened.info.agent), opened.transcript()
                    if agent is not None and _approvals_in(transcript.result):
                        opened.cancel()
                        fields = {"spent": transcript.spent, **_input_of(transcript)}
                        await self._in_session(agent, caller, opened, transcript, **fields)
        return await self.sessions.cancel(caller.identity.team, session)

    async def delete(self, team: str, session: str) -> None:
        awaited = await self._awaited_by(team, session)
        await self.sessions.delete(team, session)
        await self.oversight.approvals.withdraw(awaited)

    async def run_for(self, call: ToolCall, agent: Agent, task: str) -> TurnResult:
        """An agent as the tool of a caller outside."""
        caller = RunRequest(call.identity, call.request_id)
        turn = await self.converse(agent, [Message.user(plain(task))], caller, session=call.session)
        assert turn.run.outcome is not None
        return turn.run.outcome

    async def converse(
        self, agent: Agent, messages: Sequence[Message], caller: RunRequest, **fields: Any
    ) -> Turn:
        """For a client that keeps the history itself, and sends it whole. Nothing is stored."""
        *history, last = messages
        images = tuple(part for part in last.parts if not isinstance(part, Text))
        turn = self._turn(agent, caller, input=last.text, attachments=images, **fields)
        turn.run.transcript.messages += history
        await self.compile(agent).turn(turn)
        return turn

    async def delegate(self, agent: Agent, task: str, parent: Turn, sink: Sink) -> TurnResult:
        caller = RunRequest(parent.identity, parent.request_id, sink if parent.stream else None)
        turn = self._turn(agent, caller, input=task, session=parent.session, user=parent.user, parent=parent)
        turn.run.depth_left = min(agent.max_depth, parent.run.depth_left - 1)
        result: TurnResult = await self.compile(agent).turn(turn)
        return result

    async def _in_session(
        self, agent: Agent, caller: RunRequest, opened: OpenSession, transcript: Transcript, **fields: Any
    ) -> TurnResult:
        info = opened.info
        turn = self._turn(agent, caller, session=info.id, user=info.user, transcript=transcript, **fields)
        opened.on_cancel, turn.run.cancel_asked = turn.cancel, opened.cancel_asked
        earlier, awaited = transcript.turn_id, [each.id for each in _approvals_in(transcript.result)]
        try:
            result: TurnResult = await self.compile(agent).turn(turn)
        finally:
            # A failed turn can be resumed, and so its own approvals stand.
            failed = transcript.result is None or transcript.result.status == "failed"
            dropped = (
                {*awaited, *turn.run.approvals}
                if not failed
                else set(awaited if transcript.turn_id != earlier else ())
            )
            dropped -= {each.id for each in _approvals_in(transcript.result)}
            withdrawn = self.oversight.approvals.withdraw(dropped) if dropped else None
        if withdrawn is not None:
            await withdrawn
        return result

    async def _awaited_by(self, team: str, session: str) -> list[str]:
        # A session shows as running also while a resume finds that nothing is decided.
        if (await self.sessions.describe(team, session)).status not in ("paused", "running"):
            return []
        stored = await self.sessions.read(team, session)
        return [each.id for each in _approvals_in(Transcript(stored=stored.chunks).result)]

    def _turn(self, agent: Agent, caller: RunRequest, **fields: Any) -> Turn:
        state = {name: fields.pop(name) for name in TurnState.__struct_fields__ if name in fields}
        return Turn.of(
            caller.identity,
            request_id=caller.request_id,
            sink=caller.sink or Sink(),
            stream=caller.sink is not None,
            agent=agent.name,
            model=agent.model,
            settings=dict(agent.settings),
            run=TurnState(
                depth_left=agent.max_depth,
                began_at=self.clock.now(),
                host=self,
                call_model=self.compile(agent).model,
                **state,
            ),
            **fields,
        )


async def _raise_not_run(call: ToolCall) -> None:
    assert call.run.not_run is not None
    raise call.run.not_run


def _approvals_in(result: TurnResult | None) -> list[Pending]:
    return [each for each in result.pending if each.kind == "approval"] if result else []


def _input_of(transcript: Transcript) -> dict[str, Any]:
    """A turn's fields, to take it up again. An input that is held is known by having no tool."""
    for pending in _approvals_in(transcript.result):
        if not pending.tool and "input" in pending.arguments:
            return {"input": pending.arguments["input"], "held_input": pending.id}
    return {"input": transcript.messages[transcript.turn_start].text, "begun": True}


def _by_id(answers: Mapping[str, str] | str, transcript: Transcript) -> dict[str, str]:
    """Answers that the turn has had already are left aside, so that a resume can be sent twice."""
    last = transcript.result
    asked = [each.id for each in last.pending if each.kind == "question"] if last else []
    if isinstance(answers, str):
        if answers and len(asked) > 1:
            raise invalid(f"{len(asked)} questions are pending: give `answers` by their ids.")
        return dict.fromkeys(asked if answers else (), answers)
    if any(name.startswith("apr_") for name in answers):
        raise invalid("An approval is not the caller's to answer: an approver decides it, with an admin key.")
    if last is None or last.status == "failed":
        return dict(answers)
    if asked and not all(name.startswith(f"{transcript.turn_id}-") for name in answers):
        raise invalid(f"An answer is to no pending question. Those are: {', '.join(asked)}.")
    return {name: answers[name] for name in asked if name in answers}
