import asyncio

from msgspec.structs import replace

from middleware.agents.layers.tool_run import UNKNOWN, describe_failure, for_its_reader, no_such_tool
from middleware.context import Step, ToolCall, ToolCallState, Turn
from middleware.errors import Failure
from middleware.events import Pending, StepEvent, ToolCallEvent, ToolResultEvent, UsageEvent
from middleware.layer import Layer, Next
from middleware.messages import Message, ToolResult, ToolUse
from middleware.store.sessions import SessionLost
from middleware.tools import NotRun, Pause, text_of_result
from middleware.transcript import Finished, Said
from middleware.units import parse_positive_count


class ToolDispatch(Layer):
    """One step: asks its inside for the model's reply, then runs that reply's calls at once."""

    name = "tool_dispatch"

    def __init__(self, tool_chain: Next, max_parallel: int) -> None:
        self._tool_chain = tool_chain
        self._max_parallel = parse_positive_count(max_parallel)

    async def __call__(self, ctx: Turn, next: Next) -> Step:
        transcript = ctx.run.transcript
        if not ctx.run.replaying or (reply := transcript.last_reply()) is None:
            await transcript.flush()
            ctx.emit(StepEvent(ctx.step, ctx.session))
            reply = _with_distinct_ids(await next(ctx), f"{transcript.turn_id[:8]}_{ctx.step}")
            transcript.add(Said(reply, ctx.spent, ctx.run.context_tokens))
            if ctx.stream:
                ctx.emit(UsageEvent(ctx.spent))
                for use in reply.calls:
                    arguments = use.parsed()
                    ctx.emit(
                        ToolCallEvent(use.id, use.name, use.arguments if arguments is None else arguments)
                    )
        calls = reply.calls
        waiting = iter([(place, use) for place, use in enumerate(calls) if use.id in transcript.open_calls])
        pending: dict[int, Pending] = {}

        async def lane() -> None:
            for place, use in waiting:
                if (paused := await self._answer(ctx, use, place)) is not None:
                    pending[place] = paused

        if (lanes := min(len(transcript.open_calls), self._max_parallel)) == 1:
            await lane()
        elif lanes:
            for outcome in await asyncio.gather(*(lane() for _ in range(lanes)), return_exceptions=True):
                if outcome is not None:
                    raise outcome
        final = not calls and reply.finish != "unfinished"
        return Step(reply, transcript.results(), tuple(pending[at] for at in sorted(pending)), final)

    async def _answer(self, ctx: Turn, use: ToolUse, place: int) -> Pending | None:
        tool, arguments = ctx.tools.get(use.name), use.parsed()
        call_key = f"{ctx.run.transcript.turn_id}-{ctx.step}-{place}"
        call = ToolCall.of(
            ctx.identity,
            session=ctx.session,
            model=ctx.model,
            request_id=ctx.request_id,
            agent=ctx.agent,
            user=ctx.user,
            turn=ctx,
            id=use.id,
            tool=use.name,
            arguments=arguments or {},
            idempotent=tool is not None and tool.idempotent,
            cacheable=tool is not None and tool.cacheable,
            idempotency_key=call_key,
            run=ToolCallState(
                host=ctx.run.host,
                tools=ctx.tools,
                approval_key=call_key,
                held=_why_held(ctx, use) if ctx.run.held_calls else "",
            ),
        )
        try:
            if ctx.run.resumed and ctx.run.replaying:
                await ctx.run.host.recall_approvals(call)
            if use.id in ctx.run.transcript.started and "tool_result" not in call.run.awaited:
                raise Failure(f"The gateway stopped while this call ran. {UNKNOWN}", code="", status=500)
            if _was_cut_off(ctx, use):
                arguments = None
            if tool is None or arguments is None:
                not_run = NotRun("Not run: the arguments were cut off, or are not a JSON object.")
                if tool is None:
                    not_run = no_such_tool(call)
                await ctx.run.host.observe_unrun(call, not_run)
                raise not_run
            text, is_error = text_of_result(await self._tool_chain(call)), False
        except Pause as pause:
            return pause.pending
        except SessionLost:
            raise
        except Exception as error:
            text, is_error = describe_failure(call, error), True
        _finish(ctx, use, for_its_reader(call, tool, text), is_error)
        ctx.run.transcript.flush_soon()
        return None


def close_open_calls(ctx: Turn, why: str, announce: bool = True) -> None:
    """No provider takes a call without its result."""
    transcript = ctx.run.transcript
    for use in list(transcript.open_calls.values()):
        if use.id in transcript.started:
            text = f"This call had begun when {why}. {UNKNOWN}"
        else:
            text = f"This call has no result, because {why} first."
        _finish(ctx, use, text, is_error=True, announce=announce)


def _finish(ctx: Turn, use: ToolUse, text: str, is_error: bool, announce: bool = True) -> None:
    ctx.run.transcript.add(Finished(ToolResult(use.id, text, is_error), ctx.spent))
    if announce and ctx.stream:
        ctx.emit(ToolResultEvent(use.id, use.name, text, is_error))


def _why_held(ctx: Turn, use: ToolUse) -> str:
    """If a layer has changed the call that was held beyond recognition, all of them are."""
    reply = ctx.run.transcript.last_reply()
    assert reply is not None
    made = [(each.name, each.parsed()) for each in reply.calls]
    reasons = (
        reason
        for tool, arguments, reason in ctx.run.held_calls
        if (tool, arguments) == (use.name, use.parsed()) or (tool, arguments) not in made
    )
    return next(reasons, "")


def _was_cut_off(ctx: Turn, use: ToolUse) -> bool:
    """What there is of its arguments may be valid, and not what the model meant."""
    reply = ctx.run.transcript.last_reply()
    assert reply is not None
    return reply.finish == "refusal" or (reply.finish == "max_tokens" and reply.parts[-1] is use)


def _with_distinct_ids(reply: Message, stem: str) -> Message:
    """Some servers leave a call's id out, or give all the same one."""
    ids = [use.id for use in reply.calls]
    if len(set(ids) - {""}) == len(ids):
        return reply
    parts = (
        replace(part, id=f"call_{stem}_{place}") if isinstance(part, ToolUse) else part
        for place, part in enumerate(reply.parts)
    )
    return replace(reply, parts=tuple(parts))
