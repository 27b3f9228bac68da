"""All that an org holds its agents to, in one object for their turns and tool calls.

Oversight fails closed: while its store is down, nothing that may need approval goes on.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from middleware.governance.approvals import Approvals
from middleware.governance.audit import Audit
from middleware.governance.policy import Policy
from middleware.guardrails.guardrail import Guardrail
from middleware.identity import Identity
from middleware.store.base import StoreError
from middleware.store.sessions import SessionLost


@dataclass(frozen=True)
class Oversight:
    """The org's audit log, approvals, policy and guardrails, as one config gives them."""

    audit: Audit
    approvals: Approvals
    policy: Policy
    guardrails: Sequence[Guardrail]
    """The guardrails in the org's stacks."""
    team_guardrails: Mapping[str, Sequence[Guardrail]]
    """The guardrails in each team's own stack, by the team's name."""
    wait: float
    """How many seconds a call that can't pause waits for an approval."""

    @property
    def has_guardrails(self) -> bool:
        """Whether the org or any team has a guardrail."""
        return bool(self.guardrails or self.team_guardrails)

    def guardrails_on(self, identity: Identity, agent_guardrails: Sequence[Guardrail]) -> list[Guardrail]:
        """Returns the guardrails on a caller's use of an agent, in the order in which they run.

        The org's come last, so that they see what the others made of a text.
        """
        return [*agent_guardrails, *self.team_guardrails.get(identity.team, ()), *self.guardrails]


@contextmanager
def failing_turn_on_store_error() -> Iterator[None]:
    """Makes a store's error fail the turn, which can then be resumed.

    A tool result that told the model of the error would be final.
    """
    try:
        yield
    except StoreError:
        raise SessionLost(
            "The gateway can't reach its approvals just now.", code="store_unavailable", retry_after=1
        ) from None
