"""Builds one config's approvals, and the oversight that its agents and tool calls run under."""

from gateway.config.fields import given_values
from gateway.config.schema import Config
from gateway.runtime.approvals import ApprovalUpkeep, PendingApprovals
from gateway.runtime.services import Services
from gateway.runtime.stacks import Stacks
from gateway.runtime.webhooks import ApprovalAnnouncer, WebhookClient
from middleware.governance.approval_record import Approval
from middleware.governance.approvals import Approvals
from middleware.governance.oversight import Oversight
from middleware.governance.policy import Policy


def build_approvals(config: Config, services: Services, webhooks: WebhookClient) -> ApprovalUpkeep:
    announcer = None
    webhook = config.approvals.webhook
    if webhook is not None:
        announcer = ApprovalAnnouncer(
            webhooks, url=webhook.url.geturl(), headers=webhook.headers, clock=services.clock
        )
    approvals = Approvals(
        services.stores.oversight,
        services.audit,
        services.clock,
        expires=config.approvals.expires,
        retention=config.session_retention,
        announce=_announce_to_nobody if announcer is None else announcer.announce,
    )
    return ApprovalUpkeep(approvals, announcer)


def build_pending_approvals(config: Config, approvals: Approvals) -> PendingApprovals:
    teams_that_can_ask = [name for name, team in config.teams.items() if team.agents or team.tools]
    return PendingApprovals(approvals, teams_that_can_ask)


def build_oversight(config: Config, *, services: Services, approvals: Approvals, stacks: Stacks) -> Oversight:
    return Oversight(
        audit=services.audit,
        approvals=approvals,
        policy=Policy(given_values(rule) for rule in config.policy),
        guardrails=stacks.org_guardrails,
        team_guardrails=stacks.team_guardrails,
        wait=config.approvals.wait,
    )


def _announce_to_nobody(approval: Approval) -> None:
    pass
