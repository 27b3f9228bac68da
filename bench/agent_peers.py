"""The turn of `turns.py` in another framework, with no tracing and nothing stored.

It runs as a script, with the framework's name and the provider's URL as its arguments. Each line of input
asks for a round, as the number of callers and the number of turns that each takes. It then prints `done`.
"""

import asyncio
import sys

import uvloop
from agent_tools import ANSWER, INSTRUCTIONS, QUESTION, TOOLS


def agents_sdk(base_url):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=base_url, api_key="made-up")
    model = agents.OpenAIChatCompletionsModel("model-1", client)
    tools = [agents.function_tool(tool) for tool in TOOLS]
    agent = agents.Agent("cities", instructions=INSTRUCTIONS, model=model, tools=tools)

    async def turn():
        result = await agents.Runner.run(agent, QUESTION)
        return result.final_output

    return turn


def langchain(base_url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="model-1", base_url=base_url, api_key="made-up")
    agent = create_agent(model, list(TOOLS), system_prompt=INSTRUCTIONS)

    async def turn():
        state = await agent.ainvoke({"messages": [("user", QUESTION)]})
        return state["messages"][-1].content

    return turn


FRAMEWORKS = {"agents": agents_sdk, "langchain": langchain}
"""Each builds the agent, and returns an async function that runs one turn and returns its answer."""


async def main(name, upstream):
    build = FRAMEWORKS[name]
    turn = build(f"{upstream}/v1")

    async def caller(count):
        for _ in range(count):
            answer = await turn()
            if answer != ANSWER:
                raise SystemExit(f"{name} answered {answer!r}")

    for line in sys.stdin:
        at_once, turns_each = map(int, line.split())
        await asyncio.gather(*(caller(turns_each) for _ in range(at_once)))
        print("done", flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
