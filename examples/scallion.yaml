# Two teams in front of OpenAI and Anthropic.
listen: 127.0.0.1:8080
admin:
  key: ${SCALLION_ADMIN_KEY}

providers:
  openai:
    preset: openai
    api_key: ${OPENAI_API_KEY}
  anthropic:
    preset: anthropic
    api_key: ${ANTHROPIC_API_KEY}

unpriced: nearest  # a model newer than the catalogue is charged as the newest of its family
models:
  fast:
    targets: [{provider: openai, model: gpt-5.6-luna}]
    fallbacks: [claude-sonnet-5-5]
  claude-*:
    targets: [{provider: anthropic}]

org:
  limits: {requests: 6000/min, tokens: 20M/min, concurrency: 500}
  budget: {usd: 5000/month}

teams:
  search:
    limits:
      - {requests: 600/min}
      - {name: big-models, models: [claude-*], tokens: 1M/min, shadow: true}
    budget:
      - {usd: 800/month, enforce: strict}
      - {usd: 20/day, per: session}
    keys:
      ci:
        secret: ${SEARCH_CI_KEY}
        limits: {concurrency: 20}
  interns:
    models: [fast]
    budget: {usd: 50/week}
    stack:
      - layers:CapOutput: {tokens: 2000}
    keys:
      shared:
        secret: ${INTERNS_KEY}

stack:
  - metrics
  - layers:timed
  - team
  - rate_limit
  - budget
  - retry: {attempts: 3}
  - timeout: {first_event: 10m, idle: 5m}
