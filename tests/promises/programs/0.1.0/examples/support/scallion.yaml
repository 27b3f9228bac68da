# A support agent, with a Python tool, an MCP server, retrieval, a sub-agent and a layer of its own.
#   pip install '.[mcp]'
#   export OPENAI_API_KEY=... SUPPORT_KEY=a-key-of-your-choosing
#   scallion serve -c examples/support/scallion.yaml
#   scallion chat -c examples/support/scallion.yaml --user ada
listen: ${LISTEN:-127.0.0.1:8080}
admin:
  listen: ${ADMIN_LISTEN:-127.0.0.1:8081}

providers:
  openai:
    base_url: ${OPENAI_BASE_URL:-https://api.openai.com/v1}
    dialects: [responses, chat]
    api_key: ${OPENAI_API_KEY}
models:
  fast:
    targets: [{provider: openai, model: gpt-5.6-luna}]

teams:
  support:
    agents: [support]
    budget: {usd: 1/day, per: session}
    keys:
      site:
        secret: ${SUPPORT_KEY}

tools:
  find_order: {python: "shop:find_order", idempotent: true}
  warehouse:
    mcp: ["${PYTHON:-python3}", warehouse.py]
    idempotent: [stock]
tool_stack: [retry]

agents:
  support:
    model: fast
    instructions: Help the shop's customers. Look facts up, and don't guess them.
    voice: {tone: plain and brief, examples: [Your order left on Monday.]}
    tools: [find_order, warehouse__stock, returns]
    retrieval: help
    memory: true
    questions: true
    stop_when: {steps: 10, usd: 0.25, repeats: 3}
    stack:
      turn: ["shop:HideCardNumbers"]
  returns:
    description: Works out whether an order can be returned, and how.
    model: fast
    instructions: Decide by the help pages whether the order can be returned.
    tools: [find_order]
    retrieval: help
    summarize: true
