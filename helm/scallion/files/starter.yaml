providers:
  openai: {preset: openai, api_key: "${OPENAI_API_KEY:-}"}
  anthropic: {preset: anthropic, api_key: "${ANTHROPIC_API_KEY:-}"}
models:
  gpt-*: {targets: [{provider: openai}]}
  text-embedding-*: {targets: [{provider: openai}]}
  claude-*: {targets: [{provider: anthropic}]}
teams:
  default: {}
