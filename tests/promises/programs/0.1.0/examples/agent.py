"""An agent in a program of your own, with no server: python examples/agent.py"""

import asyncio

from gateway.host import Host
from middleware.agents import Agent

CONFIG = {
    "providers": {
        "openai": {
            "base_url": "${OPENAI_BASE_URL:-https://api.openai.com/v1}",
            "dialects": ["responses"],
            "api_key": "${OPENAI_API_KEY}",
        }
    },
    "models": {"gpt-*": {"targets": [{"provider": "openai"}]}},
}


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def main():
    agent = Agent("sums", model="gpt-5.6-luna", instructions="Use your tool.", tools=[add])
    async with Host(CONFIG) as host:
        result = await host.run(agent, "What is 1234 + 4321?")
    print(result.error.message if result.error else result.output)


asyncio.run(main())
