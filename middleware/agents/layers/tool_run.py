"""Runs one tool, for a turn or for a caller outside, and puts what came of it into words."""

import asyncio
import logging
from typing import Any

from middleware.context import ToolCall
from middleware.errors import DeadlineMissed, Failure, UpstreamError
from middleware.messages import plain
from middleware.tools import NotRun, Pause, Tool, Unanswered
from middleware.transcript import Started

UNKNOWN = "Its outcome is unknown: it may or may not have taken effect. Check before calling it again."
MAX_SHOWN_NAME = 100
_MAX_ERROR = 2_000

log = logging.getLogger("scallion.agents")


def fitting_tool(call: ToolCall) -> Tool:
    if (tool := call.run.tools.get(call.tool)) is None:
        raise no_such_tool(call)
    try:
        tool.check(call.arguments)
    except (ValueError, RecursionError) as error:
        raise NotRun(f"Not run: the arguments don't fit the schema. {str(error)[:_MAX_ERROR]}") from None
    return tool


async def run_tool(call: ToolCall) -> Any:
    tool, turn = fitting_tool(call), call.turn
    call.idempotent = tool.idempotent  # a layer may have named another tool
    async with tool.slots:
        call.run.began |= not tool.idempotent
        if turn is not None:
            if not tool.idempotent:
                turn.run.transcript.add(Started(call.id))
            await turn.run.transcript.flush()
        task = asyncio.current_task()
        assert task is not None
        cancelling = task.cancelling()
        try:
            async with asyncio.timeout(None) as deadline:
                timer = call.run.host.clock.call_later(tool.timeout, lambda: deadline.reschedule(0))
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
            cause = call.run.host.scrub(f"{type(error).__name__}: {error}")[:_MAX_ERROR]
            kind = Unanswered if isinstance(error, TimeoutError) else UpstreamError
            raise kind(f"The tool `{tool.name}` failed with {cause.removesuffix(': ')}") from None
    if task.cancelling() > cancelling:  # the tool caught its cancellation, and the turn must still end
        raise asyncio.CancelledError
    return result


def no_such_tool(call: ToolCall) -> NotRun:
    return NotRun(
        f"Not run: there is no tool `{call.tool[:MAX_SHOWN_NAME]}`. "
        f"The tools are: {', '.join(call.run.tools) or 'none'}."
    )


def describe_failure(call: ToolCall, error: Exception) -> str:
    if not isinstance(error, Failure):
        log.error("%s: a layer around the tool `%s` failed", call.request_id, call.tool, exc_info=error)
    message = error.message if isinstance(error, Failure) else "The gateway failed while handling this call."
    unsure = isinstance(error, DeadlineMissed | Unanswered) or not isinstance(error, Failure)
    return str(call.run.host.scrub(f"{message} {UNKNOWN}" if call.run.began and unsure else message))


def for_its_reader(call: ToolCall, tool: Tool | None, text: str) -> str:
    limit = tool.max_output if tool else _MAX_ERROR
    if len(text) > limit:
        text = f"{text[:limit]}\n[Cut: these are the first {limit:,} of {len(text):,} characters.]"
    return plain(f"{text}\n{call.run.note}" if call.run.note else text)
