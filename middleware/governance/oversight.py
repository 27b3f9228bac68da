"""What an org holds its agents to, as their turns and tool calls need it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from middleware.governance.approvals import Approvals
from middleware.governance.audit import Audit
from middleware.governance.policy import Policy
from middleware.guardrails import Guardrail
from middleware.store.base import StoreError
from middleware.store.sessions import SessionLost


@dataclass
class Oversight:
    audit: Audit
    approvals: Approvals
    policy: Policy
    guardrails: Sequence[Guardrail]
    """Of the org's stacks."""
    team_guardrails: Mapping[str, Sequence[Guardrail]]
    wait: float
    """For an approval, by a call that can't pause."""

    def guardrails_on(self, team: str, own: Sequence[Guardrail]) -> list[Guardrail]:
        """The org's come last, so that they see what the others made of a text."""
        return [*own, *self.team_guardrails.get(team, ()), *self.guardrails]


@contextmanager
def needing_the_store() -> Iterator[None]:
    """A turn fails so that it can be resumed. A result that told its model of the fault would be final."""
    try:
        yield
    except StoreError:
        raise SessionLost(
            "The gateway can't reach its approvals just now.", code="store_unavailable", retry_after=1
        ) from None
