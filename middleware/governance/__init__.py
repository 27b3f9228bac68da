"""What an organisation holds its agents to: policy, approvals and the audit log."""
