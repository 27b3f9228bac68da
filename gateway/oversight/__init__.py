"""From a config to its guardrails, policy, approvals and audit log."""
