"""Where a turn's input and a model's reply wait for a person. Neither is in the transcript until approved."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from middleware.agents.layers.tool_dispatch import close_open_calls
from middleware.context import Turn
from middleware.events import Pending, TurnResult
from middleware.governance.approvals import Approval, ApprovalRequest, binding_of
from middleware.governance.oversight import Oversight, needing_the_store
from middleware.guardrails import Guardrail, Subject
from middleware.guardrails.review import Blocked
from middleware.guardrails.tool_calls import check_texts, joined
from middleware.layer import Layer, Next
from middleware.messages import Message, Reasoning, Text, plain
from middleware.reply import Answer
from middleware.tools import Pause


class InputGate(Layer):
    """Checks a turn's input before it is stored, so that a session never holds what was blocked."""

    name = "input_gate"

    def __init__(self, oversight: Oversight, own: Sequence[Guardrail]) -> None:
        self._oversight, self._own = oversight, own

    async def before(self, ctx: Turn) -> TurnResult | None:
        return await self.admit(ctx)

    async def admit(self, ctx: Turn) -> TurnResult | None:
        """Returns a result if the turn must pause."""
        if ctx.run.begun:
            return None
        with needing_the_store():
            if ctx.run.held_input:
                approval = await self._oversight.approvals.get(ctx.run.held_input)
                if approval is None:
                    raise Blocked("This input needed approval, and that has expired.")
                binding, plea = approval.binding, None
            elif request := await self._check(ctx):
                binding, plea = (
                    binding_of("input", ctx.request_id, ctx.session),
                    ApprovalRequest("input", "", {"text": ctx.input}, request),
                )
            else:
                return None
            approval = await self._oversight.approvals.obtain(binding, ctx.session, ctx, plea)
        assert approval is not None
        if approval.status == "pending":
            close_open_calls(ctx, "the user wrote again", announce=False)
            return ctx.result(
                "paused", "approval", (Pending(approval.id, "approval", "", {"input": ctx.input}),)
            )
        ctx.input = _approved_text(approval, "This input")
        if approval.edited:
            await self._check(ctx)
        return None

    async def _check(self, ctx: Turn) -> str:
        request = ""
        for guardrail in self._oversight.guardrails_on(ctx.team, self._own):
            subject = Subject(ctx.input, "user")
            if ctx.input and "input" in guardrail.points and guardrail.covers("input", subject):
                try:
                    (text,), held = await check_texts(guardrail, ctx, "input", [subject], ctx.can_pause)
                except Blocked:
                    await self._oversight.audit.flush()
                    raise
                ctx.input, request = plain(text), joined(request, held)
        return request


class AnsweredInput(Layer):
    """A layer that answers in place of the model keeps the input from its gate, and yet it is stored."""

    name = "answered_input"

    def __init__(self, gate: InputGate) -> None:
        self._gate = gate

    async def after(self, ctx: Turn, result: Any) -> Any:
        return (await self._gate.admit(ctx) or result) if isinstance(result, Answer | str) else result


class ReplyGate(Layer):
    """Just outside the model call. On a resume, the reply that was held stands in for it."""

    name = "reply_gate"

    def __init__(self, oversight: Oversight, own: Sequence[Guardrail]) -> None:
        self._oversight, self._own = oversight, own

    async def __call__(self, ctx: Turn, next: Next) -> Any:
        if (approval := await self._obtain(ctx, None) if ctx.run.resumed else None) is None:
            ctx.run.held, ctx.run.held_calls = "", ()
            reply: Message = await next(ctx)
            if not ctx.run.held:
                return reply
            approval = await self._obtain(
                ctx, ApprovalRequest("output", "", _shown(reply), ctx.run.held, reply)
            )
        assert approval is not None
        if approval.status == "pending":
            raise Pause(Pending(approval.id, "approval", "", {}), "output", approval.reason)
        text, reply = _approved_text(approval, "The reply"), msgspec.convert(approval.held, Message)
        if approval.edited:
            for guardrail in self._oversight.guardrails_on(ctx.team, self._own):
                if "output" in guardrail.points:
                    (text,), _ = await check_texts(
                        guardrail, ctx, "output", [Subject(text, "assistant")], True
                    )
            reply = _with_text(reply, plain(text))
        ctx.run.held_calls = ()  # the approver has seen them
        ctx.emit_whole(reply)
        return reply

    async def _obtain(self, ctx: Turn, plea: ApprovalRequest | None) -> Approval | None:
        taker = ctx.run.transcript.turn_id
        with needing_the_store():
            return await self._oversight.approvals.obtain(
                binding_of("output", taker, ctx.step), taker, ctx, plea
            )


def _shown(reply: Message) -> dict[str, Any]:
    calls = [{"tool": use.name, "arguments": use.parsed() or use.arguments} for use in reply.calls]
    reasoning = "\n\n".join(part.text for part in reply.parts if isinstance(part, Reasoning) and part.text)
    return {
        "text": reply.text,
        **({"reasoning": reasoning} if reasoning else {}),
        **({"calls": calls} if calls else {}),
    }


def _approved_text(approval: Approval, what: str) -> str:
    if approval.status != "approved":
        raise Blocked(approval.refusal(what))
    return str(approval.arguments["text"])


def _with_text(reply: Message, text: str) -> Message:
    first = next(
        (at for at, part in enumerate(reply.parts) if not isinstance(part, Reasoning)), len(reply.parts)
    )
    rest = (part for part in reply.parts[first:] if not isinstance(part, Text))
    return replace(reply, parts=(*reply.parts[:first], Text(text), *rest))
