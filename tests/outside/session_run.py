"""Takes a coding agent through a long session, and writes what the providers saw to session.json.

It is started in a network namespace of its own, so that the agent's defaults can reach nothing else.
"""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from tests.outside.scripted_model import ScriptedModel
from tests.outside.sessions import AGENTS, write_files
from tests.support.gateway import PRICE, PROVIDER_KEY, config_for, served
from tests.support.isolation import bring_up_loopback
from tests.support.provider import Provider

PROVIDERS = {
    "messages": ("anthropic", "messages", ("claude-opus-5-5", "claude-haiku-4-5")),
    "responses": ("openai", "responses", ("gpt-5.5", "gpt-6.3-astra")),
    "chat": ("openai", "chat", ("gpt-5.5", "gpt-4.1")),
    "template": ("vllm", "chat", ("Qwen/Qwen3.5-27B", "Qwen/Qwen3.5-9B")),
}
"""For each set of rules: a preset, its dialect, and two models."""


def config_of(agent, rules, urls):
    """Each of the agent's two models runs at the primary provider, and falls back on the standby."""
    providers = {}
    targets = {}
    for name, url in urls.items():
        preset, dialect, models = PROVIDERS[rules[name]]
        providers[name] = {"preset": preset, "base_url": url, "dialects": [dialect], "api_key": PROVIDER_KEY}
        targets[name] = [{"targets": [{"provider": name, "model": each}], "price": PRICE} for each in models]
    models = {
        name: target | {"fallbacks": ["spare"]}
        for name, target in zip(agent.models, targets["primary"], strict=True)
    }
    return config_for("", providers=providers, models=models | {"spare": targets["standby"][0]})


async def ran(command, environment, folder):
    process = await asyncio.create_subprocess_exec(
        *command,
        env={"PATH": os.environ["PATH"], **environment},
        cwd=folder,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    said, _ = await asyncio.wait_for(process.communicate(), 120)
    return {"exit": process.returncode, "said": said.decode()}


async def main(name, primary, standby, programs, home):
    folder = home / "project"
    write_files(folder)
    agent = AGENTS[name](programs, home, folder)
    model = ScriptedModel()
    rules = {"primary": primary, "standby": standby}
    runs = []
    async with AsyncExitStack() as stack:
        urls = {}
        for each in rules:
            provider = await stack.enter_async_context(Provider().running())
            provider.otherwise = model.at(each, rules[each])
            urls[each] = provider.url
        (home / "scallion.yaml").write_text(json.dumps(config_of(agent, rules, urls)))
        gateway = await stack.enter_async_context(served("serve", "--config", home / "scallion.yaml"))
        log = asyncio.create_task(gateway.process.stdout.read())
        environment = agent.point_at(gateway.url)
        for run in agent.runs():
            before = len(model.calls)
            model.moves["main"].extend(run.moves)
            model.moves["sub-agent"].extend(run.sub_agent)
            model.moves["summary"].extend(run.summary)
            outcome = await ran(run.command, environment, folder)
            unmade = sum(map(len, model.moves.values()))
            runs.append(outcome | {"name": run.name, "calls": model.calls[before:], "unmade": unmade})
            for moves in model.moves.values():
                moves.clear()
        gateway.process.terminate()
        lines = [json.loads(line) for line in (await log).splitlines()]
    (home / "session.json").write_text(json.dumps({"runs": runs, "log": lines}))


if __name__ == "__main__":
    bring_up_loopback()
    asyncio.run(main(*sys.argv[1:4], *map(Path, sys.argv[4:6])))
