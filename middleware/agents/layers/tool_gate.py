"""The terminal of a tool call's chain: guardrails on the call, policy, the tool, guardrails on its result.

The gate is inside every layer, so it judges a call's final arguments. What runs after an approval is what
the approver saw. A refusal is in the audit log before the caller hears of it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from middleware.agents.layers.tool_run import require_valid, run_tool
from middleware.context import ToolCall
from middleware.errors import DeadlineMissed, Failure, Refusal
from middleware.events import Pending
from middleware.governance.approval_record import Approval, ApprovalRequest, binding_of
from middleware.governance.approvals import Approvals
from middleware.governance.audit import audit_fields
from middleware.governance.oversight import Oversight, failing_turn_on_store_error
from middleware.governance.policy import Decision, Policy, PolicyRule, strictest
from middleware.guardrails.guardrail import Guardrail
from middleware.guardrails.json_text import is_json, parse
from middleware.guardrails.review import NO_PAUSE
from middleware.guardrails.tool_calls import check_call, check_result, join_reasons
from middleware.layer import Layer
from middleware.store.sessions import SessionLost
from middleware.tools import Pause, ToolError, text_of_result

_MAX_NOTED_ARGUMENTS = 2_000
"""How many characters of an approver's arguments the model is told."""


class _HeldResult(TypedDict):
    """What is kept in `Approval.held` beside the text of a result. This is a stored format."""

    failed: bool
    """Whether the text is an error's message."""
    json: bool
    """Whether the text is JSON that stands for a dict or a list."""
    note: str
    altered: bool


class ToolGate:
    """Runs a tool call under the org's oversight, and under an agent's own `guardrails` and `policy`."""

    def __init__(
        self, oversight: Oversight, guardrails: Sequence[Guardrail] = (), policy: Policy | None = None
    ) -> None:
        self._oversight = oversight
        self._agent_guardrails = guardrails
        self._policies = [oversight.policy]
        self._rules = list(oversight.policy.rules)
        if policy is not None:
            self._policies.append(policy)
            self._rules += policy.rules
        self._has_checks = bool(self._rules or guardrails or oversight.has_guardrails)

    def outer_layers(self) -> list[Layer]:
        """Returns the layers that the gate needs outside of any cache."""
        if not self._has_checks:
            return []
        return [_CacheRules(self._oversight, self._agent_guardrails, self._rules)]

    def may_hold(self, call: ToolCall) -> bool:
        """Whether a rule or a guardrail could ask for approval of this call or of its result."""
        for rule in self._rules:
            if rule.decision.effect == "require_approval" and rule.concerns(call):
                return True
        return any(guardrail.may_hold for guardrail in self._guardrails_on(call))

    async def __call__(self, call: ToolCall) -> Any:
        if not self._has_checks and not call.run.awaited:
            return await run_tool(call)
        try:
            with failing_turn_on_store_error():
                return await self._run_checked(call, self._guardrails_on(call))
        except Refusal:
            await self._oversight.audit.flush()
            raise

    def _guardrails_on(self, call: ToolCall) -> list[Guardrail]:
        return self._oversight.guardrails_on(call.identity, self._agent_guardrails)

    async def _run_checked(self, call: ToolCall, guardrails: Sequence[Guardrail]) -> Any:
        if "tool_result" in call.run.awaited:  # the tool has run already
            return await self._approved_result(call, guardrails, request=None)
        await self._admit(call, guardrails)
        try:
            result = await run_tool(call)
        except Failure as error:
            is_our_own = isinstance(error, DeadlineMissed | SessionLost)
            if not is_our_own:  # the message may quote the tool, so it is checked as a result is
                error.message = await self._check_result(call, error.message, guardrails, failed=True)
            raise
        return await self._check_result(call, result, guardrails, failed=False)

    # Before the tool.

    async def _admit(self, call: ToolCall, guardrails: Sequence[Guardrail]) -> None:
        """Returns if the call may run. Raises a `Refusal` if it may not, and `Pause` if it must wait."""
        reason = await self._check_call(call, guardrails)
        if not reason:
            reason = call.run.held
        if reason:
            request = ApprovalRequest(
                point="tool_call", tool=call.tool, arguments=call.arguments, reason=reason
            )
        elif call.run.awaited:  # a decision binds the call even if nothing would ask for it now
            request = None
        else:
            return
        approval = await self._decided_approval(call, "tool_call", request)
        if approval is not None:
            await self._apply_decision(call, approval, guardrails)

    async def _check_call(self, call: ToolCall, guardrails: Sequence[Guardrail]) -> str:
        """Applies the schema, the guardrails and the policy. Returns why approval is needed, if it is."""
        await require_valid(call)
        arguments = call.arguments
        can_pause = _can_wait(call)
        guardrails_reason = await check_call(guardrails, call, can_pause)
        if call.arguments is not arguments:  # a guardrail has rewritten them
            await require_valid(call)
        policy_reason = self._check_policy(call, can_pause)
        return join_reasons(policy_reason, guardrails_reason)

    def _check_policy(self, call: ToolCall, can_pause: bool) -> str:
        """Raises a `Refusal` for a call that is denied. Returns why approval is needed, if it is."""
        decision = strictest(self._policies, call)
        if decision.effect == "allow":
            return ""
        if decision.effect == "deny":
            raise self._deny(call, decision, "denies this call")
        if not can_pause:
            raise self._deny(call, decision, f"wants this call approved, and {NO_PAUSE}")
        return _explain(decision, "wants this call approved")

    def _deny(self, call: ToolCall, decision: Decision, verdict: str) -> Refusal:
        """Records a denial, and returns the error to raise."""
        reason = _explain(decision, verdict)
        self._oversight.audit.record("policy.denied", **audit_fields(call), rule=decision.rule, reason=reason)
        return Refusal(f"Not run. {reason}")

    async def _apply_decision(
        self, call: ToolCall, approval: Approval, guardrails: Sequence[Guardrail]
    ) -> None:
        """Makes the call what the approver saw or gave, whatever layers have made of it this time."""
        if approval.status != "approved":
            raise Refusal(approval.refusal("Not run: this call"))
        call.tool = approval.tool
        call.arguments = approval.arguments
        # These checks can still refuse the call. They ask for no second approval.
        if approval.edited:
            await self._check_call(call, guardrails)
            arguments = text_of_result(call.arguments)[:_MAX_NOTED_ARGUMENTS]
            call.run.note = f"[An approver changed the arguments to {arguments}]"
        else:
            self._check_policy(call, can_pause=True)

    # After the tool.

    async def _check_result(
        self, call: ToolCall, result: Any, guardrails: Sequence[Guardrail], failed: bool
    ) -> Any:
        """Returns the result as the guardrails, and an approver if they want one, let it pass."""
        with _saying_the_tool_ran():
            result, reason = await check_result(guardrails, call, result, _can_wait(call))
        if not reason:
            return result
        held = _HeldResult(
            failed=failed, json=isinstance(result, dict | list), note=call.run.note, altered=call.run.altered
        )
        request = ApprovalRequest(
            point="tool_result",
            tool=call.tool,
            arguments={"text": text_of_result(result)},
            reason=reason,
            held=held,
        )
        return await self._approved_result(call, guardrails, request)

    async def _approved_result(
        self, call: ToolCall, guardrails: Sequence[Guardrail], request: ApprovalRequest | None
    ) -> Any:
        """Returns a held result as the approver left it, or raises it if it was the tool's error."""
        with _saying_the_tool_ran():
            approval = await self._decided_approval(call, "tool_result", request)
            if approval is None:
                raise Refusal("Its result is no longer held for approval.")
            if approval.status != "approved":
                raise Refusal(approval.refusal("Its result"))
            held: _HeldResult = approval.held
            result = approval.arguments["text"]
            if held["json"] and is_json(result):
                result = parse(result)
            if approval.edited:
                call.run.altered = True
                result, _ = await check_result(guardrails, call, result, can_pause=True)
        if held["failed"]:
            raise ToolError(result)
        return result

    async def _decided_approval(
        self, call: ToolCall, point: str, request: ApprovalRequest | None
    ) -> Approval | None:
        """Returns the call's approval at a point once it is decided. A pending one raises `Pause`.

        If there is none, `request` asks for one; without a request, this returns None.
        """
        approval = await self._oversight.approvals.obtain(
            binding=binding_of(point, call.run.approval_key),
            taker=call.idempotency_key,
            ctx=call,
            request=request,
            wait=self._oversight.wait if call.turn is None else 0,  # a turn pauses instead
        )
        if approval is None:
            return None
        call.reusable = False
        if approval.status == "pending":
            raise _pause_for(approval, call)
        if approval.held:
            held: _HeldResult = approval.held
            call.run.note = held["note"]
            call.run.altered = held["altered"]
        return approval


class _CacheRules(Layer):
    """Keeps a cache, which is outside the gate, from answering a call that the gate might not let pass."""

    name = "cache_rules"

    def __init__(
        self, oversight: Oversight, agent_guardrails: Sequence[Guardrail], rules: Sequence[PolicyRule]
    ) -> None:
        self._oversight = oversight
        self._agent_guardrails = agent_guardrails
        self._restricting_rules = [rule for rule in rules if rule.decision.effect != "allow"]

    def before(self, ctx: ToolCall) -> None:
        if not ctx.cacheable:
            return
        if ctx.run.awaited or any(rule.concerns(ctx) for rule in self._restricting_rules):
            ctx.cacheable = False
            return
        guardrails = self._oversight.guardrails_on(ctx.identity, self._agent_guardrails)
        if not guardrails:
            return
        if any(guardrail.may_hold and "tool_call" in guardrail.points for guardrail in guardrails):
            ctx.cacheable = False
        names = [guardrail.reviewer.name for guardrail in guardrails]
        ctx.run.cache_scope = (ctx.identity.team, ctx.agent, *names)


async def recall_approvals(approvals: Approvals, call: ToolCall) -> None:
    """Notes in `call.run.awaited` where a call that is resumed or made again has waited before.

    In a turn, an approval that is still pending raises `Pause`. A call from outside waits in the gate.
    """
    for point in ("tool_result", "tool_call"):
        with failing_turn_on_store_error():
            approval = await approvals.find(binding_of(point, call.run.approval_key))
        if approval is None or not approval.is_available_to(call.idempotency_key):
            continue
        if approval.status == "pending" and call.turn is not None:
            raise _pause_for(approval, call)
        call.run.awaited += (point,)


def _can_wait(call: ToolCall) -> bool:
    """Whether the call can wait for a person: its turn can pause, or its caller outside can call again."""
    return call.turn is None or call.turn.can_pause


def _pause_for(approval: Approval, call: ToolCall) -> Pause:
    """Notes in the call's turn that it waits for this approval, and returns the `Pause` to raise."""
    if call.turn is not None:
        call.turn.run.approvals.append(approval.id)
    # At `tool_result`, the approval's arguments are the held result, which the caller must not see.
    arguments = approval.arguments if approval.point == "tool_call" else call.arguments
    pending = Pending(id=approval.id, kind="approval", tool=approval.tool, arguments=arguments)
    return Pause(pending, approval.point, approval.reason)


@contextmanager
def _saying_the_tool_ran() -> Iterator[None]:
    """Adds to a refusal that the tool ran, or its caller would take it to mean that nothing happened."""
    try:
        yield
    except Refusal as refusal:
        refusal.message = f"The tool ran. {refusal.message}"
        raise


def _explain(decision: Decision, verdict: str) -> str:
    sentence = f"The rule `{decision.rule}` {verdict}: {decision.reason}"
    return sentence.rstrip(": .") + "."
