import asyncio
import logging
from typing import Any

import msgspec
from msgspec.structs import replace

from middleware.agents.layers.tool_dispatch import close_open_calls
from middleware.agents.layers.tool_loop import begin
from middleware.context import Turn
from middleware.errors import Failure
from middleware.events import TurnError, TurnResult
from middleware.layer import Layer, Next
from middleware.messages import Message, Text, plain
from middleware.reply import Answer
from middleware.transcript import Ended, Said

log = logging.getLogger("scallion.agents")


class Conclusion(Layer):
    """Ends a turn with exactly one result, whatever happened, and stores that before anyone hears it."""

    name = "conclusion"

    async def __call__(self, ctx: Turn, next: Next) -> TurnResult:
        task = ctx.run.task = asyncio.current_task()
        assert task is not None
        cancelling = task.cancelling()
        try:
            if ctx.run.cancel_asked:
                task.cancel()
                await asyncio.sleep(0)
            result = _as_result(ctx, await next(ctx))
        except asyncio.CancelledError:
            result = (
                ctx.result("cancelled", "cancelled")
                if ctx.run.failure is None
                else _failed(ctx, ctx.run.failure)
            )
            if not ctx.run.cancel_asked or task.cancelling() > cancelling + 1:  # the caller has left
                _record(ctx, result)
                ctx.emit(result)
                raise
        except Exception as error:
            result = _failed(ctx, error)
        finally:
            ctx.run.task = None
            if ctx.run.cancel_asked:
                task.uncancel()
        _record(ctx, result)
        await ctx.run.transcript.flush()
        ctx.emit(result)
        return result


def _as_result(ctx: Turn, returned: Any) -> TurnResult:
    if isinstance(returned, TurnResult):
        result = replace(returned, usage=ctx.spent, output=plain(returned.output))
        # A layer may have put anything in it, and a log with an entry that can't be read is lost whole.
        return msgspec.json.decode(msgspec.json.encode(result), type=TurnResult)
    if not isinstance(returned, Answer | str):
        raise TypeError(f"a turn's layers returned {type(returned).__name__}: does each return its result?")
    text = plain(returned if isinstance(returned, str) else returned.text)
    if not ctx.run.begun:  # a layer answered in place of the model
        begin(ctx)
        ctx.run.transcript.add(Said(Message("assistant", (Text(text),)), ctx.spent))
    return replace(ctx.result("completed", "end_turn"), output=text)


def _failed(ctx: Turn, error: Exception) -> TurnResult:
    if not isinstance(error, Failure):
        log.error("%s: a turn of `%s` failed", ctx.request_id, ctx.agent, exc_info=error)
        message = f"The turn failed; the gateway's log has the cause, under {ctx.request_id}."
        error = Failure(message, code="internal_error", status=500)
    ctx.run.failure = error.with_traceback(None)
    code = plain(str(error.code))
    result = ctx.result("blocked" if code == "guardrail_blocked" else "failed", code)
    limit, wait = getattr(error, "limit", None), error.retry_after
    wait = float(wait) if isinstance(wait, int | float) else None
    return replace(
        result, error=TurnError(code, plain(str(error.message)), plain(str(limit)) if limit else None, wait)
    )


def _record(ctx: Turn, result: TurnResult) -> None:
    """A turn that was refused before it began leaves the session as it was, but for making a new one."""
    transcript, ctx.run.outcome = ctx.run.transcript, result
    resumable = ctx.can_pause and result.status in ("paused", "failed")
    if ctx.run.begun and not resumable:
        close_open_calls(ctx, f"the turn was {'ended' if result.status == 'failed' else result.status}")
    if ctx.run.held_input:  # after a failure, it is still held
        stored = ctx.run.begun or result.status != "failed"
    else:
        stored = ctx.run.begun or result.status == "paused" or not transcript.messages
    if stored:
        transcript.add(Ended(result))
    if transcript.log is not None:
        transcript.log.close(result.status if stored else "")
