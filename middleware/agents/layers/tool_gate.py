"""The centre of a tool call's onion: guardrails on the call, policy, the tool, guardrails on its result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from middleware.agents.layers.tool_run import fitting_tool, run_tool
from middleware.context import ToolCall
from middleware.errors import DeadlineMissed, Failure, Refusal
from middleware.events import Pending
from middleware.governance.approvals import Approval, ApprovalRequest, binding_of
from middleware.governance.audit import about
from middleware.governance.oversight import Oversight, needing_the_store
from middleware.governance.policy import Decision, Policy, strictest
from middleware.guardrails import Guardrail
from middleware.guardrails.json_text import is_json, parse
from middleware.guardrails.model_calls import NO_PAUSE
from middleware.guardrails.tool_calls import check_call, check_result, joined
from middleware.layer import Layer
from middleware.store.sessions import SessionLost
from middleware.tools import Pause, ToolError, text_of_result


class ToolGate:
    def __init__(
        self, oversight: Oversight, guardrails: Sequence[Guardrail] = (), policy: Policy | None = None
    ) -> None:
        """The guardrails and the policy are an agent's own."""
        self._oversight = oversight
        self._own = guardrails
        self._policies = [each for each in (oversight.policy, policy) if each is not None and each.rules]
        self._idle = not (self._policies or guardrails or oversight.guardrails or oversight.team_guardrails)

    def outer_layers(self) -> list[Layer]:
        return [] if self._idle else [_CacheRules(self._oversight, self._own, self._policies)]

    def may_hold(self, call: ToolCall) -> bool:
        rules = (rule for each in self._policies for rule in each.rules if rule.concerns(call))
        return any(rule.decision.effect == "require_approval" for rule in rules) or any(
            each.may_hold for each in self._oversight.guardrails_on(call.team, self._own)
        )

    async def __call__(self, call: ToolCall) -> Any:
        if self._idle and not call.run.awaited:
            return await run_tool(call)
        try:
            with needing_the_store():
                return await self._pass(call, self._oversight.guardrails_on(call.team, self._own))
        except Refusal:
            await self._oversight.audit.flush()
            raise

    async def _pass(self, call: ToolCall, guardrails: Sequence[Guardrail]) -> Any:
        if "tool_result" in call.run.awaited:
            return await self._release(call, guardrails, None)
        if (request := await self._vet(call, guardrails) or call.run.held) or call.run.awaited:
            plea = ApprovalRequest("tool_call", call.tool, call.arguments, request) if request else None
            if (approval := await self._approval(call, "tool_call", plea)) is not None:
                await self._adopt(call, approval, guardrails)
        try:
            result = await run_tool(call)
        except Failure as error:
            if not isinstance(error, DeadlineMissed | SessionLost):
                error.message = await self._vet_result(call, error.message, guardrails, failed=True)
            raise
        return await self._vet_result(call, result, guardrails, failed=False)

    async def _vet(self, call: ToolCall, guardrails: Sequence[Guardrail]) -> str:
        """Returns why a person must approve the call, if one must."""
        fitting_tool(call)
        arguments, can_pause = call.arguments, call.turn is None or call.turn.can_pause
        request = await check_call(guardrails, call, can_pause)
        if call.arguments is not arguments:
            fitting_tool(call)
        return joined(self._by_policy(call, can_pause), request)

    def _by_policy(self, call: ToolCall, can_pause: bool) -> str:
        if (decision := strictest(self._policies, call)).effect == "allow":
            return ""
        if decision.effect == "deny":
            raise self._denial(call, decision, "denies this call")
        if not can_pause:
            raise self._denial(call, decision, f"wants this call approved, and {NO_PAUSE}")
        return _sentence(decision, "wants this call approved")

    def _denial(self, call: ToolCall, decision: Decision, says: str) -> Refusal:
        self._oversight.audit.record(
            "policy.denied", **about(call), rule=decision.rule, reason=_sentence(decision, says)
        )
        return Refusal(f"Not run. {_sentence(decision, says)}")

    async def _adopt(self, call: ToolCall, approval: Approval, guardrails: Sequence[Guardrail]) -> None:
        """What runs is what the approver saw, whatever layers have made of the call this time."""
        if approval.status != "approved":
            raise Refusal(approval.refusal("Not run: this call"))
        call.tool, call.arguments = approval.tool, approval.arguments
        if approval.edited:
            await self._vet(call, guardrails)
            call.run.note = f"[An approver changed the arguments to {text_of_result(call.arguments)[:2_000]}]"
        else:
            self._by_policy(call, can_pause=True)

    async def _vet_result(
        self, call: ToolCall, result: Any, guardrails: Sequence[Guardrail], failed: bool
    ) -> Any:
        with _after_the_tool():
            result, request = await check_result(
                guardrails, call, result, call.turn is None or call.turn.can_pause
            )
        if not request:
            return result
        held = {
            "failed": failed,
            "json": isinstance(result, dict | list),
            "note": call.run.note,
            "altered": call.run.altered,
        }
        plea = ApprovalRequest("tool_result", call.tool, {"text": text_of_result(result)}, request, held)
        return await self._release(call, guardrails, plea)

    async def _release(
        self, call: ToolCall, guardrails: Sequence[Guardrail], plea: ApprovalRequest | None
    ) -> Any:
        with _after_the_tool():
            if (approval := await self._approval(call, "tool_result", plea)) is None:
                raise Refusal("Its result is no longer held for approval.")
            if approval.status != "approved":
                raise Refusal(approval.refusal("Its result"))
            text = approval.arguments["text"]
            result = parse(text) if approval.held["json"] and is_json(text) else text
            if approval.edited:
                call.run.altered = True
                result, _ = await check_result(guardrails, call, result, can_pause=True)
        if approval.held["failed"]:
            raise ToolError(result)
        return result

    async def _approval(self, call: ToolCall, point: str, plea: ApprovalRequest | None) -> Approval | None:
        """One that is decided, or none if there is nothing to ask. A pending one raises `Pause`."""
        wait = 0 if call.turn else self._oversight.wait
        binding = binding_of(point, call.run.approval_key)
        approval = await self._oversight.approvals.obtain(binding, call.idempotency_key, call, plea, wait)
        if approval is None:
            return None
        call.reusable = False
        if approval.status == "pending":
            raise pause_for(approval, call)
        if approval.held:
            call.run.note, call.run.altered = approval.held["note"], approval.held["altered"]
        return approval


class _CacheRules(Layer):
    """A cache is outside the gate, and must not answer for it."""

    name = "cache_rules"

    def __init__(self, oversight: Oversight, own: Sequence[Guardrail], policies: Sequence[Policy]) -> None:
        self._oversight, self._own = oversight, own
        self._strict = [rule for each in policies for rule in each.rules if rule.decision.effect != "allow"]

    def before(self, ctx: ToolCall) -> None:
        if ctx.cacheable and (ctx.run.awaited or any(rule.concerns(ctx) for rule in self._strict)):
            ctx.cacheable = False
        elif ctx.cacheable and (guardrails := self._oversight.guardrails_on(ctx.team, self._own)):
            ctx.cacheable = not any(each.may_hold and "tool_call" in each.points for each in guardrails)
            ctx.run.cache_scope = ctx.team, ctx.agent, *(each.reviewer.name for each in guardrails)


def pause_for(approval: Approval, call: ToolCall) -> Pause:
    """A result that is held is not shown."""
    arguments = approval.arguments if approval.point == "tool_call" else call.arguments
    if call.turn is not None:
        call.turn.run.approvals.append(approval.id)
    return Pause(Pending(approval.id, "approval", approval.tool, arguments), approval.point, approval.reason)


@contextmanager
def _after_the_tool() -> Iterator[None]:
    """Or its caller would take the refusal to mean that nothing happened."""
    try:
        yield
    except Refusal as refusal:
        refusal.message = f"The tool ran. {refusal.message}"
        raise


def _sentence(decision: Decision, says: str) -> str:
    return f"The rule `{decision.rule}` {says}: {decision.reason}".rstrip(": .") + "."
