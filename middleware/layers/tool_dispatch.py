import asyncio
import logging
from typing import Any

import msgspec
from msgspec.structs import replace

from middleware.context import Step, ToolCall, Turn
from middleware.errors import DeadlineMissed, Failure, UpstreamError
from middleware.events import Pending, StepEvent, ToolCallEvent, ToolResultEvent, UsageEvent
from middleware.layer import Layer, Next
from middleware.messages import Message, ToolResult, ToolUse, plain
from middleware.reply import Answer
from middleware.store.sessions import SessionLost
from middleware.tools import NotRun, Pause, Unanswered
from middleware.transcript import Finished, Said, Started
from middleware.units import parse_positive_count

_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect. Check before calling it again."
_MAX_ERROR = 2_000

log = logging.getLogger("scallion.agents")


class ToolDispatch(Layer):
    """One step: asks its inside for the model's reply, then runs that reply's calls at once."""

    name = "tool_dispatch"

    def __init__(self, tool_chain: Next, max_parallel: int) -> None:
        self._tool_chain = tool_chain
        self._max_parallel = parse_positive_count(max_parallel)

    async def __call__(self, ctx: Turn, next: Next) -> Step:
        transcript = ctx.transcript
        if not ctx.replaying or (reply := transcript.last_reply()) is None:
            await transcript.flush()
            ctx.emit(StepEvent(ctx.step, ctx.session))
            reply = _with_distinct_ids(await next(ctx), f"{transcript.turn_id[:8]}_{ctx.step}")
            transcript.add(Said(reply, ctx.spent, ctx.context_tokens))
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
        call = ToolCall(
            team=ctx.team,
            key=ctx.key,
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
            idempotency_key=f"{ctx.transcript.turn_id}-{ctx.step}-{place}",
        )
        try:
            if use.id in ctx.transcript.started:
                raise Failure(f"The gateway stopped while this call ran. {_UNKNOWN}", code="", status=500)
            if _was_cut_off(ctx, use):
                arguments = None
            if tool is None or arguments is None:
                ctx.host.count_unrun(call)
                raise (
                    _no_such_tool(call)
                    if tool is None
                    else NotRun("Not run: the arguments were cut off, or are not a JSON object.")
                )
            text, is_error = _as_text(await self._tool_chain(call)), False
        except Pause as pause:
            return Pending(call.idempotency_key, pause.kind, use.name, call.arguments)
        except SessionLost:
            raise
        except Exception as error:
            text, is_error = ctx.host.scrub(_describe(call, error)), True
        limit = tool.max_output if tool else _MAX_ERROR
        if len(text) > limit:
            text = f"{text[:limit]}\n[Cut: these are the first {limit:,} of {len(text):,} characters.]"
        _finish(ctx, use, plain(text), is_error)
        ctx.transcript.flush_soon()
        return None


async def run_tool(call: ToolCall) -> Any:
    """The centre of a tool call's onion."""
    turn = call.turn
    assert turn is not None
    if (tool := turn.tools.get(call.tool)) is None:
        raise _no_such_tool(call)
    try:
        tool.check(call.arguments)
    except (ValueError, RecursionError) as error:
        raise NotRun(f"Not run: the arguments don't fit the schema. {str(error)[:_MAX_ERROR]}") from None
    call.idempotent = tool.idempotent  # a layer may have named another tool
    async with tool.slots:
        if not tool.idempotent:
            turn.transcript.add(Started(call.id))
        await turn.transcript.flush()
        task = asyncio.current_task()
        assert task is not None
        cancelling = task.cancelling()
        try:
            async with asyncio.timeout(None) as deadline:
                timer = turn.host.clock.call_later(tool.timeout, lambda: deadline.reschedule(0))
                try:
                    result = await tool.run(call)
                finally:
                    timer.cancel()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if task.cancelling() > cancelling:
                raise asyncio.CancelledError(*error.args[:1]) from None
            if isinstance(error, Failure | Pause) and not deadline.expired():
                raise
            if deadline.expired():
                raise DeadlineMissed(f"The tool `{tool.name}` timed out after {tool.timeout:g} s.") from None
            log.warning("%s: the tool `%s` failed", call.request_id, tool.name, exc_info=error)
            cause = turn.host.scrub(f"{type(error).__name__}: {error}")[:_MAX_ERROR]
            kind = Unanswered if isinstance(error, TimeoutError) else UpstreamError
            raise kind(f"The tool `{tool.name}` failed with {cause.removesuffix(': ')}") from None
    if task.cancelling() > cancelling:  # the tool caught its cancellation, and the turn must still end
        raise asyncio.CancelledError
    return result


def close_open_calls(ctx: Turn, why: str, announce: bool = True) -> None:
    """No provider takes a call without its result."""
    transcript = ctx.transcript
    for use in list(transcript.open_calls.values()):
        if use.id in transcript.started:
            text = f"This call had begun when {why}. {_UNKNOWN}"
        else:
            text = f"This call has no result, because {why} first."
        _finish(ctx, use, text, is_error=True, announce=announce)


def _finish(ctx: Turn, use: ToolUse, text: str, is_error: bool, announce: bool = True) -> None:
    ctx.transcript.add(Finished(ToolResult(use.id, text, is_error), ctx.spent))
    if announce and ctx.stream:
        ctx.emit(ToolResultEvent(use.id, use.name, text, is_error))


def _was_cut_off(ctx: Turn, use: ToolUse) -> bool:
    """What there is of its arguments may be valid, and not what the model meant."""
    reply = ctx.transcript.last_reply()
    assert reply is not None
    return reply.finish == "refusal" or (reply.finish == "max_tokens" and reply.parts[-1] is use)


def _no_such_tool(call: ToolCall) -> NotRun:
    names = ", ".join(call.turn.tools) if call.turn else ""
    return NotRun(f"Not run: there is no tool `{call.tool[:100]}`. The tools are: {names or 'none'}.")


def _describe(call: ToolCall, error: Exception) -> str:
    if not isinstance(error, Failure):
        log.error("%s: a layer around the tool `%s` failed", call.request_id, call.tool, exc_info=error)
    message = error.message if isinstance(error, Failure) else "The gateway failed while handling this call."
    began = call.turn is not None and call.id in call.turn.transcript.started
    unsure = isinstance(error, DeadlineMissed | Unanswered) or not isinstance(error, Failure)
    return f"{message} {_UNKNOWN}" if began and unsure else message


def _as_text(result: Any) -> str:
    if isinstance(result, str | Answer):
        return result if isinstance(result, str) else result.text
    try:
        return (
            result.decode()
            if isinstance(result, bytes)
            else msgspec.json.encode(result, enc_hook=_plain).decode()
        )
    except (TypeError, ValueError, OverflowError, RecursionError):
        return repr(result)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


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
