"""A guardrail around a model call: it checks the request, and then the reply, streamed or not.

A hosted turn's input and tool results are checked as they enter it, where they can wait for a person, and
its tool calls as they run. So of a hosted call, this checks only the rest of the request, and the reply.

A cache inside the guardrail stores a reply only once that has passed unchanged.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from middleware.context import ModelCall, Turn
from middleware.context.turn import HeldCall
from middleware.errors import invalid
from middleware.guardrails.json_text import RepeatedName
from middleware.guardrails.review import Reviewer, Ruling
from middleware.guardrails.scanner import OFF_THE_LOOP_ABOVE, Scanner
from middleware.guardrails.stream_guards import BufferGuard, ObserveGuard, OnHold, StreamGuard, WindowGuard
from middleware.guardrails.text_locator import TextLocator, Walk, texts_in, to_bytes, with_edits
from middleware.guardrails.verdict import Check, CheckFailed, Subject, edited
from middleware.layer import Next
from middleware.messages import Message, Text, ToolResult
from middleware.reply import Answer, Reply
from middleware.request import Request

_DEFAULT_LOCATOR = TextLocator()

_SubjectFilter = Callable[[Subject], bool]


class StreamOptions(NamedTuple):
    """A guardrail's `stream` and `window`."""

    mode: str
    window: int


async def around_model_call(reviewer: Reviewer, options: StreamOptions, ctx: ModelCall, next: Next) -> Any:
    """Make the call with its request and its reply checked. Raises `Blocked`."""
    locator = ctx.text_locator() or _DEFAULT_LOCATOR
    # A judge's own call is only scanned, and only on its way out: judging it in turn would never end.
    if ctx.judging and not isinstance(reviewer.check, Scanner):
        return await next(ctx)
    request_point = _point_for(reviewer, ctx, whole="input", tool_part="tool_result")
    if request_point is not None:
        await _check_request(reviewer, ctx, request_point, locator)
    reply_point = _point_for(reviewer, ctx, whole="output", tool_part="tool_call")
    if reply_point is None or ctx.judging:
        return await next(ctx)

    guard = _stream_guard(reviewer, options, ctx, reply_point, locator)
    on_hold = partial(_hold_reply, reviewer, ctx, reply_point)
    outer_deferred = ctx.once_vetted
    ctx.once_vetted = []
    deferred = ctx.once_vetted
    ctx.sink = guard
    try:
        try:
            result = await next(ctx)
        finally:
            ctx.sink = guard.inner
            ctx.once_vetted = outer_deferred
        if guard.used:
            await guard.finish(on_hold)
        checked = await _check_result(reviewer, ctx, reply_point, result, locator, on_hold)
    finally:
        guard.stop()

    if guard.clean and checked is result and ctx.reusable:
        if outer_deferred is not None:
            outer_deferred.extend(deferred)  # another guardrail has yet to see the reply
        else:
            for work in deferred:
                await work()
    return checked


def _point_for(reviewer: Reviewer, ctx: ModelCall, *, whole: str, tool_part: str) -> str | None:
    """The point at which a request or a reply is checked: as a whole, for its tool part alone, or not."""
    if whole in reviewer.points:
        return whole
    if tool_part in reviewer.points and ctx.turn is None:
        return tool_part
    return None


def _stream_guard(
    reviewer: Reviewer, options: StreamOptions, ctx: ModelCall, point: str, locator: TextLocator
) -> StreamGuard:
    if options.mode == "window":
        return WindowGuard(reviewer, ctx, point, locator, window=options.window)
    if options.mode == "observe":
        return ObserveGuard(reviewer, ctx, point, locator)
    return BufferGuard(reviewer, ctx, point, locator)


async def _check_request(reviewer: Reviewer, ctx: ModelCall, point: str, locator: TextLocator) -> None:
    """Check the request, and replace it if it is rewritten."""
    was_checked = None if ctx.turn is None else _checked_on_entry(ctx.turn)

    def covers(subject: Subject) -> bool:
        # A provider signs its reasoning, and refuses it changed. It wrote that text, so it learns nothing.
        if subject.kind == "reasoning" and reviewer.action == "redact":
            return False
        if not reviewer.covers(point, subject):
            return False
        return was_checked is None or not was_checked(subject)

    def on_hold(ruling: Ruling, subjects: Sequence[Subject]) -> None:
        raise reviewer.block_unapproved(ctx, point, ruling)

    body = await _check_body(
        reviewer, ctx, point, ctx.request.body, walk=locator.request, covers=covers, on_hold=on_hold
    )
    if body is not None:
        ctx.request = Request(body)


async def _check_result(
    reviewer: Reviewer, ctx: ModelCall, point: str, result: Any, locator: TextLocator, on_hold: OnHold
) -> Any:
    """Check what the inner layers returned. Returns that very object, unless it is rewritten."""
    if isinstance(result, Answer):
        subject = Subject(result.text, role="assistant")
        if not reviewer.covers(point, subject):
            return result
        ruling = await reviewer.review(ctx, point, [subject])
        if ruling.held:
            on_hold(ruling, [subject])
        if ruling.edits:
            return Answer(edited(result.text, ruling.edits[0]))
    elif isinstance(result, Reply) and result.body:
        covers = partial(reviewer.covers, point)
        body = await _check_body(
            reviewer, ctx, point, result.body, walk=locator.reply, covers=covers, on_hold=on_hold
        )
        if body is not None:
            return replace(result, body=body)
    return result


async def _check_body(
    reviewer: Reviewer,
    ctx: ModelCall,
    point: str,
    body: bytes,
    *,
    walk: Walk,
    covers: _SubjectFilter,
    on_hold: OnHold,
) -> bytes | None:
    """Check the covered texts of a request's or a reply's body. Returns a new body if it is rewritten."""
    try:
        if len(body) > OFF_THE_LOOP_ABOVE:
            found = await asyncio.to_thread(_subjects_in, body, walk, reviewer.check)
        else:
            found = _subjects_in(body, walk, reviewer.check)
        covered_indexes = [index for index, subject in enumerate(found) if covers(subject)]
        subjects = [found[index] for index in covered_indexes]
        ruling = await reviewer.review(ctx, point, subjects)
        if ruling.held:
            on_hold(ruling, subjects)
        if not ruling.edits:
            return None
        edits = {covered_indexes[index]: text_edits for index, text_edits in ruling.edits.items()}
        document = await asyncio.to_thread(with_edits, body.decode(errors="replace"), walk, edits)
        return to_bytes(document)
    except CheckFailed as failure:
        raise reviewer.block(ctx, point, str(failure)) from None
    except (ValueError, RecursionError) as error:
        cause = "repeats a field" if isinstance(error, RepeatedName) else "is too deep or odd as JSON"
        if body is ctx.request.body:
            raise invalid(f"The request body {cause}, so a guardrail can't check it.") from None
        raise reviewer.block(ctx, point, f"it {cause}, and can't be checked") from None


def _subjects_in(body: bytes, walk: Walk, check: Check) -> list[Subject]:
    """The texts of a body, or none if the check can clear it without parsing it."""
    if check.clears(body):
        return []
    return texts_in(body.decode(errors="replace"), walk).subjects


def _hold_reply(
    reviewer: Reviewer, ctx: ModelCall, point: str, ruling: Ruling, subjects: Sequence[Subject]
) -> None:
    """Mark a reply as needing approval, or block it if its call can't pause.

    The reply goes on to its turn, which shows it to nobody until it is approved.
    """
    ctx.reusable = False
    turn = ctx.turn
    if turn is not None and turn.run.recap and turn.parent is not None and turn.parent.can_pause:
        return  # it is a session's summary, which only the model reads, of texts that were approved
    if turn is None or not turn.can_pause:
        raise reviewer.block_unapproved(ctx, point, ruling)
    only_calls = all(subjects[finding.subject_index].kind == "tool_call" for finding in ruling.held)
    if not only_calls or "tool_call" not in reviewer.points:
        turn.run.held_reason = reviewer.approval_reason(point, ruling.held[0])
        return
    # Each waits as a tool call, or it would be approved twice: here, and again when it runs.
    for finding in ruling.held:
        subject = subjects[finding.subject_index]
        held_call = HeldCall(subject.tool, subject.arguments, reviewer.approval_reason("tool_call", finding))
        turn.run.held_calls += (held_call,)


def _checked_on_entry(turn: Turn) -> _SubjectFilter:
    """Return a test for whether a text of the turn's request was checked when it entered the turn."""
    owner = turn
    if turn.run.recap and turn.parent is not None:
        owner = turn.parent
    # A turn with no session begins with the history that its client brought, which nothing has checked.
    history_length = 0 if owner.can_pause else owner.run.transcript.turn_start
    if history_length:
        entered = _texts_of(turn.run.transcript.messages[history_length:])
        return lambda subject: subject.text in entered
    if turn.run.recap:
        return lambda subject: subject.role == "user"  # that message retells the checked transcript
    shown = _texts_of(turn.run.view)
    return lambda subject: subject.text in shown or subject.role == "assistant"


def _texts_of(messages: Sequence[Message]) -> set[str]:
    """Each form in which the text of these messages may stand in a request."""
    texts = set()
    for message in messages:
        texts.add(message.text)
        for part in message.parts:
            if isinstance(part, Text):
                texts.add(part.text)
            elif isinstance(part, ToolResult):
                texts.add(part.content)
                texts.add(part.marked)
    return texts
