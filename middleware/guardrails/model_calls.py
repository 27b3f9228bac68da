"""A guardrail around a model call.

A hosted turn's input and tool results are checked as they enter it, where they can wait for a person, and
its tool calls as they run. So of a hosted call, this checks only the rest of the request, and the reply.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from middleware.context import ModelCall, Turn
from middleware.errors import invalid
from middleware.guardrails.json_text import RepeatedName
from middleware.guardrails.review import Ruling
from middleware.guardrails.scanner import OFF_THE_LOOP_ABOVE, Scanner
from middleware.guardrails.stream_guards import Buffer, Observer, StreamGuard, Window
from middleware.guardrails.text_locator import TextLocator, Walk, texts_in, to_bytes, with_edits
from middleware.guardrails.verdict import CheckFailed, Subject, edited
from middleware.layer import Next
from middleware.messages import Text, ToolResult
from middleware.reply import Answer, Reply
from middleware.request import Request

if TYPE_CHECKING:
    from middleware.guardrails.guardrail import Guardrail

NO_PAUSE = "only a hosted agent's own turn, in a session, can pause for it"
_PLAIN = TextLocator()
_GUARDS: dict[str, type[StreamGuard]] = {"buffer": Buffer, "window": Window, "observe": Observer}


async def around_model_call(guardrail: "Guardrail", ctx: ModelCall, next: Next) -> Any:
    text_locator, points = ctx.text_locator() or _PLAIN, guardrail.points
    if ctx.judging and not isinstance(guardrail.reviewer.check, Scanner):
        return await next(ctx)
    if "input" in points or ("tool_result" in points and ctx.turn is None):
        await _check_request(guardrail, ctx, text_locator)
    if ctx.judging or not ("output" in points or ("tool_call" in points and ctx.turn is None)):
        return await next(ctx)

    point = "output" if "output" in points else "tool_call"
    covers, on_hold = partial(guardrail.covers, point), partial(_hold_reply, guardrail, ctx, point)
    guard = _GUARDS[guardrail.stream](ctx, text_locator, guardrail.reviewer, point, covers)
    if isinstance(guard, Window):
        guard.size = guardrail.window
    outer, ctx.once_vetted = ctx.once_vetted, []
    ctx.sink, waiting = guard, ctx.once_vetted
    try:
        try:
            result = checked = await next(ctx)
        finally:
            ctx.sink, ctx.once_vetted = guard.inner, outer
        if guard.used:
            await guard.finish(on_hold)
        if isinstance(result, Answer):
            checked = await _check_answer(guardrail, ctx, point, result, on_hold)
        elif isinstance(result, Reply) and result.body:
            body = await _check_body(guardrail, ctx, point, result.body, text_locator.reply, covers, on_hold)
            checked = result if body is None else replace(result, body=body)
    finally:
        guard.stop()
    if guard.clean and checked is result and ctx.reusable:
        if outer is not None:
            outer += waiting
        for work in waiting if outer is None else ():
            await work()
    return checked


async def _check_request(guardrail: "Guardrail", ctx: ModelCall, text_locator: TextLocator) -> None:
    point = "input" if "input" in guardrail.points else "tool_result"
    entered = _checked_on_entry(ctx.turn) if ctx.turn is not None else None

    def covers(subject: Subject) -> bool:
        # A provider signs its reasoning, and refuses it changed. It wrote that text, so it learns nothing.
        kept = subject.kind == "reasoning" and guardrail.reviewer.action == "redact"
        return guardrail.covers(point, subject) and not kept and not (entered and entered(subject))

    def on_hold(ruling: Ruling, subjects: Sequence[Subject]) -> None:
        raise guardrail.reviewer.block_for_want_of_a_pause(ctx, point, ruling, NO_PAUSE)

    if body := await _check_body(
        guardrail, ctx, point, ctx.request.body, text_locator.request, covers, on_hold
    ):
        ctx.request = Request(body)


async def _check_body(
    guardrail: "Guardrail",
    ctx: ModelCall,
    point: str,
    body: bytes,
    walk: Walk,
    covers: Callable[[Subject], bool],
    on_hold: Callable[[Ruling, Sequence[Subject]], None],
) -> bytes | None:
    """The body, if it was rewritten."""
    reviewer = guardrail.reviewer

    def read() -> list[Subject]:
        return [] if reviewer.check.clears(body) else texts_in(body.decode(errors="replace"), walk).subjects

    try:
        found = await asyncio.to_thread(read) if len(body) > OFF_THE_LOOP_ABOVE else read()
        places = [place for place, subject in enumerate(found) if covers(subject)]
        ruling = await reviewer.review(ctx, point, subjects := [found[place] for place in places])
        if ruling.held:
            on_hold(ruling, subjects)
        if not ruling.edits:
            return None
        edits = {places[place]: edits for place, edits in ruling.edits.items()}
        return to_bytes(await asyncio.to_thread(with_edits, body.decode(errors="replace"), walk, edits))
    except CheckFailed as failure:
        raise reviewer.block(ctx, point, str(failure)) from None
    except (ValueError, RecursionError) as error:
        cause = "repeats a field" if isinstance(error, RepeatedName) else "is too deep or odd as JSON"
        if body is ctx.request.body:
            raise invalid(f"The request body {cause}, so a guardrail can't check it.") from None
        raise reviewer.block(ctx, point, f"it {cause}, and can't be checked") from None


async def _check_answer(
    guardrail: "Guardrail",
    ctx: ModelCall,
    point: str,
    answer: Answer,
    on_hold: Callable[[Ruling, Sequence[Subject]], None],
) -> Answer:
    subjects = [each for each in [Subject(answer.text, "assistant")] if guardrail.covers(point, each)]
    if (ruling := await guardrail.reviewer.review(ctx, point, subjects)).held:
        on_hold(ruling, subjects)
    return Answer(edited(answer.text, ruling.edits[0])) if ruling.edits else answer


def _hold_reply(
    guardrail: "Guardrail", ctx: ModelCall, point: str, ruling: Ruling, subjects: Sequence[Subject]
) -> None:
    """The reply goes on to its turn, which shows it to nobody until it is approved."""
    turn, reviewer, ctx.reusable = ctx.turn, guardrail.reviewer, False
    if turn is not None and turn.run.recap and turn.parent is not None and turn.parent.can_pause:
        return  # a session's summary, which only the model reads, of texts that were approved
    if turn is None or not turn.can_pause:
        raise reviewer.block_for_want_of_a_pause(ctx, point, ruling, NO_PAUSE)
    held = [(subjects[finding.place], Ruling({}, [finding])) for finding in ruling.held]
    if "tool_call" in guardrail.points and all(subject.kind == "tool_call" for subject, _ in held):
        # Each waits as a call, or it would be approved twice.
        turn.run.held_calls += tuple(
            (subject.tool, subject.arguments, reviewer.request_for_approval("tool_call", alone))
            for subject, alone in held
        )
    else:
        turn.run.held = reviewer.request_for_approval(point, ruling)


def _checked_on_entry(turn: Turn) -> Callable[[Subject], bool]:
    first = _end_of_clients_history(turn.parent if turn.run.recap and turn.parent else turn)
    if turn.run.recap and not first:
        return lambda subject: subject.role == "user"
    texts = set()
    for message in turn.run.transcript.messages[first:] if first else turn.run.view:
        texts.add(message.text)
        for part in message.parts:
            if isinstance(part, Text):
                texts.add(part.text)
            elif isinstance(part, ToolResult):
                texts.update((part.content, part.marked))
    return lambda subject: subject.text in texts or (subject.role == "assistant" and not first)


def _end_of_clients_history(turn: Turn) -> int:
    return 0 if turn.can_pause else turn.run.transcript.turn_start
