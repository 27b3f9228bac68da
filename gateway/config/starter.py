"""The config that `scallion init` writes."""

import secrets

_KEY_BYTES = 24
_STARTER = """\
# Scallion's config. After an edit, run `scallion check`. It holds keys: keep it private,
# or replace each with ${{NAME}} from the environment, or a `secret` with its `sha256`.
listen: 127.0.0.1:8080
admin:
  listen: 127.0.0.1:8081          # /metrics, /healthz, /readyz and /admin/usage
  key: {admin_key}
store: sqlite:///scallion.db      # spend is kept here, beside this file

providers:
  openai:
    preset: openai
    api_key: ${{OPENAI_API_KEY:-}}
  anthropic:
    preset: anthropic
    api_key: ${{ANTHROPIC_API_KEY:-}}

# Prices come from a bundled catalogue, and `scallion price MODEL` shows them. A model that is newer
# is charged by estimate, as the newest of its family, until its entry has a price of its own, such as
# `price: {{input: 4, output: 20}}` in USD per million tokens. With `refuse`, budgets refuse it instead.
unpriced: nearest
models:
  gpt-*:
    targets: [{{provider: openai}}]
  text-embedding-*:
    targets: [{{provider: openai}}]
  claude-*:
    targets: [{{provider: anthropic}}]

org:                              # the org, a team and a key each take `limits` and `budget`
  limits: {{requests: 6000/min, tokens: 20M/min, concurrency: 500}}
  budget: {{usd: 1000/month}}

teams:
  first-team:
    limits: {{requests: 600/min}}
    budget:
      - {{usd: 200/month}}
      # Stops a runaway session. Claude Code and Codex name theirs; from an SDK, send the
      # header x-gateway-session, or else all of a key's calls count as one session.
      - {{usd: 20/day, per: session}}
    keys:
      agents:                     # agents send this as their API key
        secret: {team_key}
"""


def starter_config() -> str:
    """The text of a valid config, with a new random key for the admin and for the first team."""
    admin_key = f"sk-admin-{secrets.token_hex(_KEY_BYTES)}"
    team_key = f"sk-{secrets.token_hex(_KEY_BYTES)}"
    return _STARTER.format(admin_key=admin_key, team_key=team_key)
