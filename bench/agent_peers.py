"""The same turn in another framework, with no tracing and nothing stored. A line of input is a round."""

import asyncio
import sys

import uvloop
from agent_tools import ANSWER, INSTRUCTIONS, QUESTION, TOOLS


def agents_sdk(base_url):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(
        "model-1", openai.AsyncOpenAI(base_url=base_url, api_key="made-up")
    )
    agent = agents.Agent(
        "cities", instructions=INSTRUCTIONS, model=model, tools=[*map(agents.function_tool, TOOLS)]
    )

    async def turn():
        return (await agents.Runner.run(agent, QUESTION)).final_output

    return turn


def langchain(base_url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="model-1", base_url=base_url, api_key="made-up")
    agent = create_agent(model, list(TOOLS), system_prompt=INSTRUCTIONS)

    async def turn():
        return (await agent.ainvoke({"messages": [("user", QUESTION)]}))["messages"][-1].content

    return turn


async def main(name, upstream):
    turn = {"agents": agents_sdk, "langchain": langchain}[name](f"{upstream}/v1")

    async def caller(count):
        for _ in range(count):
            if (said := await turn()) != ANSWER:
                raise SystemExit(f"{name} answered {said!r}")

    while line := sys.stdin.readline():
        at_once, each = map(int, line.split())
        await asyncio.gather(*(caller(each) for _ in range(at_once)))
        print("done", flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
